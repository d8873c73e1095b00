"""The operations on words that Numba's own operators do not give."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradtx_kernels.kernel import SPAN

__all__ = ["bits", "from_bits", "idiv", "imax", "imin", "scratch", "shr", "word"]

_I32, _F64 = ir.IntType(32), ir.DoubleType()


def _unary(source: Any, result: Any, kind: Any) -> Any:
    def typer(_: Any, x: Any) -> Any:
        return result(source), lambda context, b, signature, args: b.bitcast(args[0], kind)

    return intrinsic(typer)


def _binary(build: Any) -> Any:
    def typer(_: Any, x: Any, y: Any) -> Any:
        signature = types.int32(types.int32, types.int32)
        return signature, lambda context, b, signature, args: build(b, *args)

    return intrinsic(typer)


@intrinsic
def scratch(_: Any) -> Any:
    """Words for one span, on the stack."""
    signature = types.CPointer(types.int32)()
    return signature, lambda context, b, signature, args: cgutils.alloca_once(b, _I32, SPAN)


word = np.int32
bits = _unary(types.float32, types.int32, _I32)
from_bits = _unary(types.int32, types.float32, ir.FloatType())
shr = _binary(lambda b, x, y: b.lshr(x, y))
imin = _binary(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y))
imax = _binary(lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y))
# Exact in float64, where it vectorises.
idiv = _binary(lambda b, x, y: b.fptoui(b.fdiv(b.uitofp(x, _F64), b.uitofp(y, _F64)), _I32))
