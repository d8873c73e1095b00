"""Choosing the back end."""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gradtx_kernels import torch_backend
from gradtx_kernels.columns import Column
from gradtx_kernels.internals import any_requires_grad, transformed

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_IMPORTER = os.getpid()


def forked() -> bool:
    """Whether this process is a fork, which OpenMP's threads do not survive."""
    return os.getpid() != _IMPORTER


def needs_autograd(columns: Iterable[Column], scalars: Sequence[Tensor] = ()) -> bool:
    """Whether the work has to be done in operations that torch can differentiate and batch."""
    return transformed() or (
        torch.is_grad_enabled()
        and (any_requires_grad(scalars) or any(c.requires_grad for c in columns))
    )


def choose(columns: Sequence[Column], *, fusable: bool = True) -> ModuleType:
    """The back end for these columns, once they are known to be safe to walk together."""
    device, sizes = columns[0].device, columns[0].sizes
    if not all(c.uniform and c.device == device and c.sizes == sizes for c in columns):
        raise ValueError("a kernel needs dense columns of one device, dtype each and equal sizes")
    forced = os.environ.get("GRADTX_BACKEND") or None
    if forced not in (None, "triton", "numba", "torch"):
        raise ValueError(f"GRADTX_BACKEND is {forced!r}; set it to triton, numba or torch")
    name = forced or {"cuda": "triton", "cpu": "numba"}.get(device.type, "torch")
    if (
        name == "torch"
        or not fusable
        or device.type == "meta"
        or not all(c.dtype in _DTYPES and c.plain for c in columns)
        # A captured launch would replay this call's table of addresses.
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    ):
        return torch_backend
    backend = _load(name)
    if backend is not None and backend.accepts(device):
        return backend
    if forced:
        cure = "install it" if backend is None else f"it cannot take {device.type} tensors"
        if backend is not None and name == "triton":
            cure += " unless TRITON_INTERPRET=1 is set before Python starts"
        raise RuntimeError(f"GRADTX_BACKEND asks for {name}: {cure}, or unset GRADTX_BACKEND")
    return torch_backend


@cache
def _load(name: str) -> ModuleType | None:
    try:
        if importlib.util.find_spec(name) is not None:
            return importlib.import_module(f"gradtx_kernels.{name}_backend")
    except ImportError as error:
        if error.name != name:
            warnings.warn(f"{name} does not import ({error}); using plain torch", stacklevel=2)
    return None
