"""Transcendental functions. Triton's own float32 ones are approximate, so they are libdevice's.

The interpreter has no libdevice, so there they are computed in float64, and those that Triton lacks
are built from those that it has.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gradtx_kernels.triton_backend.prelude import div, inf

# float64 is up to 64 times slower than float32 on consumer GPUs.
_NATIVE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def exp(x):
    if _NATIVE and x.dtype == tl.float32:
        return libdevice.exp(x)
    else:
        return tl.exp(x.to(tl.float64)).to(x.dtype)


@triton.jit
def log(x):
    if _NATIVE and x.dtype == tl.float32:
        return libdevice.log(x)
    else:
        return tl.log(x.to(tl.float64)).to(x.dtype)


@triton.jit
def cos(x):
    return tl.cos(x.to(tl.float64)).to(x.dtype)


@triton.jit
def floor(x):
    return tl.floor(x.to(tl.float64)).to(x.dtype)


@triton.jit
def sigmoid(x):
    return div(tl.full(x.shape, 1, x.dtype), 1 + exp(-x))


@triton.jit
def tanh(x):
    if _NATIVE and x.dtype == tl.float32:
        return libdevice.tanh(x)
    else:
        return _wide_tanh(x)


@triton.jit
def _wide_tanh(x):
    t = 2 * tl.abs(x.to(tl.float64))
    u = tl.exp(-t)
    # Near 0, Kahan's quotient cancels the rounding of u in 1 - u.
    rise = tl.where(t < 1, (u - 1) * (t / tl.log(u)), 1 - u)
    y = rise / (1 + u)
    return tl.where(u == 1, x, tl.where(x < 0, -y, y).to(x.dtype))


@triton.jit
def _exactly(value: tl.constexpr):
    return tl.full((), value, tl.float64)


@triton.jit
def _product(a, b):
    """Dekker's product: the rounded result and its error. The interpreter's fma is not fused."""
    split = _exactly(2.0**27 + 1)
    a1, b1 = a * split - (a * split - a), b * split - (b * split - b)
    a2, b2 = a - a1, b - b1
    return a * b, a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2


@triton.jit
def _sum(a, b):
    """The rounded sum and its error, where `a` is 0 or the larger."""
    return a + b, b - (a + b - a)


@triton.jit
def _long_log(x):
    """The logarithm of a positive finite number, as the sum of two floats."""
    subnormal = x < _exactly(2.0**-1022)
    bits = tl.where(subnormal, x * 2.0**54, x).to(tl.int64, bitcast=True)
    # x is m * 2**k with m within a factor of sqrt(2) of 1.
    k = (bits - 0x3FE6A09E667F3BCD) >> 52
    m = (bits - (k << 52)).to(tl.float64, bitcast=True)
    k = (k - tl.where(subnormal, 54, 0)).to(tl.float64)
    # log(m) is 2 * (s + s**3 / 3 + ...) for s = (m - 1) / (m + 1). Two terms need two floats.
    d, d_low = _sum(_exactly(2.0), m - 1)
    s = (m - 1) / d
    p, p_low = _product(s, d)
    s_low = (m - 1 - p - p_low - s * d_low) / d
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    third = cube / 3
    third_low = (cube - 2 * third - third + cube_low + square_low * s) / 3
    tail = s * 0
    for n in tl.static_range(25, 3, -2):
        tail = (tail + _exactly(1 / n)) * square
    high, low = _sum(s, third)
    low += s_low / (1 - square) + third_low + tail * cube
    # log(2) in two parts, of which the first times k is exact.
    total, error = _sum(k * _exactly(0.6931471803691238), 2 * high)
    return _sum(total, error + 2 * low + k * _exactly(1.9082149292705877e-10))


@triton.jit
def power(base, exponent):
    if _NATIVE and base.dtype == tl.float32:
        x, y = tl.broadcast(base, exponent)
        return libdevice.pow(x, y)
    else:
        return _wide_power(base, exponent)


@triton.jit
def _wide_power(base, exponent):
    x, y = tl.broadcast(base.to(tl.float64), exponent.to(tl.float64))
    size = tl.abs(x)
    t = y * tl.log(size)
    result = tl.exp(t)
    if base.dtype == tl.float64:  # The rounding of t would cost as many ulp as t is large.
        high, low = _long_log(size)
        t_high, t_low = _product(y, high)
        near = tl.exp(t_high)
        usable = (tl.abs(t) < 750) & (near < inf)
        result = tl.where(usable, near + near * (t_low + y * low), result)
    result = tl.where((size == 1) & (y == y) | (x == 1) | (y == 0), 1.0, result)
    whole = tl.floor(y) == y
    odd = whole & (tl.floor(y * 0.5) * 2 != y)
    result = tl.where(odd & (x.to(tl.int64, bitcast=True) < 0), result * -1.0, result)
    return tl.where((x < 0) & (size < inf) & ~whole, float("nan"), result).to(base.dtype)
