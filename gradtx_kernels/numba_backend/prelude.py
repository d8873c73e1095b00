"""What Numba kernels are written in: raw pointers, half types and a shared block counter."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

inline = njit(forceinline=True, error_model="numpy")
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


@intrinsic
def pointer(_: Any, address: Any, start: Any, element: Any) -> Any:
    """The place of element `start` in an array of the type `element` at `address`."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[1]])

    return result(types.int64, types.int64, element), emit


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The next task that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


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
to_bits = _conversion(types.float64, types.int64, lambda b, x: b.bitcast(x, ir.IntType(64)))
from_bits = _conversion(types.int64, types.float64, lambda b, x: b.bitcast(x, ir.DoubleType()))
from_float32 = to_float32 = np.float32
from_float64 = to_float64 = np.float64
float16 = bfloat16 = np.int16
float32, float64 = np.float32, np.float64
int64 = np.int64
absolute, root, inf = abs, np.sqrt, np.inf


@inline
def select(condition: bool, a: float, b: float) -> float:
    return a if condition else b


@inline
def divide(a: float, b: float) -> float:
    return a / b
