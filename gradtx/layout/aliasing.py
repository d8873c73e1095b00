"""Which tensors share memory."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from gradtx.distributed.dtensors import is_dtensor, local
from gradtx.internals import is_fake
from gradtx_kernels.internals import transformed
from gradtx_kernels.tensors import PLAIN


def visible(tensor: Tensor) -> bool:
    """Whether the tensor has an address to look at."""
    return (
        type(tensor) in PLAIN
        and not transformed()
        and tensor.layout == torch.strided
        and not tensor.is_meta
    )


def identity(tensor: Tensor) -> Hashable:
    """A key that is equal for the same view of the same memory.

    Where the memory cannot be seen, it is equal only for the same object.
    """
    if torch.compiler.is_dynamo_compiling():
        return tensor  # Tensors hash by identity.
    if is_dtensor(tensor):
        # A shard may be empty on some ranks only, and all ranks must find the same ties.
        piece = local(tensor)
        return identity(piece) if piece.numel() else id(piece.untyped_storage())
    if tensor.numel() == 0:
        return object()
    seen_as, tensor = tensor.shape, torch.func.debug_unwrap(tensor)
    if is_fake(tensor) and tensor.layout == torch.strided:  # A fake tensor has only a storage.
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return id(tensor.untyped_storage()), str(view)
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_meta:
        return id(tensor)
    strides = tuple(s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, strides, seen_as


def first_overlap(written: Sequence[Tensor], read: Sequence[Tensor] = ()) -> tuple[int, int] | None:
    """The indices in `[*written, *read]` of a written tensor and one that overlaps it, or None."""
    tensors = [*written, *read]
    starts = np.array(list(map(Tensor.data_ptr, tensors)), dtype=np.int64)
    ends = starts + np.array(list(map(_extent, tensors)), dtype=np.int64)
    places = np.flatnonzero((ends > starts) & (starts != 0))
    if not _first_meeting(starts[places], ends[places], places, len(written)):
        return None
    # Interleaved views, such as two columns of a matrix, need not really overlap.
    runs = [_runs(tensors[place]) for place in places]
    counts = [len(run) for run, _ in runs]
    starts = np.concatenate([run for run, _ in runs])
    ends = starts + np.repeat([nbytes for _, nbytes in runs], counts)
    return _first_meeting(starts, ends, np.repeat(places, counts), len(written))


def _first_meeting(
    starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, written: int
) -> tuple[int, int] | None:
    """The owners of two ranges that overlap, of which one is among the first `written` owners."""
    order = np.argsort(starts, kind="stable")
    starts, ends, owners = starts[order], ends[order], owners[order]
    writes = owners < written
    reach = np.maximum.accumulate(ends)[:-1]
    written_reach = np.maximum.accumulate(ends * writes)[:-1]
    for b in 1 + np.flatnonzero(starts[1:] < np.where(writes[1:], reach, written_reach))[:1]:
        a = np.flatnonzero((ends[:b] > starts[b]) & (writes[:b] | writes[b]))[0]
        return int(min(owners[a], owners[b])), int(max(owners[a], owners[b]))
    return None


def _extent(tensor: Tensor) -> int:
    """The bytes from a view's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + last) * tensor.itemsize


def _runs(tensor: Tensor) -> tuple[np.ndarray, int]:
    """The addresses of the contiguous runs of memory in a view, and the bytes in each run."""
    starts, length = np.array([0]), 1
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride <= length:
            length += (n - 1) * stride
        else:
            starts = np.add.outer(np.arange(n) * stride, starts).ravel()
    # Count each address once, or a view that overlaps itself would be taken for two views.
    if (np.diff(starts) < length).any():
        starts, length = np.unique(np.add.outer(starts, np.arange(length))), 1
    return tensor.data_ptr() + starts * tensor.itemsize, length * tensor.itemsize
