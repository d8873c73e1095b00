"""Readying fresh memory, and moving small tables to a device without waiting for it."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.internals import eager, observed, transformed
from gradtx_kernels.packing import Packing

HUGE = 4 << 20
_SMALL = 1 << 14  # Up to this many elements, zeroing a whole chunk is faster than zeroing its gaps.

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """A host table on `device`. Pinned memory lets the copy queue behind running work."""
    if observed():  # Becomes a constant of the graph.
        return torch.as_tensor(table, device=device)
    tensor = torch.from_numpy(table)
    # Only CUDA's allocator keeps the source of a queued copy until the copy is done.
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else tensor.to(device)
    )


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask Linux for huge pages, as faulting in small ones costs several times filling them."""
    if sys.platform == "linux" and tensor.nbytes >= HUGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)


def empty(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor that is cheap to write for the first time."""
    tensor = torch.empty(length, dtype=dtype, device=device)
    if not observed() and not transformed():
        prefer_huge_pages(tensor)
    return tensor


def strided_maker(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """A function that makes such a tensor, cheap to write for the first time."""
    make = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

    def huge() -> Tensor:
        prefer_huge_pages(tensor := make())
        return tensor

    return huge if math.prod(shape) * dtype.itemsize >= HUGE else make


def chunk_maker(
    packing: Packing, n: int, dtype: torch.dtype, device: torch.device, make: Callable[..., Tensor]
) -> Callable[[], Tensor]:
    """A function that makes a chunk. It zeroes the gaps between leaves, as no kernel does."""
    length, gaps = packing.lengths[n], packing.gaps[n]
    if length <= _SMALL:
        return partial(torch.zeros, length, dtype=dtype, device=device)
    if not len(gaps):
        return partial(make, length, dtype, device)
    return lambda: make(length, dtype, device).index_fill_(0, upload(gaps, device), 0)


def picked(numbers: Tensor, places: Sequence[int] | None) -> Tensor:
    """A copy of some entries of a vector. Indexing by a list would make the host wait."""
    if places is None or not numbers.ndim or list(places) == list(range(len(numbers))):
        return numbers.clone()
    return numbers[upload(np.array(places, dtype=np.int64), numbers.device)]


def shares_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    """Whether `tensor` shares its storage with one of `others`.

    It is False under a transform or a tracer, where nothing is written in place.
    """
    return eager() and any(tensor.untyped_storage() is x.untyped_storage() for x in others)
