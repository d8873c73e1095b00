"""Statistics in Triton: one launch measures blocks and one combines them, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradtx_kernels.columns import Column
from gradtx_kernels.memory import upload
from gradtx_kernels.program import name_of
from gradtx_kernels.triton_backend import prelude
from gradtx_kernels.triton_backend.launch import launch, tables
from gradtx_kernels.triton_backend.prelude import from_bfloat16, inf, pointer, vectors

BLOCK = 1 << 14
TILE = tl.constexpr(2048)
SLOW_TILE = tl.constexpr(512)  # Its float64 lanes must not cost the fast path registers.


@triton.jit
def _magnitude(x):
    if x.dtype == tl.uint16:
        x = from_bfloat16(x)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return tl.abs(x)


@triton.jit
def _gather(lanes, x, ORD: tl.constexpr):
    x = _magnitude(x)
    if ORD == 2:
        lanes += x * x
    elif ORD == 1:
        lanes += x
    else:
        lanes = tl.maximum(lanes, tl.where(x == x, x, inf))
    return lanes


@triton.jit
def _careful(values, n, ORD: tl.constexpr):
    """Counts faults, and divides by the largest value so that no power leaves the range."""
    at = tl.arange(0, SLOW_TILE)
    peaks = tl.zeros([SLOW_TILE], tl.float64)
    nan_lanes = tl.zeros([SLOW_TILE], tl.int32)
    inf_lanes = tl.zeros([SLOW_TILE], tl.int32)
    for i in range(0, n, SLOW_TILE):
        x = _magnitude(tl.load(values + i + at, mask=i + at < n, other=0)).to(tl.float64)
        nan_lanes += (x != x).to(tl.int32)
        inf_lanes += (x == inf).to(tl.int32)
        peaks = tl.maximum(peaks, tl.where(x == x, x, inf))
    norm, nans = tl.max(peaks), tl.sum(nan_lanes)
    if ORD != inf:
        if (norm > 0) & (norm < inf):
            power = tl.full((), ORD, tl.float64)
            lanes = tl.zeros([SLOW_TILE], tl.float64)
            for i in range(0, n, SLOW_TILE):
                x = _magnitude(tl.load(values + i + at, mask=i + at < n, other=0)).to(tl.float64)
                lanes += tl.exp(power * tl.log(x / norm))
            norm *= tl.exp(tl.log(tl.sum(lanes)) / power)
    return tl.where(nans > 0, float("nan"), norm), nans, tl.sum(inf_lanes)


@triton.jit
def _measure(values, n, aligned, ORD: tl.constexpr):
    """The norm and fault counts of `n` elements. Only a sum out of range is done again."""
    if ORD == 1 or (ORD == 2 or ORD == inf):
        WIDE: tl.constexpr = values.dtype.element_ty == tl.float64
        at = tl.arange(0, TILE)
        lanes = tl.zeros([TILE], tl.float64 if WIDE else tl.float32)
        whole = tl.where(aligned, n // TILE * TILE, 0)
        wide = vectors(values)
        for i in range(0, whole, TILE):
            lanes = _gather(lanes, tl.load(wide + i + at), ORD)
        for i in range(whole, n, TILE):
            lanes = _gather(lanes, tl.load(values + i + at, mask=i + at < n, other=0), ORD)
        total = tl.max(lanes).to(tl.float64) if ORD == inf else tl.sum(lanes.to(tl.float64))
        norm = tl.sqrt(total) if ORD == 2 else total
        nans, infs = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        tiny = tl.full((), -1.0 if ORD != 2 else (1e-280 if WIDE else 1e-25), tl.float64)
        if ((total > tiny) & (total < inf)) == 0:
            norm, nans, infs = _careful(values, n, ORD)
    else:
        norm, nans, infs = _careful(values, n, ORD)
    return norm, nans, infs


@triton.jit(do_not_specialize=["count"])
def block_kernel(blocks, addresses, parts, count, ELEMENT: tl.constexpr, ORD: tl.constexpr):
    b = tl.program_id(0).to(tl.int64)
    address = tl.load(addresses + tl.load(blocks + 3 * b))
    values = pointer(address, tl.load(blocks + 3 * b + 1), ELEMENT)
    n = tl.load(blocks + 3 * b + 2).to(tl.int32)
    norm, nans, infs = _measure(values, n, address % 16 == 0, ORD)
    tl.store(parts + b, norm)
    tl.store(parts + b + count, nans.to(tl.float64))
    tl.store(parts + b + count + count, infs.to(tl.float64))


@triton.jit(do_not_specialize=["count"])
def leaf_kernel(firsts, parts, result, count, ORD: tl.constexpr):
    leaf, leaves = tl.program_id(0), tl.num_programs(0)
    first = tl.load(firsts + leaf)
    n = (tl.load(firsts + leaf + 1) - first).to(tl.int32)
    norm, _, _ = _measure(parts + first, n, n < 0, ORD)
    at = tl.arange(0, SLOW_TILE)
    nans, infs = tl.zeros([SLOW_TILE], tl.float64), tl.zeros([SLOW_TILE], tl.float64)
    for i in range(0, n, SLOW_TILE):
        nans += tl.load(parts + first + count + i + at, mask=i + at < n, other=0)
        infs += tl.load(parts + first + count + count + i + at, mask=i + at < n, other=0)
    tl.store(result + leaf, norm)
    tl.store(result + leaves + leaf, tl.sum(nans))
    tl.store(result + 2 * leaves + leaf, tl.sum(infs))


def statistics(values: Column, ord: float) -> Tensor:
    values = values.regular(any_order=True)
    device, leaves = values.device, len(values.sizes)
    blocks, firsts = tables(values.sizes, BLOCK, device)
    count, addresses = len(blocks), upload(values.addresses, device)
    parts = torch.empty((3, max(count, 1)), dtype=torch.float64, device=device)
    result = torch.empty((3, leaves), dtype=torch.float64, device=device)
    element = getattr(prelude, name_of(values.dtype)).value
    launch(block_kernel, count, device, blocks, addresses, parts, count, element, float(ord))
    launch(leaf_kernel, leaves, device, firsts, parts, result, count, float(ord))
    return result
