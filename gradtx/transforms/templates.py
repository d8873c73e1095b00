"""From the traces of a rule, one for each shape of leaf, to nodes over whole groups.

Traces that differ only in their shapes and constants become one template, and so share their
kernels and launches. A rule that branches on shapes has a template for each branch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from gradtx.core.context import Context
from gradtx.core.value import Value
from gradtx.layout.layout import Group
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node

_VARYING = ("constant", "reduce", "spread", "kept")  # Their `attr` may differ from leaf to leaf.


def templates(
    ctx: Context, group: Group, traces: Sequence[Sequence[Node] | None]
) -> list[tuple[tuple[Node, ...], dict[int, list[Any]]]]:
    """A group's templates, each with its leaves' varying attributes by their place in the group."""
    known = {id(roots): _abstracted(roots) for roots in traces if roots}
    members: dict[Hashable, dict[int, list[Any]]] = defaultdict(dict)
    for place, (leaf, roots) in enumerate(zip(group.leaves, traces, strict=True)):
        if roots:
            template, attrs = known[id(roots)]
            key = template, *ctx.layout.holders_of(leaf)
            members[key][place] = attrs
    return [(key[0], found) for key, found in members.items()]  # type: ignore[index]


def _abstracted(roots: Sequence[Node]) -> tuple[tuple[Node, ...], list[Any]]:
    attrs: list[Any] = []

    def numbered(n: Node, args: list[Node]) -> Node:
        if n.op not in _VARYING:
            return ir.node(n.op, *args, attr=n.attr, extent=n.extent)
        attrs.append(n.attr)
        # What a reduction does, and whether it or a spread is over elements, stay in the template.
        fixed = [x if isinstance(x, str) else x is None for x in n.attr] if n.args else []
        return ir.node(f"varying {n.op}", *args, attr=(len(attrs) - 1, *fixed), extent=n.extent)

    nodes = ir.rewrite(roots, numbered)
    return tuple(nodes[root] for root in roots), attrs


def filled_in(
    ctx: Context,
    i: int,
    template: Sequence[Node],
    members: Mapping[int, Sequence[Any]],
    source: Callable[[Node], Node],
    kept: Callable[[Sequence[Any]], Any],
) -> list[Node]:
    """The template as nodes over the leaf group `i`.

    `source` gives the nodes of its arguments. `kept` makes a kept summary's `attr` from the leaves'
    own.
    """
    group = ctx.layout.groups[i]
    places = range(len(group.leaves))

    def extent(shapes: Sequence[Any]) -> Elements:
        return Elements(i, False, tuple(shapes) if any(x is not None for x in shapes) else None)

    roots: dict[Node, Node] = {}  # Norms, by their squares, which may overflow where they do not.

    def squares(value: Node) -> Node:
        norms = ctx.leaf_norms(Value({i: value})).node
        roots[square := ir.pointwise("mul", norms, norms)] = norms
        return square

    def made(n: Node, args: list[Node]) -> Node:
        if n.op == "sqrt" and args[0] in roots:
            return roots[args[0]]
        if not n.op.startswith("varying"):
            return ir.pointwise(n.op, *args) if args else source(n)
        attrs = [members[place][n.attr[0]] if place in members else None for place in places]
        if n.op == "varying constant":
            usual = next(filter(None, attrs))
            return per_leaf(group, [float(attr or usual) for attr in attrs])
        before, after = ([attr and attr[k] for attr in attrs] for k in (-2, -1))
        if n.op == "varying kept":
            return ir.node("kept", attr=kept(before), extent=extent(after))
        if n.op == "varying spread":
            return ctx.spread(args[0], extent(before), extent(after))
        # A whole leaf's norm joins the pass that takes other norms. But all ranks combine those,
        # and a pipeline's stages may hold leaves for which the rule asks for different numbers.
        whole = all(before[k] is None and math.prod(after[k] or ()) == 1 for k in members)
        if n.attr[1] == "squares" and whole and not ctx.layout.topology.pipeline:
            return squares(args[0])
        return ctx.summarise(n.attr[1], args[0], extent(before), extent(after))

    nodes = ir.rewrite(template, made)
    return [nodes[root] for root in template]


def per_leaf(group: Group, values: Sequence[float]) -> Node:
    pairs = sorted(zip(group.numbers, values, strict=True))
    return ir.vector([value for _, value in pairs], tuple(number for number, _ in pairs))
