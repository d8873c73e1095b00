"""Taking the leaves out of a tree that is like one which has been checked in full."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradtx.internals import dtensor_specs, local_pieces
from gradtx.layout.aliasing import identity
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given, firsts
from gradtx.runtime.leaves import Checked, piece_of
from gradtx_kernels.tensors import arranged


class Reader:
    """Takes this rank's pieces out of trees like one that has been checked in full.

    Most leaves are regular: they serve as they are, and a native guard can check them. The odd ones
    are checked and converted anew on each call.
    """

    def __init__(self, layout: Layout, given: Given, what: str, seen: Checked) -> None:
        self.layout, self.what, self.dtypes, self.odd = layout, what, seen.dtypes, seen.odd
        self._regular = sorted(set(range(len(layout.leaves))) - set(seen.odd))
        self._strangers = bool(given.match.strangers)
        first = range(len(layout.leaves)) if self._strangers else given.match.first
        self._pick = _picker([first[i] for i in self._regular])
        self._odd_kinds = self._kinds(given)
        values = self._values(given)
        self._specs: list[Any] = []
        if layout.has_dtensors and not given.match.local:
            # Where a DTensor is missing, its form stands in, which equals no tensor's spec.
            pairs = zip(self._regular, dtensor_specs(values), strict=True)
            self._specs = [layout.leaves[i].form if x is None else x for i, x in pairs]
        self._simple = not (self._strangers or self.odd or self._specs)
        self.may_miss = any(x is None for x in values)
        self._strides = [x is not None and x.stride() for x in seen.pieces] if self.may_miss else []
        self._blanks: dict[int, Tensor] = {}

    def _values(self, given: Given) -> Sequence[Any]:
        # Paths that `init` did not see. `firsts` checks that they hold None.
        if self._strangers:
            return self._pick(firsts(self.layout, given, f"{self.what}s"))
        return self._pick(given.leaves)

    def _kinds(self, given: Given) -> list[Any]:
        """All that decides the type and dtype which the odd leaves are converted to."""
        kinds: list[Any] = []
        for i in self.odd:
            values = [given.leaves[place] for place in given.match.places[i]]
            tensors = [x for x in local_pieces(values) if isinstance(x, Tensor)]
            kinds += dtensor_specs(values)
            kinds += [(type(x), x.dtype, x.layout) for x in tensors]
            kinds.append(len(tensors) > 1 and len(set(map(identity, tensors))))
        return kinds

    def regular(self, given: Given) -> Sequence[Any] | None:
        """The regular leaves' pieces. None if the tree differs in a way that no guard sees."""
        if self._simple:
            return self._pick(given.leaves)
        values = self._values(given)
        if self.odd and self._kinds(given) != self._odd_kinds:
            return None
        if not self._specs:
            return values
        if (specs := dtensor_specs(values)) != self._specs and not (
            self.may_miss
            and all(x is None or a == b for x, a, b in zip(values, specs, self._specs, strict=True))
        ):
            return None
        return local_pieces(values)

    def with_blanks(self, regular: Sequence[Any]) -> list[Tensor]:
        """The pieces with a stand-in for each None, so one guard serves whichever are missing."""
        return [self._blank(at) if x is None else x for at, x in enumerate(regular)]

    def _blank(self, at: int) -> Tensor:
        """A stand-in that looks like a regular leaf's gradient, but holds no memory."""
        if (blank := self._blanks.get(at)) is None:
            layout, i = self.layout, self._regular[at]
            leaf, group = layout.leaves[i], layout.group_of[i]
            kind: Any = {"dtype": self.dtypes[group], "device": layout.groups[group].device}
            blank = torch.empty_strided(leaf.shape, self._strides[i] or leaf.strides, **kind)
            blank.untyped_storage().resize_(0)
            self._blanks[at] = blank
        return blank

    def completed(self, regular: Sequence[Any], given: Given, params: Given | None) -> list[Any]:
        """All pieces, with the odd ones converted and put among the `regular` ones.

        This may communicate, so call it only after every guard has passed.
        """
        layout, pieces = self.layout, list(regular)
        for i in self.odd:
            piece = piece_of(layout, i, given, self.what, params)
            if piece is not None:
                piece = arranged(piece.to(self.dtypes[layout.group_of[i]]), layout.leaves[i].order)
            pieces.insert(i, piece)
        return pieces


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else lambda x: [x[place] for place in places]
