"""Numba: threaded, vectorised kernels for the CPU."""

import torch

from gradtx_kernels.numba_backend.elementwise import elementwise
from gradtx_kernels.numba_backend.statistics import statistics

__all__ = ["accepts", "elementwise", "statistics"]


def accepts(device: torch.device) -> bool:
    return device.type == "cpu"
