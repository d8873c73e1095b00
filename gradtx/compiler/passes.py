"""Lowering what is to be stored and measured over one group's elements into a kernel."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from gradtx.compiler.places import Places
from gradtx.compiler.program import View
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node
from gradtx_kernels.kernel import SCALES, Kernel, Step, lower, name_of

Stores = Sequence[tuple[Node, View]]


class Lowered(NamedTuple):
    kernel: Kernel
    columns: tuple[View, ...]
    scalars: tuple[Node, ...]


def is_operand(n: Node) -> bool:
    """Whether a kernel loads the node. Any other is computed anew in each pass that needs it."""
    return not n.per_element or not (n.op in ir.POINTWISE or n.op in ir.INTEGER)


def columns_of(roots: Sequence[Node]) -> set[Node]:
    """The per-element operands that a kernel has to read to compute these nodes."""
    return {n for n in ir.walk(roots, is_operand) if n.per_element and is_operand(n)}


def lower_pass(
    elements: Elements,
    stores: Stores,
    measures: Sequence[Node],
    places: Places,
    reduces: str | None = None,
) -> Lowered:
    """The kernel that makes these stores and takes these measures, with its operands."""
    one = ir.constant(1)
    values, gates = (
        [n for n, _ in stores],
        [] if reduces or measures else _gates(stores, places.view),
    )
    gate = reduce(lambda a, b: ir.pointwise("where", a, one, b), gates) if gates else None
    if len(gates) == 1:  # The kernel runs only where the gate is open, so inside it the gate is 1.
        opened = ir.rewrite(
            values,
            lambda n, args: one if n is gate else n if is_operand(n) else ir.rebuilt(n, args),
            is_operand,
        )
        values = [opened[n] for n in values]
    columns: dict[View, int] = {}
    scalars: dict[Node, int] = {}

    def load(n: Node) -> Step:
        if view := places.view(n):
            return Step("read", attr=columns.setdefault(view, len(columns)))
        if n.op == "position":
            return Step(n.op)
        if n.op == "word":
            return Step(n.op, attr=scalars.setdefault(n.args[0], len(scalars)))
        return Step("scalar", attr=scalars.setdefault(n, len(scalars)))

    steps, roots = lower([*values, *(m.args[0] for m in measures)], is_operand, load)
    targets = [columns.setdefault(view, len(columns)) for _, view in stores]
    kernel = Kernel(
        steps,
        tuple(zip(roots, targets, strict=False)),
        tuple(zip(roots[len(stores) :], (m.attr for m in measures), strict=True)),
        tuple(SCALES if x.buffer.span > 1 else name_of(x.buffer.dtype) for x in columns),
        name_of(places.plan.layout.dtype_of(elements)),
        None if gate is None else scalars.setdefault(gate, len(scalars)),
        tuple(c for view, c in columns.items() if view.summary),
        reduces,
    )
    return Lowered(kernel, tuple(columns), tuple(scalars))


def _gates(stores: Stores, view: Callable[[Node], View | None]) -> list[Node]:
    """The conditions of the stores, if every store changes nothing where its condition is 0.

    Empty if some store has no such condition, or one that differs from element to element.
    """
    gates = [n.args[0] for n, to in stores if n.op == "where" and view(n.args[2]) == to]
    if len(gates) < len(stores) or any(gate.per_element for gate in gates):
        return []
    return list(dict.fromkeys(gates))
