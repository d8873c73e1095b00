"""What Numba kernels are written in: raw pointers, half types and a shared block counter.

They are intrinsics, which compile many times faster than jitted functions.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gradtx_kernels.numba_backend import exponential

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


@intrinsic
def pointer(_: Any, address: Any, start: Any, element: Any) -> Any:
    """The place of element `start` in an array of the type `element` at `address`."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[1]])

    return result(types.int64, types.int64, element), emit


@intrinsic
def column(_: Any, addresses: Any, entry: Any, start: Any, element: Any) -> Any:
    """The same in a tensor of the address table, or the block of zeros if its address is 0."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address, zeros = (b.load(b.gep(args[0], [i])) for i in (args[1], _I64(1)))
        first, zeros = (b.inttoptr(a, context.get_value_type(result)) for a in (address, zeros))
        return b.select(b.icmp_signed("==", address, _I64(0)), zeros, b.gep(first, [args[2]]))

    return result(addresses, types.int64, types.int64, element), emit


def _apart(b: Any, access: Any, column: Any) -> Any:
    """Tells LLVM that an access overlaps none of another column, by giving each its own type."""
    kind = b.module.add_metadata([f"{column.literal_value}", b.module.add_metadata(["columns"])])
    access.set_metadata("tbaa", b.module.add_metadata([kind, kind, _I64(0)]))
    return access


@intrinsic(prefer_literal=True)
def read(_: Any, column: Any, values: Any, i: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return _apart(b, b.load(b.gep(args[1], [args[2]])), column)

    return values.dtype(column, values, types.int64), emit


@intrinsic(prefer_literal=True)
def write(_: Any, column: Any, values: Any, i: Any, x: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        _apart(b, b.store(args[3], b.gep(args[1], [args[2]])), column)

    return types.void(column, values, types.int64, values.dtype), emit


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The next task that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], _I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def invoke(_: Any, kernel: Any, args: Any) -> Any:
    """Run another kernel from its first task. It and its arguments are given by address."""

    def emit(context: Any, b: Any, signature: Any, given: Any) -> None:
        words = b.inttoptr(given[1], _I64.as_pointer())
        b.store(_I64(0), words)
        kind = ir.FunctionType(ir.VoidType(), [words.type])
        b.call(b.inttoptr(given[0], kind.as_pointer()), [words])

    return types.void(types.int64, types.int64), emit


def _conversion(source: Any, result: Any, build: Callable[[Any, Any], Any]) -> Any:
    def typer(_: Any, value: Any) -> Any:
        return result(source), lambda context, builder, signature, args: build(builder, args[0])

    return intrinsic(typer)


def _round_to_bfloat16(b: Any, x: Any) -> Any:
    bits = b.bitcast(x, _I32)
    odd = b.and_(b.lshr(bits, _I32(16)), _I32(1))
    nearest = b.lshr(b.add(b.add(bits, _I32(0x7FFF)), odd), _I32(16))
    return b.trunc(b.select(b.fcmp_unordered("uno", x, x), _I32(0x7FC0), nearest), _I16)


# Numba has no half types, so they travel as 16-bit integers.
from_float16 = _conversion(
    types.int16, types.float32, lambda b, x: b.fpext(b.bitcast(x, ir.HalfType()), _F32)
)
to_float16 = _conversion(
    types.float32, types.int16, lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), _I16)
)
from_bfloat16 = _conversion(
    types.int16, types.float32, lambda b, x: b.bitcast(b.shl(b.zext(x, _I32), _I32(16)), _F32)
)
to_bfloat16 = _conversion(types.float32, types.int16, _round_to_bfloat16)
constant = _conversion(types.int64, types.float64, lambda b, x: b.bitcast(x, ir.DoubleType()))
from_float32 = to_float32 = float32 = np.float32
from_float64 = to_float64 = float64 = np.float64
float16 = bfloat16 = scales = int16 = np.int16
int8, uint8 = np.int8, np.uint8
int32, int64, inf = np.int32, np.int64, np.inf
log = math.log


def _operation(build: Callable[..., Any]) -> Any:
    """`build(builder, *operands)` as a function whose result has the type of its first operand."""

    def typed(*operands: Any) -> Any:
        return operands[0](*operands), lambda context, b, signature, args: build(b, *args)

    typers = [lambda _, x: typed(x), lambda _, x, y: typed(x, y)]
    return intrinsic(typers[build.__code__.co_argcount - 2])


def _call(b: Any, name: str, *args: Any, **flags: Any) -> Any:
    kind = args[0].type
    signature = ir.FunctionType(kind, [kind] * len(args))
    return b.call(b.module.declare_intrinsic(f"llvm.{name}", [kind], signature), args, **flags)


def _larger(b: Any, peak: Any, x: Any) -> Any:
    return _call(b, "smax", peak, b.bitcast(_call(b, "fabs", x), peak.type))


@intrinsic
def where(_: Any, test: Any, x: Any, y: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        compare = b.icmp_signed if isinstance(test, types.Integer) else b.fcmp_unordered
        return b.select(compare("!=", args[0], args[0].type(0)), *args[1:])

    return x(test, x, x), emit


absolute = _operation(lambda b, x: _call(b, "fabs", x))
sqrt = _operation(lambda b, x: _call(b, "sqrt", x))
exp, tanh, sigmoid = map(_operation, (exponential.exp, exponential.tanh, exponential.sigmoid))
cos = _operation(lambda b, x: _call(b, "cos", x))
floor = _operation(lambda b, x: _call(b, "floor", x))
power = _operation(lambda b, x, y: _call(b, "pow", x, y))
neg = _operation(lambda b, x: b.fneg(x))
div = _operation(lambda b, x, y: b.fdiv(x, y))
# The only arithmetic that may be reordered, so that a sum can run in lanes.
accumulate = _operation(lambda b, total, x: b.fadd(total, x, flags=["reassoc"]))
accumulate_square = _operation(lambda b, t, x: _call(b, "fmuladd", x, x, t, fastmath=["reassoc"]))
# Magnitudes order as their bits do, with NaN on top, and an integer maximum vectorises.
larger = _operation(_larger)
peak_float32 = _conversion(types.int32, types.float32, lambda b, x: b.bitcast(x, _F32))
peak_float64 = constant
