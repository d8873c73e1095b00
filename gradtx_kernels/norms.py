"""Combining the norms of parts into the norm of the whole."""

import math

import torch
from torch import Tensor


def widest(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    kind = device.type
    lacks = kind == "mps" or (
        kind == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks else torch.float64


def combine(parts: Tensor, ord: float, *, extreme: bool = True) -> Tensor:
    """The `ord`-norm along the last dim, with a zero derivative where it is zero.

    `extreme=False` promises values that float32 could hold, whose squares cannot leave the range
    of float64. Otherwise the values are scaled first.
    """
    if parts.shape[-1] == 0:
        return parts.sum(-1)
    if ord in (1, math.inf) or (ord == 2 and not extreme and parts.dtype == torch.float64):
        return _norm(parts, ord)
    peak = parts.detach().abs().amax(-1, keepdim=True)
    # Scaling rounds, so it is skipped where the squares are in range.
    needed = (peak > 1e18) | (peak < 1e-18) | (ord != 2)
    unit = torch.where(needed & (peak > 0) & (peak < math.inf), peak, 1)
    return _norm(parts / unit, ord) * unit.squeeze(-1)


def _norm(parts: Tensor, ord: float) -> Tensor:
    # torch 2.11's tracer keeps a reduced dim of length 1 if it is counted from the end.
    return torch.linalg.vector_norm(parts, ord, dim=parts.ndim - 1)
