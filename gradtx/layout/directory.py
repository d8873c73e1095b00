"""Moving whole leaves to the rank that owns each, and their results back to where they lie."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.distributed.agreement import gather
from gradtx.layout.geometry import window
from gradtx.layout.layout import Layout, Leaf
from gradtx_kernels.tensors import Order, flat, shaped

Round = Sequence[Sequence[Leaf]]  # For each rank, leaves of one shape that it owns.


class Piece(NamedTuple):
    """The part of a leaf that one rank updates.

    It is `size` elements from `start` of the box at `corner`, which is flattened in `order`.
    """

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    order: Order
    start: int
    size: int


def directory_of(layout: Layout) -> dict[int, tuple[Piece, ...]]:
    """By leaf number, each rank's piece. All ranks must call this together."""
    if not (ranks := layout.topology.peers):
        return {}
    mine = {}
    for i, group in enumerate(layout.groups):
        sliced = layout.is_sliced(i)
        for leaf, start, size in zip(
            group.leaves, group.starts, group.packed(sliced).sizes, strict=True
        ):
            mine[leaf.number] = Piece(leaf.corner, leaf.shape, leaf.order, start * sliced, size)
    everyones = gather(ranks, mine)
    return {number: tuple(theirs[number] for theirs in everyones) for number in mine}


def to_owners(
    layout: Layout, leaves: Round, pieces: Mapping[int, Sequence[Tensor]], like: Tensor
) -> list[Tensor]:
    """Send leaves to their owners, in one collective.

    `pieces` has some flat values for each leaf, by its number. For each of those values, the result
    has this rank's own leaves stacked. It is empty if this rank owns none.
    """
    ranks, values = layout.topology.peers, len(next(iter(pieces.values())))
    assert ranks is not None
    sent = [
        [
            x
            for leaf in theirs
            if ranks.rank in _senders(layout, leaf, owner)
            for x in pieces[leaf.number]
        ]
        for owner, theirs in enumerate(leaves)
    ]
    own = leaves[ranks.rank]
    senders = [_senders(layout, leaf, ranks.rank) for leaf in own]
    coming = [
        [(i, found[rank]) for i, found in enumerate(senders) if rank in found]
        for rank in range(ranks.size)
    ]
    received = ranks.all_to_all(
        torch.cat([like[:0], *(x for some in sent for x in some)]),
        [sum(map(len, some)) for some in sent],
        [values * sum(piece.size for _, piece in some) for some in coming],
    )
    if not own:
        return []
    wholes = like.new_empty((values, len(own), *own[0].whole))
    boxes: dict[tuple[int, ...], Tensor] = {}
    parts = [pair for some in coming for pair in some]
    for (i, piece), x in zip(
        parts, received.split([values * p.size for _, p in parts]), strict=True
    ):
        key = i, *piece[:3]
        if key not in boxes:
            boxes[key] = like.new_empty((values, math.prod(piece.shape)))  # type: ignore[index]
        boxes[key][:, piece.start : piece.start + piece.size] = x.view(values, -1)  # type: ignore[index]
    del received
    while boxes:
        (i, corner, shape, order), box = boxes.popitem()
        for whole, x in zip(wholes, box, strict=True):
            whole[i][window(corner, shape)] = shaped(x, shape, order)  # type: ignore[arg-type]
    return list(wholes)


def from_owners(
    layout: Layout, leaves: Round, wholes: Sequence[Tensor], values: int, like: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Send the owners' results back to the ranks that hold the pieces, in one collective.

    Gives each leaf's number and this rank's piece of it, with a row for each of the `values`.
    """
    ranks = layout.topology.peers
    assert ranks is not None
    boxes: dict[tuple[int, ...], list[Tensor]] = {}
    sent: list[list[Tensor]] = [[] for _ in range(ranks.size)]
    for i, leaf in enumerate(leaves[ranks.rank]):
        for some, (corner, shape, order, start, size) in zip(
            sent, layout.directory[leaf.number], strict=True
        ):
            if (key := (i, corner, shape, order)) not in boxes:
                boxes[key] = [flat(x[i][window(corner, shape)], order) for x in wholes]
            some += [x[start : start + size] for x in boxes[key]]
    sizes = [[layout.directory[x.number][ranks.rank].size for x in theirs] for theirs in leaves]
    received = ranks.all_to_all(
        torch.cat([like[:0], *(x for some in sent for x in some)]),
        [sum(map(len, some)) for some in sent],
        [values * sum(own) for own in sizes],
    )
    parts = received.split([values * size for own in sizes for size in own])
    numbers = (leaf.number for theirs in leaves for leaf in theirs)
    return zip(numbers, (x.view(values, len(x) // values) for x in parts), strict=True)


def _senders(layout: Layout, leaf: Leaf, owner: int) -> dict[int, Piece]:
    """The ranks that send a leaf to its owner: one for each distinct piece.

    The owner supplies its own piece itself.
    """
    pieces = layout.directory[leaf.number]
    ranks = {piece: rank for rank, piece in enumerate(pieces)} | {pieces[owner]: owner}
    return {rank: piece for piece, rank in ranks.items() if piece.size}
