"""The layout: every trained weight once, in groups that one kernel launch can serve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.distributed.dtensors import DTensorForm
from gradtx.distributed.process_group import IN_FLIGHT, ProcessGroup
from gradtx.distributed.topology import Topology
from gradtx.layout.holders import Holder
from gradtx.layout.paths import Tree, unwrapped
from gradtx.layout.placements import Sharding
from gradtx.layout.selectors import Scope
from gradtx.layout.walk import filled
from gradtx_kernels.ir import Elements
from gradtx_kernels.norms import widest
from gradtx_kernels.packing import Packing
from gradtx_kernels.tensors import Order, flat, shaped

CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Leaf:
    """One trained weight, as this rank holds it."""

    path: str  # The first of all its names, on any pipeline stage.
    names: tuple[str, ...]  # Its names on this rank.
    apart: tuple[str, ...]  # Names that are tied by declaration but have memory of their own.
    number: int  # Its place in `Layout.paths`.
    shape: tuple[int, ...]
    whole: tuple[int, ...]  # The shape of all ranks' pieces together.
    cuts: tuple[tuple[str, int], ...] = ()  # Declared (mesh dim, tensor dim) pairs.
    origin: tuple[int, ...] = ()  # Where a declared piece starts in the whole.
    form: DTensorForm | None = None
    partial: tuple[int, ...] = ()  # Dims of `form`'s mesh where its gradient is left `Partial`.
    order: Order = ()  # The order of its elements in memory, which its state follows.

    @cached_property
    def strides(self) -> tuple[int, ...]:
        strides, stride = [0] * len(self.shape), 1
        for dim in reversed(self.order or range(len(self.shape))):
            strides[dim], stride = stride, stride * max(self.shape[dim], 1)
        return tuple(strides)

    @cached_property
    def corner(self) -> tuple[int, ...]:
        """Where this rank's piece starts in the whole."""
        return self.form.origin() if self.form else self.origin or (0,) * len(self.shape)

    def flat(self, piece: Tensor) -> Tensor:
        return flat(piece, self.order)

    def shaped(self, values: Tensor) -> Tensor:
        return shaped(values, self.shape, self.order)

    def wrap(self, piece: Tensor) -> Tensor:
        """This rank's piece as the kind of tensor that the parameter is."""
        return self.form.wrap(piece) if self.form else piece


@dataclass(frozen=True)
class Group:
    """Leaves that are alike in device, dtype, masks and sharding, and so share chunks."""

    leaves: tuple[Leaf, ...]
    device: torch.device
    dtype: torch.dtype
    stages: frozenset[int]  # The places in the chain whose masks select it.
    sharding: Sharding
    packing: Packing
    slice: Packing  # This data rank's share of each chunk.
    starts: tuple[int, ...]  # Where each piece of that slice starts in its leaf.

    @cached_property
    def compute(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(leaf.number for leaf in self.leaves)

    @cached_property
    def has_dtensors(self) -> bool:
        return any(leaf.form for leaf in self.leaves)

    def packed(self, sliced: bool) -> Packing:
        return self.slice if sliced else self.packing

    @staticmethod
    def of(
        leaves: Sequence[Leaf],
        kind: tuple[torch.device, torch.dtype, frozenset[int], Sharding],
        chunk_bytes: int,
        topology: Topology,
        span: int,
    ) -> list[Group]:
        """Pack leaves of one kind into chunks, as one group or under ZeRO as several."""
        _, dtype, _, sharding = kind
        ranks = topology.along(sharding.reduce)
        index, slices = (ranks.rank, ranks.size) if ranks else (0, 1)

        def packed(some: Sequence[Leaf]) -> Packing:
            capacity = chunk_bytes // max(dtype.itemsize, 4)
            return Packing.plan([math.prod(leaf.shape) for leaf in some], capacity, slices, span)

        # ZeRO exchanges one group at a time, so with a few chunks in each no buffer is the size of
        # the model. An all-reduce keeps every chunk anyway, and is faster without the pauses.
        parts = [tuple(leaves)]
        if ranks and topology.scatter:
            homes = zip(packed(leaves).homes, leaves, strict=True)
            runs = groupby(homes, lambda pair: pair[0] // IN_FLIGHT)
            parts = [tuple(leaf for _, leaf in run) for _, run in runs]
        return [
            Group(part, *kind, packing, *packing.sliced(index, slices))
            for part, packing in zip(parts, map(packed, parts), strict=True)
        ]


@dataclass(eq=False)  # Not frozen, or Dynamo would walk all of it.
class Layout:
    """All that `init` learns about the parameters."""

    skeleton: Tree  # The parameters' containers, holding each position's path.
    aliases: dict[str, str]  # From a tied weight's other names to its first.
    groups: tuple[Group, ...]
    frozen: dict[str, tuple[tuple[int, ...], torch.dtype, torch.device, DTensorForm | None] | None]
    paths: tuple[str, ...]  # The paths of the trained weights on all pipeline stages.
    known: tuple[str, ...]  # All the names that selectors may use.
    # Names that held one tensor at `init`, but were left untied by `find_ties=False`.
    untied: tuple[tuple[str, ...], ...]
    # The flag at `init` of each `nn.Parameter` that `frozen=` does not select.
    requires_grad: dict[str, bool]
    # By path, the kind of layer that holds each of a `gx.Optimizer`'s parameters.
    holders: dict[str, Holder]
    tied_grads: str
    topology: Topology
    home: torch.device  # Where the scalars live.
    # For stages that give each matrix an owner: by leaf number, the piece that each rank holds.
    directory: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    matches: dict[object, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"matches": {}}

    @cached_property
    def leaves(self) -> list[Leaf]:
        """This rank's trained leaves, group by group."""
        return [leaf for group in self.groups for leaf in group.leaves]

    @cached_property
    def fusable(self) -> bool:
        """Whether kernels can take all leaves, which needs real numbers on one device."""
        return all(g.device == self.home and not g.dtype.is_complex for g in self.groups)

    @cached_property
    def nbytes(self) -> int:
        return sum(sum(group.packing.sizes) * group.dtype.itemsize for group in self.groups)

    @cached_property
    def overlaps(self) -> bool:
        """Whether buckets may be sent during backward, which pre-reduced gradients rule out.

        An expert layer's own collectives may share the buckets' process group, and ranks that use
        other experts would interleave the two differently.
        """
        return not any(group.sharding.prereduced for group in self.groups)

    @cached_property
    def group_of(self) -> list[int]:
        """For each of `leaves`, its group."""
        return [i for i, group in enumerate(self.groups) for _ in group.leaves]

    def group_with(self, leaf: Leaf) -> int:
        """The group that holds a leaf. `Leaf.number` is not its place in `leaves`."""
        return self.group_of[self.leaf_of[leaf.names[0]]]

    @cached_property
    def has_dtensors(self) -> bool:
        return any(group.has_dtensors for group in self.groups)

    @cached_property
    def leaf_of(self) -> dict[str, int]:
        """For each trained name, its place in `leaves`."""
        return {name: i for i, leaf in enumerate(self.leaves) for name in leaf.names}

    @cached_property
    def everywhere(self) -> tuple[int, ...]:
        """The numbers of the leaves on all pipeline stages."""
        return tuple(range(len(self.paths)))

    @cached_property
    def ones(self) -> np.ndarray:
        return np.ones(len(self.paths))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that communicate, numbered within their process group."""
        return tuple(range(self.topology.ranks)) if self.topology.process_group else ()

    def selected(self, place: int) -> dict[int, Group]:
        """The groups that reach the stage at this place in the chain."""
        return {i: group for i, group in enumerate(self.groups) if place in group.stages}

    def sizes(self, elements: Elements) -> tuple[int, ...]:
        """How many of `elements` each of the group's leaves has on this rank."""
        if elements.shapes is None:
            return self.groups[elements.group].packed(elements.sliced).sizes
        return tuple(0 if shape is None else math.prod(shape) for shape in elements.shapes)

    def dtype_of(self, elements: Elements) -> torch.dtype:
        """The dtype of arithmetic on these elements.

        Summaries take the widest, as they are small and their sums must not overflow.
        """
        group = self.groups[elements.group]
        return group.compute if elements.shapes is None else widest(group.device)

    def holders_of(self, leaf: Leaf) -> list[ProcessGroup]:
        """For each dim of a mesh that the leaf is cut along, the ranks with its other pieces."""
        found = [self.topology.along([dim]) for dim, _ in leaf.cuts]
        for i, placement in enumerate(leaf.form.placements if leaf.form else ()):
            if leaf.form and not placement.is_replicate():
                found.append(ProcessGroup.of(leaf.form.mesh.get_group(i)))
        return [ranks for ranks in found if ranks]

    def is_sliced(self, group: int) -> bool:
        """Whether this rank updates only its slice of the group (ZeRO)."""
        return self.topology.scatter and bool(self.groups[group].sharding.reduce)

    def reaching(self, place: int) -> list[Leaf]:
        """The leaves that reach the stage at this place, in the order of their numbers."""
        leaves = (leaf for group in self.selected(place).values() for leaf in group.leaves)
        return sorted(leaves, key=lambda leaf: leaf.number)

    @cached_property
    def saved_paths(self) -> list[str]:
        """`paths` as checkpoints spell them."""
        bare = dict(zip(self.known, unwrapped(self.known), strict=True))
        return [bare[path] for path in self.paths]

    def scope(self) -> Scope:
        """The scope for selectors after `init`. Those that are functions get meta tensors."""
        outlines = {path: x[:2] for path, x in self.frozen.items() if x}
        for leaf, i in zip(self.leaves, self.group_of, strict=True):
            outlines |= dict.fromkeys(
                leaf.names, (leaf.whole if leaf.form else leaf.shape, self.groups[i].dtype)
            )
        stand_ins = {p: torch.empty(s, dtype=d, device="meta") for p, (s, d) in outlines.items()}
        return Scope(filled(self.skeleton, stand_ins), list(outlines), self.known, self.holders)

    @cached_property
    def spans(self) -> list[slice]:
        """For each group, its part of `leaves`."""
        ends = np.cumsum([len(group.leaves) for group in self.groups]).tolist()
        return [slice(end - len(g.leaves), end) for g, end in zip(self.groups, ends, strict=True)]
