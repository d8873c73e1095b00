"""The RMS of each unit of a leaf, in Triton."""

from collections.abc import Sequence

import triton
import triton.language as tl

from gradtx_kernels.backend import Frame, Launch, Units
from gradtx_kernels.blocks import unit_tables
from gradtx_kernels.triton_backend import prelude
from gradtx_kernels.triton_backend.launch import prepare
from gradtx_kernels.triton_backend.prelude import address, from_bfloat16, to_bfloat16, to_float16

# Square, so that accesses coalesce whether units or members are adjacent.
TILE = tl.constexpr(32)


@triton.jit
def _index(i, shape):
    inner = tl.load(shape + 2)
    return i // inner * tl.load(shape + 1) + i % inner * tl.load(shape + 3)


@triton.jit
def unit_kernel(frame, tiles, leaves, SOURCE: tl.constexpr, TARGET: tl.constexpr):
    tile, at = tiles + 3 * tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row, live = leaves + 12 * tl.load(tile), (at < tl.load(tile + 2))[:, None]
    firsts = _index(tl.load(tile + 1) + at, row + 4)[:, None]
    n, base = tl.load(row + 8) * tl.load(row + 10), address(frame, tl.load(row))
    source = base.to(tl.pointer_type(SOURCE)) + tl.load(row + 2) + firsts
    target = address(frame, tl.load(row + 1)).to(tl.pointer_type(TARGET)) + tl.load(row + 3)
    lanes = tl.zeros([TILE, TILE], tl.float64)
    for i in range(0, tl.where(base == 0, 0, n), TILE):
        x = tl.load(source + _index(i + at, row + 8)[None, :], live & (i + at < n)[None, :], 0)
        wide = (from_bfloat16(x) if SOURCE == tl.uint16 else x).to(tl.float64)
        lanes += wide * wide
    rms = tl.sqrt(tl.sum(lanes, 1) / n.to(tl.float64))[:, None]
    if TARGET == tl.uint16:
        rms = to_bfloat16(rms)
    elif TARGET == tl.float16:
        rms = to_float16(rms)
    for i in range(0, n, TILE):
        places = target + firsts + _index(i + at, row + 8)[None, :]
        tl.store(places, rms.to(TARGET), live & (i + at < n)[None, :])


def unit_rms(dtypes: Sequence[str], units: Units, frame: Frame) -> Launch:
    tiles, leaves = unit_tables(units, TILE.value)
    elements = (getattr(prelude, dtype).value for dtype in dtypes)
    return prepare(unit_kernel, len(tiles), frame, tiles, leaves, *elements)
