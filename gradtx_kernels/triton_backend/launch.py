"""Compiling Triton kernels ahead of their launches, and launching them on the right device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime import driver

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.cache import lock
from gradtx_kernels.memory import upload

INTERPRETED = bool(triton.knobs.runtime.interpret)
THREADS = 128


def options(target: Any, threads: int) -> dict[str, Any]:
    """Compiler options that round as a CPU does: no fused multiply-add, and subnormals kept."""
    nvidias = {"enable_reflect_ftz": False} if target.backend == "cuda" else {}
    return {"num_warps": threads // target.warp_size, "enable_fp_fusion": False, **nvidias}


def accepts(device: torch.device) -> bool:
    """Whether kernels can run on the device. The interpreter follows only host addresses."""
    return device.type == ("cpu" if INTERPRETED else "cuda")


def stream(device: torch.device) -> int:
    if INTERPRETED:
        return 0
    index = driver.active.get_current_device() if device.index is None else device.index
    return driver.active.get_current_stream(index)


def launch(run: Callable[..., Any], device: torch.device, args: tuple[Any, ...]) -> None:
    """Queue a kernel. Every launch of this back end comes through here."""
    if INTERPRETED:
        with lock, np.errstate(all="ignore"):
            run(*args)
    elif device.index in (None, driver.active.get_current_device()):
        run(*args, stream=stream(device))
    else:
        with torch.cuda.device(device):
            run(*args, stream=stream(device))


def prepare(kernel: Any, programs: int, frame: Frame, *rest: Any, threads: int = THREADS) -> Launch:
    """Compile a kernel, and return its launch on a grid of `programs`.

    The kernel gets the frame's memory, then `rest`: arrays, which are uploaded, and constants.
    """
    if not programs:
        return lambda: None
    device, grid = frame.memory.device, (programs, 1, 1)
    args = frame.memory, *(upload(x, device) if isinstance(x, np.ndarray) else x for x in rest)
    if not INTERPRETED:
        with lock, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            chosen = options(driver.active.get_current_target(), threads)
            kernel = kernel.warmup(*args, grid=grid, **chosen)
            run = kernel[grid]  # Loads the binary.
        # The launcher would ask the driver about each tensor, but takes an address as it is.
        addresses = tuple(x.data_ptr() if isinstance(x, Tensor) else x for x in args)
        run.owners = frame, args
        return lambda: launch(run, device, addresses)
    return lambda: launch(kernel[grid], device, args)


def joined(launches: Sequence[Launch], frame: Frame) -> list[Launch]:
    return list(launches)


def is_atomic(launch: Launch) -> bool:
    return False  # Triton's launcher is partly Python.
