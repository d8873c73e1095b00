"""Norms and fault counts in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx_kernels.norms import combine, widest

# torch's float32 norm drifts by a percent on long inputs, so blocks are widened first.
BLOCK = 1 << 18


def measure(values: Tensor, sizes: Sequence[int], ord: float) -> Tensor:
    """Rows of norms, NaN counts and inf counts, for leaves that lie end to end in `values`."""
    wide, extreme = widest(values.device), values.dtype.to_real() == widest(values.device)
    # Larger on a device, where each operation is a launch.
    block = BLOCK if values.is_cpu else 64 * BLOCK
    if len(sizes) == 1 and sizes[0] > block and not values.is_meta:
        blocks = torch.cat([measure(b, [len(b)], ord) for b in values.split(block)], dim=1)
        return torch.cat([combine(blocks[0], ord)[None], blocks[1:].sum(1)])[:, None]
    # Leaving faults out of the norm keeps NaN out of its derivative.
    kinds = torch.stack([values.isnan(), values.isfinite()])
    finite = torch.where(kinds[1], values, 0)
    finite = finite.to(torch.complex128).abs() if finite.is_complex() else finite.to(wide)
    norms = [combine(leaf, ord, extreme=extreme) for leaf in finite.split(list(sizes))]
    kinds = torch.stack([kinds[0], ~(kinds[0] | kinds[1])])
    nans, infs = torch.stack([leaf.sum(1) for leaf in kinds.split(list(sizes), 1)], 1).to(wide)
    norm = torch.stack(norms).where(infs == 0, math.inf).where(nans == 0, math.nan)
    return torch.stack([norm, nans, infs])
