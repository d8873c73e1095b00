"""Sums and norms of float64 vectors in one program, with no atomics."""

import numpy as np
import triton
import triton.language as tl

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.blocks import table
from gradtx_kernels.triton_backend.launch import prepare
from gradtx_kernels.triton_backend.prelude import inf, larger, raised, root

TILE = tl.constexpr(256)


@triton.jit
def vector_sum(values, n, stride):
    at, lanes = tl.arange(0, TILE), tl.zeros([TILE], tl.float64)
    for i in range(0, n, TILE):
        lanes += tl.load(values + (i + at) * stride, i + at < n, 0)
    return tl.sum(lanes)


@triton.jit
def vector_norm(values, n, stride, ORD: tl.constexpr):
    at, peaks = tl.arange(0, TILE), tl.zeros([TILE], tl.float64)
    lanes = tl.zeros([TILE], tl.float64)
    for i in range(0, n, TILE):
        x = tl.abs(tl.load(values + (i + at) * stride, i + at < n, 0))
        peaks = larger(peaks, x)
        lanes += x * x if ORD == 2 else x
    peak, total = tl.max(peaks), tl.sum(lanes)
    if ORD == inf:
        norm = tl.where(total == total, peak, total)
    elif ORD == 1:
        norm = total
    else:
        norm = tl.sqrt(total)  # Right for any order if the peak is 0, inf or NaN.
        # Scaling rounds, so it is skipped where the squares are in range.
        plain = (peak > tl.full((), 1e-140, tl.float64)) & (peak < tl.full((), 1e140, tl.float64))
        if (peak > 0) & (peak < inf) & ~(plain & (ORD == 2)):
            lanes = tl.zeros([TILE], tl.float64)
            for i in range(0, n, TILE):
                x = tl.abs(tl.load(values + (i + at) * stride, i + at < n, 0))
                lanes += raised(x / peak, ORD)
            norm = peak * root(tl.sum(lanes), ORD)
    return norm


@triton.jit
def fold_kernel(frame, leaves, ORD: tl.constexpr):
    row = leaves + 5 * tl.program_id(0)
    partials, n = frame + tl.load(row), tl.load(row + 1).to(tl.int32)
    norm = vector_norm(partials, n, 3, ORD)
    nans, infs = vector_sum(partials + 1, n, 3), vector_sum(partials + 2, n, 3)
    tl.store(frame + tl.load(row + 2), norm)
    tl.store(frame + tl.load(row + 3), nans)
    tl.store(frame + tl.load(row + 4), infs)


def fold(ord: float, leaves: np.ndarray, frame: Frame) -> Launch:
    return prepare(fold_kernel, len(leaves), frame, table(leaves), float(ord))
