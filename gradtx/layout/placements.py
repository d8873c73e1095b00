"""How a leaf is spread over ranks, from its declared placements or from being a DTensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import TypeAliasType

from gradtx.distributed.dtensors import DTensorForm
from gradtx.distributed.topology import Topology
from gradtx.layout.selectors import Scope, Selector

Placements = TypeAliasType("Placements", Mapping[Selector, Mapping[str, Any]])


@dataclass(frozen=True)
class Sharding:
    """What a leaf needs from other ranks. The default needs nothing."""

    pieces: int = 1  # The number of different pieces of the leaf within one pipeline stage.
    partial: tuple[str, ...] = ()  # Mesh dims over which its gradient is still to be summed.
    stages: tuple[int, ...] = (0,)  # Pipeline stages that hold it.
    reduce: tuple[str, ...] = ()  # Data dims that `shard_reduce` sums it over.
    # Set if its gradient holds other data ranks' work: the factor that makes it their sum.
    prereduced: int | None = None

    @property
    def in_parts(self) -> bool:
        return bool(self.partial) or len(self.stages) > 1


def declared(placements: Placements, scope: Scope, topology: Topology) -> dict[str, dict[str, Any]]:
    """Each named leaf's placement by mesh dim."""
    result: dict[str, dict[str, Any]] = {}
    for selector, by_dim in placements.items():
        if not isinstance(by_dim, Mapping):
            raise TypeError(f'placements[{selector!r}] must be a dict such as {{"tp": Shard(0)}}')
        for dim, placement in by_dim.items():
            topology.require(dim, f"placements[{selector!r}]")
            if dim == topology.pipeline or not _supported(placement):
                raise ValueError(
                    f"placements[{selector!r}] has {placement!r} on {dim!r}; use Shard(dim), "
                    "Replicate() or Partial(), on a dim other than the pipeline's"
                )
        for path in sorted(scope.select(selector, "placements")):
            for dim, placement in by_dim.items():
                if result.setdefault(path, {}).setdefault(dim, placement) != placement:
                    raise ValueError(f"placements gives {path!r} two placements on {dim!r}")
    return result


def _supported(placement: Any) -> bool:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return type(placement) is Shard or placement in (Replicate(), Partial())


def cuts_of(
    path: str, tensor: Tensor, by_dim: Mapping[str, Any], topology: Topology
) -> tuple[tuple[str, int], ...]:
    """The (mesh dim, tensor dim) pairs along which a plain leaf is cut, in the mesh's order."""
    cuts = [(d, by_dim[d].dim) for d in topology.sizes if d in by_dim and by_dim[d].is_shard()]
    for _, axis in cuts:
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ValueError(
                f"placements gives {path!r} Shard({axis}), but it has {tensor.ndim} dims"
            )
    return tuple((dim, axis % tensor.ndim) for dim, axis in cuts if topology.sizes[dim] > 1)


def plain_sharding(
    by_dim: Mapping[str, Any], stages: tuple[int, ...], topology: Topology
) -> Sharding:
    dims = [dim for dim, size in topology.sizes.items() if dim in by_dim and size > 1]
    cut = [dim for dim in dims if by_dim[dim].is_shard()]
    return Sharding(
        pieces=topology.size(cut),
        partial=tuple(d for d in dims if by_dim[d].is_partial() and d not in topology.data),
        stages=stages,
        reduce=tuple(dim for dim in topology.data if dim not in cut),
        prereduced=1 if set(cut) & set(topology.data) else None,
    )


def dtensor_sharding(
    path: str,
    form: DTensorForm,
    by_dim: Mapping[str, Any],
    stages: tuple[int, ...],
    topology: Topology,
) -> Sharding:
    if any(placement.is_partial() for placement in form.placements):
        raise ValueError(f"the parameter {path!r} is Partial; redistribute it first")
    held, covered = set(form.ranks), []
    for dim in (*topology.data, *filter(None, [topology.pipeline])):
        line = set(topology.ranks_along(dim))
        if line <= held and dim != topology.pipeline:
            covered.append(dim)
        elif len(line & held) > 1:
            raise ValueError(
                f"the mesh of {path!r} does not line up with {dim!r}; pass init the whole mesh, "
                "and name its data-parallel dims in shard_reduce"
            )
    partial = tuple(d for d, p in by_dim.items() if p.is_partial() and topology.sizes[d] > 1)
    own = dict(zip(form.mesh.mesh_dim_names or (), form.placements, strict=False))
    partial = tuple(
        d for d in partial if d in own and own[d].is_replicate() and d not in topology.data
    )
    cut = [i for i, placement in enumerate(form.placements) if not placement.is_replicate()]
    return Sharding(
        pieces=math.prod(form.mesh.size(i) for i in cut),
        partial=partial,
        stages=stages,
        reduce=tuple(dim for dim in topology.data if dim not in covered),
        prereduced=topology.size(covered) if covered else None,
    )
