"""Launching Triton kernels on the right device, with tables that are uploaded once."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from gradtx_kernels.blocks import block_table
from gradtx_kernels.cache import lock
from gradtx_kernels.memory import upload

INTERPRETED = bool(triton.knobs.runtime.interpret)


def options(warp_size: int) -> dict[str, Any]:
    """128 threads give each 16 bytes of a tile. Without contraction, results round as on a CPU."""
    return {"num_warps": 128 // warp_size, "enable_fp_fusion": False}


def accepts(device: torch.device) -> bool:
    """The interpreter follows addresses on the host, so it cannot take GPU tensors."""
    return device.type == ("cpu" if INTERPRETED else "cuda")


def tables(sizes: tuple[int, ...], block: int, device: torch.device) -> tuple[Tensor, ...]:
    stream = None if INTERPRETED else torch.cuda.current_stream(device)
    return _tables(sizes, block, device, stream)


# A copy for each stream: another one might read before the upload has finished.
@lru_cache(maxsize=256)
def _tables(sizes: tuple[int, ...], block: int, device: torch.device, _: Any) -> tuple[Tensor, ...]:
    return tuple(upload(table, device) for table in block_table(sizes, block))


def launch(kernel: Any, programs: int, device: torch.device, *args: Any) -> None:
    """Queue the kernel. Memory freed after this is reused only later on the same stream."""
    if programs:
        with lock, np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device):
            kernel[(programs,)](*args, **options(64 if torch.version.hip else 32))
