"""Numba: threaded, vectorised kernels for the CPU."""

import torch

from gradtx_kernels.numba_backend.elementwise import block, elementwise
from gradtx_kernels.numba_backend.frames import frame
from gradtx_kernels.numba_backend.interpreter import fold, joined, scalars
from gradtx_kernels.numba_backend.reduction import reduction
from gradtx_kernels.numba_backend.threads import is_atomic

__all__ = [
    "accepts",
    "block",
    "elementwise",
    "fold",
    "frame",
    "is_atomic",
    "joined",
    "reduction",
    "scalars",
    "stream",
]


def accepts(device: torch.device) -> bool:
    return device.type == "cpu"


def stream(device: torch.device) -> int:
    return 0
