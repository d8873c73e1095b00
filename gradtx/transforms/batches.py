"""Matrices of one shape as batches, each of which has one owner among the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.transforms.matrices import Stack

# The most elements in a batch, with its moments, unless one leaf has more. This bounds the rule's
# temporaries. In smaller batches a CPU would spend much of its time starting operations.
_ON_CPU, _ELSEWHERE = 1 << 21, 1 << 26


class Form(NamedTuple):
    """What the leaves of a batch have in common."""

    shape: tuple[int, ...]
    stack: Stack
    parts: tuple[int, ...]  # The number of outputs of each matrix in a fused one, such as QKV.
    dtype: torch.dtype
    device: torch.device

    @property
    def cost(self) -> int:
        """Roughly the work of multiplying each of a leaf's matrices by its Gram matrix."""
        inputs = self.stack.fans[0]
        return self.stack.height * sum(n * inputs * min(n, inputs) for n in self.parts)

    def matrices(self, leaves: Tensor) -> Sequence[Tensor]:
        """For each part, all its (out, in) matrices in some stacked leaves."""
        matrices = self.stack.matrices(leaves)
        return matrices.split(self.parts, 1) if len(self.parts) > 1 else [matrices]

    def leaves(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `matrices`."""
        return self.stack.leaves(torch.cat(parts, 1) if len(parts) > 1 else parts[0], self.shape)


class Batch(NamedTuple):
    form: Form
    leaves: tuple[Leaf, ...]
    owner: int | None  # None if no other rank has a share in them.
    group: int | None  # Without an owner: the group in whose buffer they lie end to end.


def is_shared(layout: Layout, group: Group) -> bool:
    """Whether the ranks have one gradient for these leaves, whole or in pieces."""
    spread = group.sharding.reduce or any(leaf.form or leaf.cuts for leaf in group.leaves)
    return bool(spread and layout.topology.peers)


def batches_of(
    layout: Layout, groups: Mapping[int, Group], forms: Mapping[int, Form], kept: Mapping[Form, int]
) -> list[Batch]:
    """Batch the leaves by form, and give shared ones owners. All ranks get the same owners.

    `kept` has the number of elements in the moments that an owner keeps for one leaf.
    The costliest leaf goes first, each to the rank with the least work so far.
    """
    ranks = layout.topology.peers
    loads, alike = [0] * (ranks.size if ranks else 1), defaultdict(list)
    shared = {i for i, group in groups.items() if is_shared(layout, group)}
    leaves = [(leaf, i) for i, group in groups.items() for leaf in group.leaves]
    for leaf, i in sorted(leaves, key=lambda x: (-forms[x[0].number].cost, x[0].number)):
        if 0 in leaf.whole:
            continue
        key: Any = forms[leaf.number], None, i, leaf.order
        if i in shared:
            loads[owner := loads.index(min(loads))] += key[0].cost
            key = key[0], owner, None, ()
        alike[key].append(leaf)
    batches = []
    for (form, owner, i, _), members in alike.items():
        most = _ON_CPU if form.device.type == "cpu" else _ELSEWHERE
        fitting = max(most // (math.prod(form.shape) + kept[form]), 1)
        # A power of two, as a CPU gives each thread whole matrices: 3 take as long as 4.
        count = 1 << fitting.bit_length() - 1
        cuts = range(0, len(members), count)
        batches += [Batch(form, tuple(members[at : at + count]), owner, i) for at in cuts]
    return batches


def rounds_of(batches: list[Batch]) -> Iterator[dict[int, int]]:
    """The rounds in which owners work at the same time: for each, every owner's batch index."""
    queues: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, batch in enumerate(batches):
        if batch.owner is not None:
            queues[batch.form.dtype, batch.form.device][batch.owner].append(place)
    for queue in queues.values():
        for turn in range(max(map(len, queue.values()))):
            yield {owner: own[turn] for owner, own in queue.items() if turn < len(own)}
