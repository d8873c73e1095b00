"""What Numba kernels are written in: raw pointers, half types and a shared block counter.

They are intrinsics, which compile many times faster than jitted functions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradtx_kernels.numba_backend import operations as ops
from gradtx_kernels.numba_backend.operations import I64


@intrinsic
def pointer(_: Any, address: Any, start: Any, element: Any) -> Any:
    """The place of element `start` in an array of the type `element` at `address`."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[1]])

    return result(types.int64, types.int64, element), emit


@intrinsic
def column(_: Any, addresses: Any, entry: Any, start: Any, element: Any) -> Any:
    """A pointer to element `start` of a tensor in the address table, or to zeros for address 0."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address, zeros = (b.load(b.gep(args[0], [i])) for i in (args[1], I64(1)))
        first, zeros = (b.inttoptr(a, context.get_value_type(result)) for a in (address, zeros))
        return b.select(b.icmp_signed("==", address, I64(0)), zeros, b.gep(first, [args[2]]))

    return result(addresses, types.int64, types.int64, element), emit


@intrinsic(prefer_literal=True)
def stack(_: Any, length: Any, element: Any) -> Any:
    """An array on the thread's own stack."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(b, context.get_value_type(element.dtype), length.literal_value)

    return types.CPointer(element.dtype)(length, element), emit


def _apart(b: Any, access: Any, column: Any) -> Any:
    """Tells LLVM that an access overlaps none of another column, by giving each its own type."""
    kind = b.module.add_metadata([f"{column.literal_value}", b.module.add_metadata(["columns"])])
    access.set_metadata("tbaa", b.module.add_metadata([kind, kind, I64(0)]))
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

    return types.void(column, values, types.int64, x), emit


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The next task that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def invoke(_: Any, kernel: Any, args: Any) -> Any:
    """Run another kernel from its first task. `kernel` and `args` are addresses."""

    def emit(context: Any, b: Any, signature: Any, given: Any) -> None:
        words = b.inttoptr(given[1], I64.as_pointer())
        b.store(I64(0), words)
        kind = ir.FunctionType(ir.VoidType(), [words.type])
        b.call(b.inttoptr(given[0], kind.as_pointer()), [words])

    return types.void(types.int64, types.int64), emit


def _conversion(source: Any, result: Any, build: Callable[[Any, Any], Any]) -> Any:
    def typer(_: Any, value: Any) -> Any:
        return result(source), lambda context, builder, signature, args: build(builder, args[0])

    return intrinsic(typer)


# Numba has no half types, so they travel as 16-bit integers.
from_float16 = _conversion(types.int16, types.float32, ops.from_float16)
to_float16 = _conversion(types.float32, types.int16, ops.to_float16)
from_bfloat16 = _conversion(types.int16, types.float32, ops.from_bfloat16)
to_bfloat16 = _conversion(types.float32, types.int16, ops.to_bfloat16)
constant = _conversion(types.int64, types.float64, lambda b, x: b.bitcast(x, ops.F64))
bits = _conversion(types.float32, types.int32, lambda b, x: b.bitcast(x, ops.I32))
from_bits = _conversion(types.int32, types.float32, lambda b, x: b.bitcast(x, ops.F32))
from_float32 = to_float32 = float32 = np.float32
from_float64 = to_float64 = float64 = np.float64
float16 = bfloat16 = scales = int16 = np.int16
int32 = word = np.int32
int8, uint8, int64, inf = np.int8, np.uint8, np.int64, np.inf


def _operation(build: Callable[..., Any], arity: int = 1, kind: Any = None) -> Any:
    """`build(builder, *operands)` as a function whose result has the type of its first operand.

    With a `kind`, all its operands are cast to that.
    """

    def typed(*operands: Any) -> Any:
        operands = tuple(kind or operand for operand in operands)
        return operands[0](*operands), lambda context, b, signature, args: build(b, *args)

    return intrinsic([lambda _, x: typed(x), lambda _, x, y: typed(x, y)][arity - 1])


@intrinsic
def where(_: Any, test: Any, x: Any, y: Any) -> Any:
    return x(test, x, x), lambda context, b, signature, args: ops.where(b, *args)


def _larger(b: Any, peak: Any, x: Any) -> Any:
    return ops.call("smax", b, peak, b.bitcast(ops.call("fabs", b, x), peak.type))


absolute, sqrt, exp, tanh, sigmoid, log, cos, floor, neg = (
    _operation(ops.ON_REALS[op])
    for op in ("abs", "sqrt", "exp", "tanh", "sigmoid", "log", "cos", "floor", "neg")
)
power, div = (_operation(ops.ON_REALS[op], 2) for op in ("pow", "div"))
shr, idiv, imin, imax = (
    _operation(ops.ON_WORDS[op], 2, types.int32) for op in ("shr", "idiv", "imin", "imax")
)
# The only arithmetic that may be reordered, so that a sum can run in lanes.
accumulate = _operation(lambda b, total, x: b.fadd(total, x, flags=["reassoc"]), 2)
accumulate_square = _operation(
    lambda b, total, x: ops.call("fmuladd", b, x, x, total, fastmath=["reassoc"]), 2
)
highest = _operation(lambda b, x, y: ops.call("maximum", b, x, y), 2)  # It propagates NaN.
# Magnitudes order as their bits do, with NaN on top, and an integer maximum vectorises.
larger = _operation(_larger, 2)
peak_float32, peak_float64 = from_bits, constant
