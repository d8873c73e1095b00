"""Choosing the back end."""

import importlib
import importlib.util
import os
import warnings
from functools import cache
from subprocess import CalledProcessError
from typing import Any

import torch

from gradtx_kernels.backend import Backend

DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CPU = torch.device("cpu")  # Comparing with it is quicker than asking for a type.
_IMPORTER = os.getpid()


def forked() -> bool:
    """Whether this process is a fork, which OpenMP's threads do not survive."""
    return os.getpid() != _IMPORTER


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded in a CUDA graph."""
    return device != _CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def forced() -> str | None:
    return os.getenv("GRADTX_BACKEND") or None


def choose(device: torch.device) -> Backend | None:
    """The back end for this device. None stands for plain torch."""
    return _choose(device, forced())


@cache
def _choose(device: torch.device, forced: str | None) -> Backend | None:
    if forced not in (None, "triton", "numba", "torch"):
        raise ValueError(f"GRADTX_BACKEND is {forced!r}; set it to triton, numba or torch")
    name = forced or {"cuda": "triton", "cpu": "numba"}.get(device.type, "torch")
    if name == "torch" or device.type == "meta":
        return None
    backend = _load(name)
    if backend is not None and backend.accepts(device):
        try:
            backend.stream(device)  # Triton's driver is built here, with the system's C compiler.
        # Triton raises AssertionError if it cannot find libcuda.
        except (RuntimeError, OSError, CalledProcessError, AssertionError) as error:
            if forced:
                raise
            cure = "install a C compiler, Python's headers and the GPU's driver"
            warnings.warn(
                f"{name} cannot start ({error}); using plain torch, so {cure}", stacklevel=2
            )
            return None
        return backend
    if forced:
        cure = "install it" if backend is None else f"it cannot take {device.type} tensors"
        if backend is not None and name == "triton":
            cure += " unless TRITON_INTERPRET=1 is set before Python starts"
        raise RuntimeError(f"GRADTX_BACKEND asks for {name}: {cure}, or unset GRADTX_BACKEND")
    return None


def _load(name: str) -> Any:
    try:
        if importlib.util.find_spec(name) is not None:
            return importlib.import_module(f"gradtx_kernels.{name}_backend")
    except ImportError as error:
        if error.name != name:
            warnings.warn(f"{name} does not import ({error}); using plain torch", stacklevel=2)
    return None
