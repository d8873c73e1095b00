"""Statistics in plain torch."""

import math

import torch
from torch import Tensor

from gradtx_kernels.columns import Column
from gradtx_kernels.norms import combine, widest

# torch's float32 norm drifts by a percent on long inputs, so blocks are widened first.
BLOCK = 1 << 18


def statistics(values: Column, ord: float) -> Tensor:
    return torch.stack([_leaf(leaf, ord) for leaf in values.leaves()], dim=1)


def _leaf(leaf: Tensor, ord: float) -> Tensor:
    wide = widest(leaf.device)
    if leaf.numel() == 0:
        return torch.zeros(3, dtype=wide, device=leaf.device)
    extreme = leaf.dtype == wide
    norms, faults, nans = [], [], []
    for block in leaf.reshape(-1).split(BLOCK):
        # Leaving faults out of the norm keeps NaN out of its derivative.
        finite = block.nan_to_num(0, 0, 0)
        norms.append(combine(finite.to(wide), ord, extreme=extreme))
        faults.append((finite != block).sum())
        nans.append(block.isnan().sum())
    norm = combine(torch.stack(norms), ord, extreme=extreme)
    nan = torch.stack(nans).sum().to(wide)
    inf = torch.stack(faults).sum() - nan
    return torch.stack([norm.where(inf == 0, math.inf).where(nan == 0, math.nan), nan, inf])
