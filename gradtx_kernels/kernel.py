"""Kernels: parts of a graph as numbered steps.

They are plain values with no tensor and no name in them, and so the keys of the back ends' caches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradtx_kernels.ir import Node, walk

# A span is this many consecutive elements, counted from a leaf's start. They can share a scale.
SPAN = 32
# A special `ord` for a measure: the 2-norm, from a float64 sum of squares, with no count of NaNs
# and infs. It never reads an element twice, so the kernel may overwrite what it measures.
IN_PASSING = -2.0
SCALES = "scales"  # A special dtype for a column: one int16 for each span.


class Step(NamedTuple):
    op: str
    args: tuple[int, ...] = ()  # Earlier steps.
    attr: Any = None
    length: int | None = None  # In a scalar kernel, a vector's length, which may be 0.


class Kernel(NamedTuple):
    """One pass over the elements of many leaves.

    Beside `POINTWISE` and `INTEGER`, a step is a "constant" (`attr` is its text), a "read" of the
    column `attr`, the "scalar" number `attr`, the same as a "word", or the element's "position" in
    its leaf. All of an element's reads come before its stores, so a column may be both. A kernel
    that measures takes no "span_max", and stores to a column that it reads only if it measures
    `IN_PASSING`. Columns of integers are read and stored as words.

    The columns in `spreads` are summaries, in which several elements share an entry. A kernel may
    store to one of them, and then to nothing else: it `reduces` the elements into their entries.
    """

    steps: tuple[Step, ...]
    stores: tuple[tuple[int, int], ...]  # (step, column)
    measures: tuple[tuple[int, float], ...]  # (step, ord): its norm, NaNs and infs, by leaf.
    columns: tuple[str, ...]  # Each column's dtype.
    dtype: str  # Of the arithmetic.
    guard: int | None = None  # The index of a scalar. Leaves for which it is 0 are not touched.
    spreads: tuple[int, ...] = ()
    reduces: str | None = None  # How it reduces: "sum", "max", or "squares" for their sum.
    dims: int = 0  # The number of dims in each row of `Operands.geometry`.

    @property
    def scalars(self) -> int:
        used = [step.attr for step in self.steps if step.op in ("scalar", "word")]
        return 1 + max([*used, -1 if self.guard is None else self.guard])


class Cell(NamedTuple):
    """The place of a float64 number or vector."""

    buffer: int  # An entry of the frame's address table. 0 is the frame itself.
    offset: int  # In elements.
    length: int | None = None


class ScalarKernel(NamedTuple):
    """All the arithmetic on numbers and vectors between two passes, in float64.

    Beside `POINTWISE` and "constant", a step is a "load" of the cell `attr`; a "take" of the
    entries of the cell `attr[0]` at the positions that the cell `attr[1]` holds; or a number
    that is the "sum" of a vector, or its "norm" of the order `attr`, which neither overflows nor
    drops a NaN. A number that meets a vector, or is stored to one, is broadcast. All loads come
    before the stores.
    """

    steps: tuple[Step, ...]
    stores: tuple[tuple[int, Cell], ...]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lower(
    roots: Sequence[Node], is_source: Callable[[Node], bool], source: Callable[[Node], Step]
) -> tuple[tuple[Step, ...], list[int]]:
    """The steps that compute `roots`, and each root's index among them.

    `source` gives the step that loads a node for which `is_source` holds.
    """
    steps: list[Step] = []
    places: dict[Node, int] = {}
    for n in walk(roots, is_source):
        places[n] = len(steps)
        if n.op != "constant" and is_source(n):
            steps.append(source(n))
        else:
            length = len(n.extent) if isinstance(n.extent, tuple) else None
            steps.append(Step(n.op, tuple(places[arg] for arg in n.args), n.attr, length))
    return tuple(steps), [places[root] for root in roots]
