"""DTensors: taking their local piece out, and putting one back."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradtx.internals import with_piece


def is_dtensor(value: Any) -> bool:
    # Avoid the import: no DTensor exists before it, and not every build of torch has the module.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's piece."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        piece = tensor.to_local()
    return piece.wait() if hasattr(piece, "wait") else piece


@dataclass(frozen=True)
class DTensorForm:
    """A DTensor's mesh, placements and shape, without its values."""

    mesh: Any
    ranks: tuple[int, ...]
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    def wrap(self, piece: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        # from_local would copy a piece that is offloaded to the CPU to the mesh's device.
        elsewhere = piece.device.type != self.mesh.device_type
        tensor = DTensor.from_local(
            piece.to("meta") if elsewhere else piece,
            self.mesh,
            self.placements,
            shape=torch.Size(self.shape),
            stride=stride,
        )
        return with_piece(tensor, piece) if elsewhere else tensor

    def origin(self) -> tuple[int, ...]:
        """Where this rank's piece starts in the whole."""
        origin, lengths = [0] * len(self.shape), list(self.shape)
        # FSDP2's strided shards are cut from those of the later dims of the mesh.
        splits = [getattr(placement, "split_factor", 0) for placement in self.placements]
        for i in sorted(range(len(splits)), key=splits.__getitem__):
            if (dim := getattr(self.placements[i], "dim", None)) is not None:
                width = -(-lengths[dim] // self.mesh.size(i))
                start = min(width * self.mesh.get_coordinate()[i], lengths[dim])
                origin[dim], lengths[dim] = origin[dim] + start, min(width, lengths[dim] - start)
        return tuple(origin)

    def piece_of(self, tensor: Any) -> Tensor:
        """This rank's piece, under these placements, of a DTensor or of a whole plain tensor."""
        from torch.distributed.tensor import DTensor, Replicate

        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if tensor.placements != self.placements:
            tensor = tensor.redistribute(self.mesh, self.placements)
        return local(tensor)

    def part_of(self, tensor: Any, dims: tuple[int, ...]) -> Tensor:
        """Like `piece_of`, but as one term of a sum over these dims of the mesh."""
        from torch.distributed.tensor import Partial

        wanted = tuple(Partial() if i in dims else p for i, p in enumerate(self.placements))
        if tensor.placements == wanted:
            return local(tensor)
        piece = self.piece_of(tensor)
        return torch.zeros_like(piece) if any(map(self.mesh.get_local_rank, dims)) else piece


def form_of(tensor: Any) -> DTensorForm | None:
    if not is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    return DTensorForm(mesh, ranks_of(mesh), tuple(tensor.placements), tuple(tensor.shape))


@lru_cache(maxsize=64)  # Cached for speed, and as a trace cannot read a mesh's tensor.
def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def is_foreign(tensor: Any) -> bool:
    """Whether a DTensor holds another rank's piece. Once unpickled, its mesh still says whose."""
    mesh = tensor.device_mesh
    here = (mesh.mesh == torch.distributed.get_rank()).nonzero().tolist() or [[-1] * mesh.ndim]
    places = zip(tensor.placements, mesh.get_coordinate() or here[0], here[0], strict=True)
    return any(theirs != mine and not how.is_replicate() for how, theirs, mine in places)


def whole(tensor: Any) -> Tensor:
    """All of the values, as a plain tensor."""
    if not is_dtensor(tensor):
        return tensor
    return tensor.to(sendable(tensor.dtype)).full_tensor().to(tensor.dtype)


def sendable(dtype: torch.dtype) -> torch.dtype:
    """The dtype to send `dtype` in, as collectives do not support int16."""
    return torch.int32 if dtype == torch.int16 else dtype


def summed(tensor: Any) -> Tensor:
    """The tensor with its `Partial` placements added up, in at least float32."""
    if not is_dtensor(tensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide.redistribute(
        placements=[Replicate() if p.is_partial() else p for p in wide.placements]
    )


def copy_like(value: Any, like: Tensor) -> Tensor:
    """A copy of `value` with the dtype, device and placements of `like`."""
    form = form_of(like)
    if form is None:
        return whole(value).to(like.device, like.dtype, copy=True)
    if not is_dtensor(value) or value.device_mesh != form.mesh:
        value = whole(value).to(like.device)
    return form.wrap(form.piece_of(value).to(like.device, like.dtype, copy=True))
