"""Which ranks take part in a chain, and what each dim of their mesh is for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.distributed.dtensors import ranks_of
from gradtx.distributed.process_group import ProcessGroup, has_peers
from gradtx.internals import flat_mesh

WORLD = "world"  # The name of the only dim when there is no mesh.


def process_group_for(
    mesh: Any, dtensor_meshes: Iterable[Any], reduces: bool
) -> ProcessGroup | None:
    """The ranks that share norms and verdicts: a mesh that holds all the others, or the world."""
    meshes = [m for m in (mesh, *dtensor_meshes) if m is not None]
    if not (meshes or reduces) or not (dist.is_available() and dist.is_initialized()):
        return None
    if mesh is not None or not reduces:
        ranks = [set(ranks_of(m)) for m in meshes]
        for candidate, held in zip(meshes, ranks, strict=True):
            if all(other <= held for other in ranks):
                return _process_group_of(candidate)
    return ProcessGroup.of(dist.group.WORLD)


def _process_group_of(mesh: Any) -> ProcessGroup | None:
    if mesh.size() == dist.get_world_size():
        return ProcessGroup.of(dist.group.WORLD)
    return ProcessGroup.of((mesh if mesh.ndim == 1 else flat_mesh(mesh)).get_group())


@dataclass(frozen=True)
class Topology:
    """The mesh dims of a chain's ranks, this rank's place in them, and their process groups."""

    process_group: ProcessGroup | None
    mesh: Any = field(repr=False)
    sizes: dict[str, int]
    coordinates: dict[str, int]
    data: tuple[str, ...] = ()  # The dims of more than one rank that `shard_reduce` averages over.
    scatter: bool = False
    pipeline: str | None = None
    started_alone: bool = False  # The chain has a `shard_reduce`, and there were no other ranks.
    process_groups: dict[tuple[str, ...], ProcessGroup | None] = field(
        default_factory=dict, repr=False
    )

    @staticmethod
    def of(
        process_group: ProcessGroup | None,
        mesh: Any,
        pipeline: str | None,
        reduce: tuple[tuple[str, ...] | None, bool] | None,
    ) -> Topology:
        """A checked topology. `reduce` is the `dims` and `scatter` of the `shard_reduce`."""
        sizes, coordinates = (
            {WORLD: process_group.size if process_group else 1},
            {WORLD: process_group.rank if process_group else 0},
        )
        if mesh is not None:
            if not hasattr(mesh, "mesh_dim_names") or mesh.get_coordinate() is None:
                raise ValueError("mesh must be a DeviceMesh that holds this rank")
            names = mesh.mesh_dim_names or [str(i) for i in range(mesh.ndim)]
            sizes = dict(zip(names, mesh.shape, strict=True))
            coordinates = dict(zip(names, mesh.get_coordinate(), strict=True))
        bare = Topology(process_group, mesh, sizes, coordinates)
        if pipeline is not None:
            bare.require(pipeline, "pipeline")
        dims, scatter = reduce or ((), False)
        if dims is None and len(sizes) > 1:
            raise ValueError(f"the mesh has the dims {list(sizes)}; name some: shard_reduce(dims)")
        if dims is not None and mesh is None and process_group is None:
            dims = ()  # So a script for many ranks runs unchanged in one process.
        for dim in dims or ():
            bare.require(dim, "shard_reduce")
        data = tuple(d for d, n in sizes.items() if n > 1 and (dims is None or d in dims))
        if pipeline in data:
            raise ValueError(f"shard_reduce cannot average over the pipeline dim {pipeline!r}")
        alone = reduce is not None and not has_peers()
        return Topology(
            process_group, mesh, sizes, coordinates, data, scatter and bool(data), pipeline, alone
        )

    def require(self, dim: str, what: str) -> None:
        if self.mesh is None:
            raise ValueError(f"{what} names the dim {dim!r}, but there is no mesh; pass mesh=")
        if dim not in self.sizes:
            raise ValueError(f"{what} names the dim {dim!r}, but the mesh has {list(self.sizes)}")

    @property
    def ranks(self) -> int:
        return self.process_group.size if self.process_group else 1

    @property
    def stage(self) -> int:
        return self.coordinates[self.pipeline] if self.pipeline else 0

    @property
    def stages(self) -> int:
        return self.sizes[self.pipeline] if self.pipeline else 1

    @property
    def peers(self) -> ProcessGroup | None:
        """The ranks of this pipeline stage."""
        if self.pipeline is None:
            return self.process_group
        return self.along([dim for dim in self.sizes if dim != self.pipeline])

    def size(self, dims: Iterable[str]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def along(self, dims: Sequence[str]) -> ProcessGroup | None:
        """The ranks that differ from this one in `dims` alone."""
        dims = tuple(dim for dim, size in self.sizes.items() if dim in dims and size > 1)
        if dims not in self.process_groups:
            if not dims or self.size(dims) == self.ranks:
                self.process_groups[dims] = self.process_group if dims else None
            elif len(dims) == 1:
                self.process_groups[dims] = ProcessGroup.of(
                    self.mesh.get_group(list(self.sizes).index(dims[0]))
                )
            else:
                self.process_groups[dims] = _process_group_of(self.mesh[dims])
        return self.process_groups[dims]

    def connect(self) -> None:
        """Make the groups that steps need. Every rank must call it, even if it uses none."""
        for n in range(1, len(self.data) + 1):
            for dims in itertools.combinations(self.data, n):
                self.along(dims)
        # On NCCL a group's first call needs all its ranks, and only some hold a tied weight.
        if stages := self.along([self.pipeline] if self.pipeline else []):
            dist.all_gather_object([None] * stages.size, None, group=stages.handle)

    def sum_over(self, dims: Iterable[str], tensors: Sequence[Tensor]) -> None:
        """Sum in place over `dims`, one after the other, so that no new group is needed."""
        for dim in dims:
            if process_group := self.along([dim]):
                process_group.all_reduce(tensors)

    def stage_mesh(self, device: torch.device) -> Any:
        """A mesh of the ranks that hold the same leaves as this one."""
        if self.mesh is None:
            assert self.process_group
            return dist.DeviceMesh.from_group(self.process_group.handle, device.type)
        dims = tuple(dim for dim in self.sizes if dim != self.pipeline)
        return self.mesh[dims] if self.pipeline else self.mesh

    def ranks_along(self, dim: str) -> list[int]:
        process_group = self.along([dim])
        return process_group.ranks if process_group else []
