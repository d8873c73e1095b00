"""This rank's own state, as `torch.optim` saves it: with no communication."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradtx.checkpoint import schema
from gradtx.checkpoint.counts import leaf_counts
from gradtx.checkpoint.folders import Marker
from gradtx.checkpoint.narrow import part_names, pieces_of
from gradtx.checkpoint.pieces import unreduced_trees
from gradtx.core.plan import Chunks, Plan
from gradtx.core.state import State
from gradtx.distributed.dtensors import is_dtensor, is_foreign
from gradtx.distributed.process_group import ProcessGroup
from gradtx.layout import slices
from gradtx.layout.layout import Group, Leaf
from gradtx.layout.paths import listed
from gradtx_kernels.torch_backend.formats import encode

RANK = "rank"  # Marks entries that only this rank can use, where their own form does not say so.
OWNER = "owner"  # Marks a portable checkpoint in which a user's state differs by rank.


class LeafView(NamedTuple):
    """One leaf's part of one moment, in the state's own memory."""

    chunks: Chunks
    group: Group
    place: int  # The leaf's index in its group.
    parts: Sequence[Tensor]  # One flat tensor for each part of the storage format.

    @property
    def leaf(self) -> Leaf:
        return self.group.leaves[self.place]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its values in this rank's own checkpoint, where a ZeRO slice stays flat."""
        leaf = self.leaf
        return (
            (len(self.parts[0]),) if self.chunks.sliced else leaf.whole if leaf.form else leaf.shape
        )

    def entries(self) -> dict[str, Tensor]:
        """Its checkpoint entries, each by its key without the leaf's path."""
        if self.chunks.sliced:
            return dict(zip(part_names(self.chunks), self.parts, strict=True))
        pieces = pieces_of(self.chunks, self.leaf, self.parts).items()
        return {name: form.wrap(piece) for name, (form, piece) in pieces}

    def cut(self, piece: Tensor) -> Tensor:
        """Flatten this rank's piece of the leaf, and under ZeRO cut out this rank's slice."""
        values = self.leaf.flat(piece)
        return slices.cut_one(self.group, self.place, values) if self.chunks.sliced else values

    def write(self, values: Tensor) -> None:
        encode(self.chunks.format, values, self.parts)


def leaf_views(plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, LeafView]:
    """A view of each moment of each leaf, by its key in a checkpoint."""
    views, paths = {}, plan.layout.saved_paths
    for chunks in plan.chunks:
        group = plan.layout.groups[chunks.group]
        columns = (c.packing.unpack([tensors[k].detach() for k in c.keys]) for c in chunks.columns)
        for place, (leaf, *parts) in enumerate(zip(group.leaves, *columns, strict=True)):
            views[f"{chunks.name}/{paths[leaf.number]}"] = LeafView(chunks, group, place, parts)
    return views


def local_entries(state: State) -> dict[str, Tensor]:
    """This rank's checkpoint entries. They may be views of the state's memory."""
    paths = state._plan.layout.saved_paths
    moments = {
        f"{name}/{paths[view.leaf.number]}": entry
        for view in leaf_views(state._plan, state._tensors).values()
        for name, entry in view.entries().items()
    }
    return schema.small_entries(state) | leaf_counts(state) | moments


class _Rank(Marker):
    """Keeps torch.distributed.checkpoint from taking one rank's entries for those of all."""

    def __create_write_items__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "this state holds only this rank's share; give torch.distributed.checkpoint the "
            "optimizer itself, or what get_state_dict returns. If a transform before shard_reduce "
            "has state that differs by rank, torch.save a file on each rank"
        )

    new_empty = __create_write_items__  # async_save would make a plain copy with it first.


def mark_of(ranks: ProcessGroup) -> Tensor:
    return torch.tensor([ranks.rank, ranks.size], device="cpu").as_subclass(_Rank)


def rank_entry(state: State) -> dict[str, Tensor]:
    """The `RANK` entry, if `local_entries` differ from those of a portable checkpoint."""
    layout, topology = state._plan.layout, state._plan.layout.topology
    in_parts = topology.data or any(group.sharding.in_parts for group in layout.groups)
    cut = topology.scatter or any(leaf.cuts for leaf in layout.leaves)
    cut = cut or any(row.owner is not None for row in state._plan.rows.values())
    ranks = topology.process_group
    if ranks and (cut or (state._plan.windowed and in_parts) or unreduced_trees(state)):
        return {RANK: mark_of(ranks)}
    return {}


def without_rank(plan: Plan, saved: Any) -> tuple[Any, bool]:
    """The entries without any rank mark, and whether they are `local_entries`.

    It refuses entries that another rank saved.
    """
    ranks, saved = plan.layout.topology.process_group, dict(saved)
    is_local, mark = RANK in saved, saved.pop(RANK, saved.pop(OWNER, None))
    if mark is not None and (not ranks or mark.tolist() != [ranks.rank, ranks.size]):
        rank, size = mark.tolist()
        raise ValueError(
            f"this optimizer state is that of rank {rank} of {size}, and holds only that rank's "
            "share; save and load one file on each rank, or use gx.state_dict(optimizer)"
        )
    if foreign := [key for key, value in saved.items() if is_dtensor(value) and is_foreign(value)]:
        raise ValueError(
            f"another rank saved {listed(foreign, 2)}, which hold only that rank's share; save and "
            "load one file on each rank, or use torch.distributed.checkpoint"
        )
    return saved, is_local


def check_slices(state: State, misfits: Collection[str]) -> None:
    """Raise if saved ZeRO slices were cut differently: the values lie in other ranks' files."""
    views = leaf_views(state._plan, state._tensors) if misfits else {}
    if moved := [key for key in misfits if key in views and views[key].chunks.sliced]:
        raise ValueError(
            f"the checkpoint does not fit this state: this rank's slices of {listed(moved)} were "
            "cut for other parameters or buckets; save gx.state_dict(optimizer) instead"
        )
