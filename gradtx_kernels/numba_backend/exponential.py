"""`exp`, `tanh` and `sigmoid` as arithmetic, since a call keeps a loop from vectorising."""

import math
from typing import Any

from llvmlite import ir

# By type: its bits, those of its fraction, the terms of the series, and where exp leaves its range.
_FORMATS = {"float": (32, 23, 7, 105.0), "double": (64, 52, 13, 747.0)}
# log(2) in two parts. The first is so short that a multiple of it is exact.
_LOG2 = 0.693359375, -2.1219444005469057e-4


def like(x: Any, kind: Any) -> Any:
    """The type `kind`, or a vector of it if `x` is one."""
    return ir.VectorType(kind, x.type.count) if isinstance(x.type, ir.VectorType) else kind


def _format(x: Any) -> tuple[int, int, int, float]:
    return _FORMATS[str(getattr(x.type, "element", x.type))]


def _clamped(b: Any, x: Any, limit: float) -> Any:
    """`x` clamped to within `limit` of 0. A NaN stays NaN."""
    x = b.select(b.fcmp_ordered(">", x, x.type(limit)), x.type(limit), x)
    return b.select(b.fcmp_ordered("<", x, x.type(-limit)), x.type(-limit), x)


def _reduced(b: Any, x: Any) -> tuple[Any, Any, Any]:
    """`m`, and two powers of two, such that `exp(x)` is their product with `1 + m`."""
    real, (width, fraction, terms, _) = x.type, _format(x)
    integer = like(x, ir.IntType(width))
    magic = real(1.5 * 2**fraction)  # Adding it rounds to an integer.
    shifted = b.fadd(b.fmul(x, real(1 / math.log(2))), magic)
    for part in _LOG2:
        x = b.fsub(x, b.fmul(b.fsub(shifted, magic), real(part)))
    series = real(1 / math.factorial(terms))
    for n in range(terms - 1, 1, -1):
        series = b.fadd(b.fmul(series, x), real(1 / math.factorial(n)))
    whole = b.sub(b.bitcast(shifted, integer), b.bitcast(magic, integer))
    half, one = b.ashr(whole, integer(1)), b.bitcast(real(1), integer)
    first, second = (
        b.bitcast(b.add(b.shl(k, integer(fraction)), one), real) for k in (half, b.sub(whole, half))
    )
    return b.fadd(x, b.fmul(b.fmul(x, x), series)), first, second


def exp(b: Any, x: Any) -> Any:
    m, first, second = _reduced(b, _clamped(b, x, _format(x)[3]))
    return b.fmul(b.fmul(b.fadd(m, x.type(1)), first), second)


def sigmoid(b: Any, x: Any) -> Any:
    return b.fdiv(x.type(1), b.fadd(x.type(1), exp(b, b.fneg(x))))


def tanh(b: Any, x: Any) -> Any:
    """`tanh` from `exp(2x) - 1`, which keeps its precision near 0."""
    m, first, second = _reduced(b, _clamped(b, b.fadd(x, x), 40.0))
    power = b.fmul(first, second)
    grown = b.fadd(b.fmul(power, m), b.fsub(power, x.type(1)))
    result = b.fdiv(grown, b.fadd(grown, x.type(2)))
    return b.select(b.fcmp_ordered("==", x, x.type(0)), x, result)  # Zero keeps its sign.
