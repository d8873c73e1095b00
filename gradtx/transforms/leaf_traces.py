"""Tracing a rule for a whole leaf, once for each shape."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import torch

from gradtx.core.value import Value, lift
from gradtx.transforms.algebra import with_fewer_passes
from gradtx.transforms.rules import ELEMENTS, argument
from gradtx.transforms.shaped import Dims, Shape, Shaped, Unfusable, summary_shape
from gradtx.transforms.starts import Moment
from gradtx.transforms.symbols import UNFUSED, Symbol
from gradtx_kernels import ir

_READINGS = 16  # The most ways of matching the moments' dims to a leaf's dims that are tried.


class Kind(NamedTuple):
    """All that a rule can tell of a leaf."""

    shape: Shape
    dtype: torch.dtype
    options: tuple[tuple[str, Any], ...] = ()


class Argument(NamedTuple):
    """One of the moments that a rule is given."""

    name: str
    shape: Shape
    offset: int | None  # Its start in the leaf's tensor of this name. None if it lies in chunks.


def arguments_of(moments: Mapping[str, Moment], in_chunks: Mapping[str, float]) -> list[Argument]:
    found = []
    for name, moment in moments.items():
        offset = 0
        for shape in moment.parts or [moment.shape]:
            found.append(Argument(name, shape, None if name in in_chunks else offset))
            offset += math.prod(shape)
    return found


def traced(
    call: Callable[..., Sequence[Any]],
    kind: Kind,
    moments: Sequence[Argument],
    numbers: Sequence[str],
    leaves: Sequence[str],
) -> list[ir.Node]:
    """Trace a rule. Returns the update, the new moments, then the old value of each kept summary.

    `numbers` and `leaves` are the keywords that are one number, and those that are like the leaf.
    """
    if kind.dtype.is_complex:
        raise Unfusable("its leaves are complex")
    readings = (list(_readings(kind.shape, x.shape)) for x in moments)
    fault: Exception = Unfusable("a moment's shape is not that of its leaf's rows or columns")
    for n, dims in enumerate(islice(product(*readings), _READINGS)):
        try:
            return _traced(call, kind, list(zip(moments, dims, strict=True)), numbers, leaves)
        except Unfusable as error:
            fault = fault if n else error
    raise fault


def _readings(leaf: Shape, shape: Shape) -> Iterator[Dims]:
    """Each way to match a moment's dims to its leaf's. The way of broadcasting comes first."""
    long = [n for n in shape if n != 1]
    aligned = [len(leaf) - len(shape) + i for i, n in enumerate(shape) if n != 1]
    ways = sorted(combinations(range(len(leaf)), len(long)), key=lambda way: list(way) != aligned)
    for way in (way for way in ways if [leaf[d] for d in way] == long):
        rest = iter(way)
        yield tuple(None if n == 1 else next(rest) for n in shape)


def _traced(
    call: Callable[..., Sequence[Any]],
    kind: Kind,
    moments: Sequence[tuple[Argument, Dims]],
    numbers: Sequence[str],
    leaves: Sequence[str],
) -> list[ir.Node]:
    shape, own = kind.shape, next(_readings(kind.shape, kind.shape))

    def shaped(value: Value, dims: Dims = (), summary: bool = False) -> Shaped:
        return Shaped(Symbol(value, kind.dtype), shape, dims, summary)

    def like_leaf(name: Any) -> Shaped:
        return shaped(argument(name, ELEMENTS), own)

    def moment(x: Argument, dims: Dims) -> Shaped:
        if x.offset is None:
            return like_leaf(("moment", x.name))
        attr = (x.name, x.offset), summary_shape(shape, dims)
        return shaped(Value(ir.node("kept", attr=attr, extent=ELEMENTS)), dims, True)

    old = [like_leaf(("g",)), *(moment(*pair) for pair in moments)]
    keywords = {name: shaped(argument(name)) for name in numbers} | dict(kind.options)
    new = call(old, keywords | {name: like_leaf(name) for name in leaves})
    roots = [_in_place_of(before, after) for before, after in zip(old, new, strict=True)]
    if missing := next((n.attr for n in ir.walk(roots) if n.op == UNFUSED), None):
        raise Unfusable(f"no kernel has {missing}")
    return with_fewer_passes(roots) + [x.node for x in old if x.summary]


def _in_place_of(old: Shaped, new: Any) -> ir.Node:
    """The node of the rule's result `new`, broadcast to the form of its argument `old`."""
    if not isinstance(new, Shaped):
        return lift(new).node
    result = new.expand_as(old) if old.summary or new.summary else new
    if [d for d in new.expand_as(old).dims if d is not None] != [
        d for d in old.dims if d is not None
    ]:
        raise Unfusable("a result has another shape than what it stands for")
    if old.summary and not result.summary and result.node.per_element:
        return result.unsqueeze(-1).sum(-1).node  # The leaf's elements, as a summary.
    return result.spread(old.extent).value.node
