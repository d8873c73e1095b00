"""Identities that let a rule's reductions share their passes over the elements.

In a trace, a "reduce" has the `attr` (how, from, to), and a "spread" (from, to). Each end is a
summary's shape, or None for the leaf's elements.
"""

from collections.abc import Callable, Sequence

from gradtx.core.value import Value
from gradtx.transforms.rules import ELEMENTS
from gradtx.transforms.shaped import Shape
from gradtx_kernels import ir
from gradtx_kernels.ir import Node


def with_fewer_passes(roots: Sequence[Node]) -> list[Node]:
    """The same graph, rewritten so that its reductions share passes where they can."""
    roots = _rewritten(roots, _factored)
    passes = [n for n in ir.walk(roots) if _is_pass(n)]

    def from_finer(n: Node, args: list[Node]) -> Node:
        """Compute a reduction from a finer one, such as the rows' totals, if that is needed too."""
        finer = (
            other.attr[2]
            for other in passes
            if _is_pass(n) and other is not n and (other.args, other.attr[0]) == (n.args, n.attr[0])
            if _covers(other.attr[2], n.attr[2])
        )
        if (shape := max(finer, default=None)) is None:
            return ir.rebuilt(n, args)
        how, _, to = n.attr
        return _reduce(
            "max" if how == "max" else "sum", _reduce(how, args[0], None, shape), shape, to
        )

    return _rewritten(roots, from_finer)


def _factored(n: Node, args: list[Node]) -> Node:
    """Move a factor that is constant along a row out of the row's sum of squares."""
    if not _is_pass(n):
        return ir.rebuilt(n, args)
    (how, _, to), (x,) = n.attr, args
    if how == "sum" and x.op == "mul" and x.args[0] is x.args[1]:
        how, x = "squares", x.args[0]
    if how == "squares" and x.op in ("mul", "div") and x.args[0].per_element:
        values, factor = x.args
        if factor.op == "spread" and _covers(rows := factor.attr[0], to):
            size, squares = Value(factor.args[0]), Value(_reduce(how, values, None, rows))
            total = squares * size * size if x.op == "mul" else squares / size / size
            return _reduce("sum", total.node, rows, to)
    return _reduce(how, x, None, to)


def _is_pass(n: Node) -> bool:
    return n.op == "reduce" and n.attr[1] is None


def _covers(fine: Shape, coarse: Shape) -> bool:
    return all(m in (1, n) for n, m in zip(fine, coarse, strict=True))


def _reduce(how: str, x: Node, before: Shape | None, after: Shape) -> Node:
    return ir.node("reduce", x, attr=(how, before, after), extent=ELEMENTS)


def _rewritten(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    nodes = ir.rewrite(roots, rule)
    return [nodes[root] for root in roots]
