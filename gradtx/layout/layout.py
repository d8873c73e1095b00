"""The layout: every trained weight once, in groups that one kernel launch can serve."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradtx.layout.paths import Tree
from gradtx.layout.placements import Spread
from gradtx.ranks.dtensors import DTensorForm
from gradtx.ranks.team import IN_FLIGHT
from gradtx.ranks.topology import Topology
from gradtx_kernels import Column, Leaves, Packed, Packing, Recogniser

CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Leaf:
    """One trained weight, as this rank holds it."""

    path: str  # The first of all its names, on any pipeline stage.
    names: tuple[str, ...]  # On this rank.
    apart: tuple[str, ...]  # Names that are tied by declaration but have memory of their own.
    number: int  # Its place in `Layout.paths`.
    shape: tuple[int, ...]
    whole: tuple[int, ...]  # The shape of all ranks' pieces together.
    cuts: tuple[tuple[str, int], ...] = ()  # Declared (mesh dim, tensor dim) pairs.
    origin: tuple[int, ...] = ()  # Where a declared piece starts in the whole.
    form: DTensorForm | None = None

    def wrap(self, piece: Tensor) -> Tensor:
        """This rank's piece as the kind of tensor that the parameter is."""
        return self.form.wrap(piece) if self.form else piece


class Wave(NamedTuple):
    """Some of a group's chunks, and the leaves in them."""

    chunks: slice
    leaves: slice
    packing: Packing

    def of(self, column: Column) -> Column:
        if isinstance(column, Packed):
            return Packed(column.tensors[self.chunks], self.packing)
        return Leaves(column.tensors[self.leaves], self.packing.sizes)


@dataclass(frozen=True)
class Group:
    """Leaves that are alike in device, dtype, masks and spread, and so share chunks."""

    leaves: tuple[Leaf, ...]
    device: torch.device
    dtype: torch.dtype
    stages: frozenset[int]  # The places in the chain whose masks select it.
    spread: Spread
    packing: Packing
    part: Packing  # This data rank's share of each chunk.
    slice: Packing  # What it updates: that share under ZeRO, and otherwise all.
    starts: tuple[int, ...]  # Where each piece of that slice starts in its leaf.

    @cached_property
    def compute(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.leaves]

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.array([leaf.number for leaf in self.leaves])

    @cached_property
    def has_dtensors(self) -> bool:
        return any(leaf.form for leaf in self.leaves)

    @cached_property
    def recognisers(self) -> dict[str, Recogniser]:
        return defaultdict(Recogniser)

    @cached_property
    def waves(self) -> list[Wave]:
        """ZeRO exchanges a few chunks at a time, so that no buffer is the size of the model.

        An all-reduce keeps every chunk anyway, and is faster without the pauses between waves.
        """
        count = len(self.packing.lengths)
        width = count if self.slice is self.packing else IN_FLIGHT
        spans = [slice(first, min(first + width, count)) for first in range(0, count, width)]
        return [Wave(chunks, *self.packing.part(chunks)) for chunks in spans]

    def packed(self, sliced: bool) -> Packing:
        return self.slice if sliced else self.packing

    @staticmethod
    def of(
        leaves: Sequence[Leaf],
        kind: tuple[torch.device, torch.dtype, frozenset[int], Spread],
        chunk_bytes: int,
        topology: Topology,
    ) -> Group:
        _, dtype, _, spread = kind
        team = topology.along(spread.reduce)
        index, slices = (team.rank, team.size) if team else (0, 1)
        capacity = chunk_bytes // max(dtype.itemsize, 4)
        packing = Packing.plan([math.prod(leaf.shape) for leaf in leaves], capacity, slices)
        whole = packing, (0,) * len(leaves)
        part = packing.sliced(index, slices) if team else whole
        return Group(tuple(leaves), *kind, packing, part[0], *(part if topology.scatter else whole))


@dataclass(eq=False)  # Not frozen, or Dynamo would walk all of it.
class Layout:
    """All that `init` learns about the parameters."""

    skeleton: Tree  # The parameters' containers, holding each position's path.
    aliases: dict[str, str]  # From a tied weight's other names to its first.
    groups: tuple[Group, ...]
    frozen: dict[str, tuple[tuple[int, ...], torch.dtype, torch.device, DTensorForm | None] | None]
    paths: tuple[str, ...]  # Of the trained weights on all pipeline stages.
    tied_grads: str
    topology: Topology
    home: torch.device  # Where the scalars live.
    matches: dict[object, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def leaves(self) -> list[Leaf]:
        """Group by group."""
        return [leaf for group in self.groups for leaf in group.leaves]

    @cached_property
    def owners(self) -> dict[str, int]:
        """For each trained name, its place in `leaves`."""
        return {name: i for i, leaf in enumerate(self.leaves) for name in leaf.names}

    def leaf_named_by(self, key: str) -> Leaf | None:
        """The leaf whose path ends this key of a stage's own per-leaf state."""
        for separator in re.finditer(r"[./]", key):
            if (leaf := self._by_any_name.get(key[separator.end() :])) is not None:
                return leaf
        return None

    @cached_property
    def _by_any_name(self) -> dict[str, Leaf]:
        return {name: leaf for leaf in self.leaves for name in (leaf.path, *leaf.names)}

    @cached_property
    def spans(self) -> list[slice]:
        """For each group, its part of `leaves`."""
        ends = np.cumsum([len(group.leaves) for group in self.groups]).tolist()
        return [slice(end - len(g.leaves), end) for g, end in zip(self.groups, ends, strict=True)]
