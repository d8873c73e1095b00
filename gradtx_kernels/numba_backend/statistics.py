"""Statistics in Numba: threads measure blocks, then the blocks of each leaf are combined."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.blocks import block_table
from gradtx_kernels.columns import Column
from gradtx_kernels.numba_backend.build import BLOCK, build
from gradtx_kernels.numba_backend.threads import launch
from gradtx_kernels.program import name_of

_BLOCKS = """
from gradtx_kernels.numba_backend.norm import measurer

measure = measurer(from_{dtype}, {lanes})

def kernel(args):
    count, addresses, ord = args[1], pointer(args[3], 0, int64), pointer(args[4], 0, float64)[0]
    while True:
        b = claim(args)
        if b >= count:
            return
        block, part = pointer(args[2], 3 * b, int64), pointer(args[5], b, float64)
        values = pointer(addresses[block[0]], block[1], {dtype})
        part[0], part[count], part[2 * count] = measure(values, block[2], ord)
"""

_LEAVES = """
from gradtx_kernels.numba_backend.norm import measurer

measure = measurer(from_float64, float64)

def kernel(args):
    leaves, firsts, ord = args[1], pointer(args[2], 0, int64), pointer(args[3], 0, float64)[0]
    for leaf in range(leaves):
        parts, result = pointer(args[4], firsts[leaf], float64), pointer(args[5], leaf, float64)
        n, count = firsts[leaf + 1] - firsts[leaf], firsts[leaves]
        result[0] = measure(parts, n, ord)[0]
        for b in range(n):
            result[leaves] += parts[count + b]
            result[2 * leaves] += parts[2 * count + b]
"""


@cache
def _block_kernel(dtype: torch.dtype) -> Any:
    lanes = "float64" if dtype == torch.float64 else "float32"
    return build(_BLOCKS.format(dtype=name_of(dtype), lanes=lanes))


@cache
def _leaf_kernel() -> Any:
    return build(_LEAVES)


def statistics(values: Column, ord: float) -> Tensor:
    values = values.regular(any_order=True)
    blocks, firsts = block_table(values.sizes, BLOCK)
    parts, result = np.empty((3, len(blocks))), np.zeros((3, len(values.sizes)))
    power, kernel = np.array([ord], dtype=np.float64), _block_kernel(values.dtype)
    launch(kernel, sum(values.sizes), len(blocks), blocks, values.addresses, power, parts)
    launch(_leaf_kernel(), 0, len(values.sizes), firsts, power, parts, result)
    return torch.from_numpy(result)
