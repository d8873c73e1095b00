"""Readying fresh memory, and moving small tables to a device without waiting for it."""

import ctypes
import mmap
import sys

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.columns import Column, Packed
from gradtx_kernels.internals import observed, transformed

_HUGE = 4 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """A host table on `device`. Pinned memory lets the copy queue behind running work."""
    if observed():  # Becomes a constant of the graph.
        return torch.as_tensor(table, device=device)
    tensor = torch.from_numpy(table)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _prefer_huge_pages(tensor: Tensor) -> None:
    """Faulting in small pages costs several times the pass that fills them."""
    if sys.platform == "linux" and tensor.nbytes >= _HUGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)


def empty(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor that is cheap to write for the first time."""
    tensor = torch.empty(length, dtype=dtype, device=device)
    if not observed() and not transformed():
        _prefer_huge_pages(tensor)
    return tensor


def prepare(fresh: Column) -> None:
    """Ready a column that has just been allocated for its first write."""
    if sum(fresh.sizes) * fresh.dtype.itemsize >= _HUGE:
        for tensor in fresh.tensors:
            _prefer_huge_pages(tensor)
    if isinstance(fresh, Packed):
        for chunk, gaps in zip(fresh.tensors, fresh.packing.gaps, strict=True):
            if len(gaps):
                chunk.index_fill_(0, upload(gaps, chunk.device), 0)
