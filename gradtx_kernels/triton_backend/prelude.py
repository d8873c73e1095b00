"""What Triton kernels are written in: pointers from a table, conversions and exact arithmetic."""

import triton
import triton.language as tl

from gradtx_kernels import kernel

SPAN = tl.constexpr(kernel.SPAN)
# NaN cannot be a global: Triton compares globals before each launch, and would find it changed.
inf = tl.constexpr(float("inf"))
# bfloat16 travels as bits: the interpreter's conversion truncates where the hardware rounds.
bfloat16 = tl.constexpr(tl.uint16)
float16 = tl.constexpr(tl.float16)
float32 = tl.constexpr(tl.float32)
float64 = tl.constexpr(tl.float64)
int8, uint8 = tl.constexpr(tl.int8), tl.constexpr(tl.uint8)
int16 = scales = tl.constexpr(tl.int16)


@triton.jit
def vectors(values):
    """The pointer, aligned down to 16 bytes and marked so, which makes unmasked accesses wide."""
    return tl.multiple_of((values.to(tl.int64) & -16).to(values.dtype), 16)


@triton.jit
def address(frame, entry):
    return tl.load(frame.to(tl.pointer_type(tl.int64)) + entry)


@triton.jit
def column(frame, entry, start, element: tl.constexpr):
    """Element `start` of a tensor of the address table, or the zeros if its address is 0."""
    base = address(frame, entry)
    first = tl.where(base == 0, address(frame, 1), base).to(tl.pointer_type(element))
    return first + tl.where(base == 0, 0, start)


@triton.jit
def entry_of(shape, index, DIMS: tl.constexpr):
    """An element's entry in a summary. Positions are unsigned 32-bit, whose division is cheap."""
    rest = (tl.load(shape) + index).to(tl.uint32)
    entry = tl.load(shape + 1) + tl.zeros_like(rest).to(tl.int64)
    for d in tl.static_range(DIMS):
        length = tl.load(shape + 3 + 2 * d).to(tl.uint32)
        entry += (rest % length).to(tl.int64) * tl.load(shape + 4 + 2 * d)
        rest = rest // length
    return entry


@triton.jit
def constant(bits: tl.constexpr):
    return tl.full((), bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def from_bfloat16(x):
    return (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    x = x.to(tl.float32)
    bits = x.to(tl.uint32, bitcast=True)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x == x, nearest, 0x7FC0).to(tl.uint16)


@triton.jit
def to_float16(x):
    return x.to(tl.float32).to(tl.float16)


@triton.jit
def to_float32(x):
    return x.to(tl.float32)


@triton.jit
def to_float64(x):
    return x.to(tl.float64)


from_float16 = from_float32 = to_float32
from_float64 = to_float64


@triton.jit
def where(test, a, b):
    return tl.where(test == 0, b, a)


@triton.jit
def neg(x):
    return x * -1.0  # Triton's minus subtracts from 0, which loses the sign of 0.


@triton.jit
def absolute(x):
    return tl.abs(x)


# Triton's plain float32 division and square root are approximate.
@triton.jit
def div(a, b):
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def word(x):
    return x.to(tl.int32)


@triton.jit
def int64(x):
    return x.to(tl.int64)


@triton.jit
def bits(x):
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x):
    return x.to(tl.float32, bitcast=True)


@triton.jit
def shr(x, by):
    return (x.to(tl.uint32) >> by).to(tl.int32)


@triton.jit
def idiv(a, b):
    return (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)


@triton.jit
def imin(a, b):
    return tl.minimum(a, b)


@triton.jit
def imax(a, b):
    return tl.maximum(a, b)


@triton.jit
def span_max(x, mask):
    spans = tl.reshape(tl.where(mask, x, 0), [mask.shape[0] // SPAN, SPAN])
    return tl.reshape(tl.broadcast_to(tl.max(spans, 1)[:, None], spans.shape), mask.shape)


@triton.jit
def larger(peak, x):
    """The larger of `peak` and `abs(x)`. NaN counts as inf, as the hardware's maximum drops it."""
    return tl.maximum(peak, tl.where(x == x, tl.abs(x), inf))


@triton.jit
def highest(a, b):
    """A maximum that propagates NaN."""
    return tl.where((b > a) | (b != b), b, a)


@triton.jit
def raised(x, ORD: tl.constexpr):
    """`x ** ORD`, a term of a norm. Its error grows only as it becomes too small to matter."""
    if ORD == 2:
        x = x * x
    elif ORD != 1:
        x = tl.exp(tl.full((), ORD, tl.float64) * tl.log(x))
    return x


@triton.jit
def root(total, ORD: tl.constexpr):
    if ORD == 2:
        total = tl.sqrt(total)
    elif ORD != 1:
        total = tl.exp(tl.log(total) / tl.full((), ORD, tl.float64))
    return total
