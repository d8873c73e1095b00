"""The matrices of one rule in one layout: their batches, and the moments that owners keep."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.stage import Row, Setup, Tensors
from gradtx.layout import slices
from gradtx.layout.layout import Group, Layout
from gradtx.transforms.batches import Form, batches_of
from gradtx.transforms.delivery import Delivery
from gradtx.transforms.starts import Moment
from gradtx_kernels.memory import empty

# From a matrix's shape and dtype, its moments by name.
Describe = Callable[[tuple[int, int], torch.dtype], dict[str, Moment]]


class OfMatrix(NamedTuple):
    """A moment that has a shape of its own for each matrix, unlike one that is like the leaves."""

    name: str
    key: str  # The name, with the part's number if the leaf is split.
    moment: Moment


class Survey:
    """What follows from the leaves' forms, worked out once."""

    def __init__(
        self,
        layout: Layout,
        groups: Mapping[int, Group],
        forms: Mapping[int, Form],
        describe: Describe,
        narrow: bool,
    ) -> None:
        """`forms` is by leaf number. `narrow` says that the moments have a narrow format."""
        shapes = {
            form: [(n, form.stack.fans[0]) for n in form.parts]
            for form in dict.fromkeys(forms.values())
            if 0 not in form.shape
        }
        moments = {form: [describe(x, form.dtype) for x in own] for form, own in shapes.items()}
        every = [pair for form in shapes for pair in zip(shapes[form], moments[form], strict=True)]
        # The moments that have a value for each element of a leaf, with their starts.
        self.like_leaves: dict[str, Any] = {
            name: first.start
            for name, first in (every[0][1] if every else {}).items()
            if all(x[name].is_elementwise(s) and x[name].start == first.start for s, x in every)
        }
        # Only kernels read and write narrow formats, so those cannot stay with the owner.
        self.in_chunks = self.like_leaves if narrow else {}
        # For each form, and for each of its parts, the other moments.
        self.of_parts = {
            form: [
                [
                    OfMatrix(name, f"{name}_{part}" if len(each) > 1 else name, moment)
                    for name, moment in own.items()
                    if name not in self.like_leaves
                ]
                for part, own in enumerate(each)
            ]
            for form, each in moments.items()
        }
        self.kept = {form: self._kept(form) for form in shapes}
        sizes = {x: sum(math.prod(y.shape) for y in own.values()) for x, own in self.kept.items()}
        self.batches = batches_of(layout, groups, forms, sizes)
        self.delivery = Delivery(layout, groups, self.batches)
        places = {number: i for i, number in enumerate(forms)}
        # For each batch, the place of each matrix's leaf among the stage's leaves.
        self.places = [
            [places[leaf.number] for leaf in x.leaves for _ in range(x.form.stack.height)]
            for x in self.batches
        ]

    def _kept(self, form: Form) -> dict[str, Moment]:
        """By key, each moment that the owner keeps, with its shape for one leaf."""
        height, starts = (form.stack.height,) * (form.stack.height > 1), self.like_leaves.items()
        whole = {name: Moment(form.shape, x) for name, x in starts if name not in self.in_chunks}
        others = (x for part in self.of_parts[form] for x in part)
        return whole | {key: x._replace(shape=height + x.shape) for _, key, x in others}

    def first_moments(self, setup: Setup) -> Tensors:
        """The starts of the batches that this rank owns, and where each leaf's part lies."""
        tensors: dict[str, Tensor] = {}

        def start(b: int, leaves: Sequence[Tensor] = ()) -> list[Tensor]:
            tensors.update(self._started(b, leaves))
            return []

        if any(x.reads for own in self.kept.values() for x in own.values()):
            self.delivery.run(setup.layout, [_flat_params(setup, self.delivery)], 0, start)
        else:
            for b in self.delivery.own:
                start(b)
        rows = {}
        for b, (form, leaves, owner, _) in enumerate(self.batches):
            for key, moment in self.kept[form].items():
                batch = f"{key}/{b}" if f"{key}/{b}" in tensors else None
                fill = None if callable(moment.start) else moment.start
                for place, leaf in enumerate(leaves):
                    row = Row(leaf.number, moment.shape, form.dtype, owner, batch, place, fill)
                    rows[f"{key}/{leaf.path}"] = row
        return Tensors(tensors, True, rows)

    def _started(self, b: int, params: Sequence[Tensor]) -> dict[str, Tensor]:
        """A batch's first moments. `params` has its stacked leaves, if a start reads them."""
        form, leaves = self.batches[b][:2]
        kept = self.kept[form]
        size, count = len(leaves) * math.prod(form.shape), len(leaves) * form.stack.height
        made = {
            name: empty(size, form.dtype, form.device).fill_(start)
            for name, start in self.like_leaves.items()
            if name in kept
        }
        for part, own in enumerate(self.of_parts[form]):
            for _, key, moment in own:
                if moment.reads:
                    start = torch.stack([moment.made(x) for x in form.matrices(params[0])[part]])
                else:
                    blank = torch.zeros((), dtype=form.dtype, device=form.device)
                    start = moment.made(blank.expand(form.parts[part], form.stack.fans[0]))
                    start = start.expand(count, *moment.shape)
                made[key] = start.to(form.dtype).clone(memory_format=torch.contiguous_format)
        return {f"{key}/{b}": x.view(len(leaves), *kept[key].shape) for key, x in made.items()}


def _flat_params(setup: Setup, delivery: Delivery) -> list[Tensor]:
    """For each group, this rank's share of its parameters, as a step's callback gets them."""
    flats, rest = [], iter(setup.params)
    for (i, group), order in zip(setup.groups.items(), delivery.orders, strict=True):
        own = [leaf.flat(next(rest)).to(group.compute) for leaf in group.leaves]
        own = slices.cut(group, own) if setup.layout.is_sliced(i) else own
        flats.append(torch.cat([own[place] for place in order]))
    return flats
