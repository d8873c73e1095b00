"""Bringing each batch of whole leaves to its owner, and the results back to where they lie."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gradtx.layout.directory import from_owners, to_owners
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.transforms.batches import Batch, rounds_of
from gradtx_kernels.internals import eager
from gradtx_kernels.memory import shares_memory
from gradtx_kernels.packing import Packing
from gradtx_kernels.tensors import Order, flat, shaped

# Takes a batch's index and its stacked inputs, and returns its stacked outputs.
Work = Callable[[int, Sequence[Tensor]], list[Tensor]]


class Delivery:
    """Runs work on each batch of whole leaves, on the rank that owns the batch.

    Each value comes as one flat tensor for each group, with its leaves in one of `orders`. So a
    batch that needs no other rank is a view of that tensor.
    """

    def __init__(self, layout: Layout, groups: Mapping[int, Group], batches: list[Batch]) -> None:
        ranks = layout.topology.peers
        self.batches, self.rounds = batches, list(rounds_of(batches))
        self.own = [b for b, x in enumerate(batches) if x.owner in (None, ranks and ranks.rank)]
        turns = {x.number: i for i, x in enumerate(x for batch in batches for x in batch.leaves)}
        self.orders = tuple(
            tuple(sorted(range(len(x.leaves)), key=lambda i, x=x: turns.get(x.numbers[i], -1)))  # type: ignore[misc]
            for x in groups.values()
        )
        self.places: dict[int, tuple[int, int, int]] = {}  # By leaf: a tensor, a start and an end.
        for k, ((i, group), order) in enumerate(zip(groups.items(), self.orders, strict=True)):
            packing = Packing.end_to_end(group.packed(layout.is_sliced(i)).sizes, order)
            for number, at, size in zip(group.numbers, packing.offsets, packing.sizes, strict=True):
                self.places[number] = k, at, at + size

    def run(
        self, layout: Layout, values: Sequence[Sequence[Tensor]], outputs: int, work: Work
    ) -> list[list[Tensor]]:
        """Run `work` on all batches. Returns the first `outputs` values, perhaps in place."""
        results = [list(flats) for flats in values[:outputs]]
        joins = set()
        local: dict[int, list[list[Tensor]]] = {}
        for b in (b for b in self.own if self.batches[b].owner is None):
            leaves = self.batches[b].leaves
            (k, start, _), end = self.places[leaves[0].number], self.places[leaves[-1].number][2]
            given = [_stacked(leaves, flats[k][start:end]) for flats in values]
            found = work(b, given)
            if eager() and not any(x.requires_grad for x in (*given, *found)):
                _overwrite(given, found)
                found = given[:outputs]
            else:
                joins.add(k)
            local.setdefault(k, []).append([flat(x, _order(leaves[0])) for x in found])
        for k in joins:
            for flats, parts in zip(results, zip(*local[k], strict=True), strict=True):
                flats[k] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        for batches in self.rounds:
            self._exchange(layout, batches, values, outputs, work)
        return results

    def _exchange(
        self,
        layout: Layout,
        batches: Mapping[int, int],
        values: Sequence[Sequence[Tensor]],
        outputs: int,
        work: Work,
    ) -> None:
        ranks = layout.topology.peers
        assert ranks is not None
        leaves = [
            self.batches[batches[r]].leaves if r in batches else () for r in range(ranks.size)
        ]
        pieces = {
            leaf.number: [flats[k][start:end] for flats in values]
            for some in leaves
            for leaf in some
            for k, start, end in [self.places[leaf.number]]
        }
        like = next(iter(pieces.values()))[0]
        wholes = to_owners(layout, leaves, pieces, like)
        wholes = work(batches[ranks.rank], wholes) if wholes else []
        for number, rows in from_owners(layout, leaves, wholes, outputs, like) if outputs else ():
            for piece, row in zip(pieces[number], rows, strict=False):
                piece.copy_(row)


def _overwrite(given: Sequence[Tensor], found: Sequence[Tensor]) -> None:
    """Copy a batch's results over its inputs, so that they are freed before the next batch.

    A result may itself be a view of `given`.
    """
    changed = [(old, new) for old, new in zip(given, found, strict=False) if not old.is_set_to(new)]
    for old, new in [(old, x.clone() if shares_memory(x, given) else x) for old, x in changed]:
        old.copy_(new)


def _stacked(leaves: Sequence[Leaf], values: Tensor) -> Tensor:
    return shaped(values, (len(leaves), *leaves[0].shape), _order(leaves[0]))


def _order(leaf: Leaf) -> Order:
    """The memory order of a stack of such leaves."""
    return leaf.order and (0, *(1 + d for d in leaf.order))
