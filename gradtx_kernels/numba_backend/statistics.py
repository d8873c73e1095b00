"""Statistics in Numba: threads measure blocks, then the blocks of each leaf are combined."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.blocks import block_table
from gradtx_kernels.columns import Column
from gradtx_kernels.numba_backend.launch import BLOCK, build, launch
from gradtx_kernels.program import name_of

_BLOCKS = """
from gradtx_kernels.numba_backend.norm import measurer

measure = measurer(from_{dtype}, {lanes})

def kernel(counter, blocks, addresses, ord, parts):
    while True:
        b = claim(counter)
        if b >= len(blocks):
            return
        values = pointer(addresses[blocks[b, 0]], blocks[b, 1], {dtype})
        parts[0, b], parts[1, b], parts[2, b] = measure(values, blocks[b, 2], ord[0])
"""

_LEAVES = """
from gradtx_kernels.numba_backend.norm import measurer

measure = measurer(from_float64, float64)

def kernel(firsts, ord, parts, result):
    for leaf in range(len(firsts) - 1):
        first, end = firsts[leaf], firsts[leaf + 1]
        result[0, leaf] = measure(pointer(parts.ctypes.data, first, float64), end - first, ord)[0]
        for b in range(first, end):
            result[1, leaf] += parts[1, b]
            result[2, leaf] += parts[2, b]
"""


@cache
def _block_kernel(dtype: torch.dtype) -> Callable[..., None]:
    lanes = "float64" if dtype == torch.float64 else "float32"
    source = _BLOCKS.format(dtype=name_of(dtype), lanes=lanes)
    return build(source, "void(i8[::1], i8[:, ::1], i8[::1], f8[::1], f8[:, ::1])")


@cache
def _leaf_kernel() -> Callable[..., None]:
    return build(_LEAVES, "void(i8[::1], f8, f8[:, ::1], f8[:, ::1])")


def statistics(values: Column, ord: float) -> Tensor:
    values = values.regular(any_order=True)
    blocks, firsts = block_table(values.sizes, BLOCK)
    parts, result = np.empty((3, len(blocks))), np.zeros((3, len(values.sizes)))
    tables = blocks, values.addresses, np.array([ord], dtype=np.float64), parts
    launch(_block_kernel(values.dtype), sum(values.sizes), values, *tables)
    _leaf_kernel()(firsts, ord, parts, result)
    return torch.from_numpy(result)
