"""The IR: a graph of immutable nodes. Equal nodes are one object, so equal work is done once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary


@dataclass(frozen=True)
class Elements:
    """Every element of one group of leaves, or of this rank's slice of them.

    With `shapes` they are the entries of a summary, such as one for each row. A leaf's shape has a
    1 for each dim that is summed up, and is None if the leaf has no such summary. A summary is
    row-major, and whole on each rank that holds a piece of its leaf.
    """

    group: int
    sliced: bool = False
    shapes: tuple[tuple[int, ...] | None, ...] | None = None


# A node is one number (None), a vector with one for each of these leaves or ranks, or elements.
Extent = None | tuple[int, ...] | Elements

# What every back end computes, at any extent. Comparisons give 1 or 0, and `where` tests for 0.
POINTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "lt", "le", "eq", "where", "detach"}
    | {"exp", "log", "pow", "tanh", "sigmoid", "cos", "floor"}
    | {"round_float16", "round_bfloat16", "round_float32"}
)
# What back ends compute for elements only, to or from 32-bit words; see `words.py`. An `attr`
# stands for a second operand that is constant.
INTEGER = frozenset(
    {"iadd", "isub", "imul", "idiv", "and", "or", "xor", "shl", "shr", "imin", "imax"}
    | {"bits", "from_bits", "truncated", "number", "span_max"}
)
_EXACT = {op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "eq")}


class Node:
    """One operation of the graph. Make it with `node`, so that equal nodes are one object."""

    __slots__ = ("__weakref__", "args", "attr", "extent", "op")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any, extent: Extent) -> None:
        self.op, self.args, self.attr, self.extent = op, args, attr, extent

    @property
    def per_element(self) -> bool:
        return isinstance(self.extent, Elements)

    @property
    def known(self) -> float | None:
        """Its value, if it is a constant."""
        return float(self.attr) if self.op == "constant" else None


_nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def node(op: str, *args: Node, attr: Hashable = None, extent: Extent = None) -> Node:
    key = op, args, attr, extent
    return _nodes.get(key) or _nodes.setdefault(key, Node(*key))


def constant(value: float) -> Node:
    # As text, NaN equals itself and -0 differs from 0.
    return node("constant", attr=repr(float(value)))


def vector(values: Iterable[float], extent: tuple[int, ...]) -> Node:
    """A constant for each leaf or rank."""
    values = tuple(map(float, values))
    if len(set(values)) == 1:
        return constant(values[0])
    return node("vector", attr=values, extent=extent)


def pointwise(op: str, *args: Node, attr: Hashable = None) -> Node:
    """An operation at the extent of its widest operand, folded where that changes no bit."""
    known: list[Any] = [arg.known for arg in args]
    if op == "where" and (known[0] is not None or args[1] is args[2]):
        return args[2] if known[0] == 0 else args[1]
    if op == "where" and known[1:] == [1, 0] and args[0].op in ("lt", "le", "eq"):
        return args[0]
    if op in _EXACT and None not in known:
        return constant(_EXACT[op](*known))
    if op == "detach" and known[0] is not None:
        return args[0]
    if op in ("mul", "div") and known[1] == 1:
        return args[0]
    if op == "mul" and known[0] == 1:
        return args[1]
    extents = [arg.extent for arg in args if arg.extent is not None]
    if elements := next((e for e in extents if isinstance(e, Elements)), None):
        return node(op, *args, attr=attr, extent=elements)
    if not extents:
        return node(op, *args, attr=attr)
    shared: Any = extents[0]
    for other in extents[1:]:
        if other != shared:
            shared = tuple(sorted(set(shared).intersection(other)))  # type: ignore[arg-type]
    return node(op, *(take(arg, shared) for arg in args), attr=attr, extent=shared)


def take(root: Node, ids: tuple[int, ...]) -> Node:
    """The entries `ids` of a vector, picked from its sources, since only those are in memory."""

    def is_source(n: Node) -> bool:
        return n.extent is None or n.op not in POINTWISE

    def picked(n: Node, args: list[Node]) -> Node:
        if not is_source(n):
            return pointwise(n.op, *args)
        source = n.args[0] if n.op == "take" else n
        return source if source.extent in (None, ids) else node("take", source, extent=ids)

    return root if root.extent in (None, ids) else rewrite([root], picked, is_source)[root]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each node once, after its operands. It does not enter the operands of a node that `stop`s."""
    seen: set[Node] = set()
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        n, ready = waiting.pop()
        if ready:
            yield n
        elif n not in seen:
            seen.add(n)
            waiting.append((n, True))
            waiting += [] if stop(n) else [(arg, False) for arg in reversed(n.args)]


def rewrite(
    roots: Iterable[Node],
    rule: Callable[[Node, list[Node]], Node],
    stop: Callable[[Node], bool] = lambda _: False,
) -> dict[Node, Node]:
    """What `rule(node, its rewritten operands)` makes of each node."""
    done: dict[Node, Node] = {}
    for n in walk(roots, stop):
        done[n] = rule(n, list(n.args) if stop(n) else [done[arg] for arg in n.args])
    return done


def rebuilt(n: Node, args: list[Node]) -> Node:
    """The same operation on other operands."""
    if n.op in POINTWISE:
        return pointwise(n.op, *args)
    if n.op == "take":
        return take(args[0], n.extent)  # type: ignore[arg-type]
    extent = next((x.extent for x in args if x.per_element), None) if n.op in INTEGER else None
    return node(n.op, *args, attr=n.attr, extent=extent or n.extent) if args else n
