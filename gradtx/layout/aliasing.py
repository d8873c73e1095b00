"""Which tensors share memory."""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from gradtx.distributed.dtensors import is_dtensor, local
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
    """Equal for the same view of the same memory; where that cannot be seen, the same object."""
    if torch.compiler.is_dynamo_compiling():
        return tensor  # Tensors hash by identity.
    if is_dtensor(tensor):
        # A shard may be empty on some ranks only, and all ranks must find the same ties.
        piece = local(tensor)
        return identity(piece) if piece.numel() else id(piece.untyped_storage())
    if tensor.numel() == 0:
        return object()
    seen_as, tensor = tensor.shape, torch.func.debug_unwrap(tensor)
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_meta:
        return id(tensor)
    strides = tuple(s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, strides, seen_as


def first_overlap(written: Sequence[Tensor], read: Sequence[Tensor] = ()) -> tuple[int, int] | None:
    """The places, in the two lists together, of a written tensor and one that shares its memory."""
    tensors = [*written, *read]
    starts = np.array(list(map(Tensor.data_ptr, tensors)), dtype=np.int64)
    ends = starts + np.array(list(map(_extent, tensors)), dtype=np.int64)
    order = np.argsort(starts, kind="stable")
    order = order[(ends > starts)[order] & (starts[order] != 0)]
    starts, ends, writes = starts[order], ends[order], order < len(written)
    reach = np.maximum.accumulate(ends)[:-1]
    written_reach = np.maximum.accumulate(ends * writes)[:-1]
    for b in 1 + np.flatnonzero(starts[1:] < np.where(writes[1:], reach, written_reach)):
        for a in np.flatnonzero((ends[:b] > starts[b]) & (writes[:b] | writes[b])):
            # Interleaved views, such as two column blocks of a matrix, do not really overlap.
            if np.shares_memory(_outline(tensors[order[a]]), _outline(tensors[order[b]])):
                return int(min(order[a], order[b])), int(max(order[a], order[b]))
    return None


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + last) * tensor.itemsize


def _outline(tensor: Tensor) -> np.ndarray:
    """An array over the tensor's addresses. It is never read, so they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
