"""Checking thousands of leaves on every call, at the price of one native comparison."""

from collections.abc import Callable, Sequence
from typing import Any

from gradtx_kernels.columns import PLAIN, Leaves
from gradtx_kernels.internals import lookalike_test, observed, transformed

_REMEMBERED = ("plain", "uniform", "ordered", "requires_grad")


class Recogniser:
    """Remembers what the last good column looked like, though not where it lay."""

    def __init__(self) -> None:
        self._known: tuple[Callable[..., bool], tuple[int, ...], dict[str, bool]] | None = None

    def column(self, values: Sequence[Any], fits: Callable[[Leaves], bool]) -> Leaves | None:
        """The values as a column, if they are plain tensors of one kind that `fits` accepts."""
        eager, known = not observed() and not transformed(), self._known
        if eager and known and len(values) == len(known[1]) and known[0](*values):
            column = Leaves(values, known[1])
            vars(column).update(known[2])
            return column
        if not values or not PLAIN.issuperset(map(type, values)):
            return None
        column = Leaves(values)
        if not column.uniform or not fits(column):
            return None
        if eager:
            facts = {name: getattr(column, name) for name in _REMEMBERED}
            self._known = lookalike_test(values), column.sizes, facts
        return column

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recogniser, ()
