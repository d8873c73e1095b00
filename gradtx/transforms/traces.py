"""The traces of a user's rule, from call to call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.core.kinds import Variant
from gradtx.core.value import Value, apply
from gradtx.transforms.references import Reference, references, unchanged
from gradtx_kernels import ir
from gradtx_kernels.internals import observed


class Traces:
    """Caches a rule's trace until something that the rule refers to changes."""

    def __init__(self, rule: Any) -> None:
        """`rule` is a function, or a tuple of all those that a trace calls."""
        self._rule = rule
        self._last: tuple[list[Reference], Variant] | None = None
        # For each form of the graph, its constants. None stands for one that has changed.
        self._constants: dict[Hashable, list[str | None]] = {}

    def __reduce__(self) -> Any:
        return Traces, (self._rule,)

    def current(self, trace: Callable[[], Sequence[ir.Node] | str]) -> Variant:
        """The cached trace, or a new one from `trace`, which gives results or why it has none."""
        if (last := self._last) and unchanged(last[0]):
            return last[1]
        watched, roots = references(self._rule), trace()
        variant = (roots, ()) if isinstance(roots, str) else self._with_inputs(roots)
        # Cache no trace that captured a tensor: the rule may make a new one on each call.
        lasts = not (observed() or any(isinstance(x, Tensor) for x in variant[1]))
        self._last = (watched, variant) if watched is not None and lasts else None
        return variant

    def _with_inputs(self, roots: Sequence[ir.Node]) -> Variant:
        """Make inputs of the trace's tensors, and of numbers that change, to avoid recompiling."""
        outside = [n for n in ir.walk(roots) if n.op in ("captured", "constant")]
        texts = [n.attr if n.op == "constant" else None for n in outside]
        known = self._constants.setdefault(_numbered(roots, outside), texts)
        known[:] = [old if old == new else None for old, new in zip(known, texts, strict=True)]
        inputs = [n for n, text in zip(outside, known, strict=True) if text is None]
        values = [n.attr.tensor if n.known is None else n.known for n in inputs]
        return _numbered(roots, inputs), values


def _numbered(roots: Sequence[ir.Node], inputs: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
    """The graph with each of these nodes replaced by its place among them."""
    places = {n: ir.node("captured", attr=i) for i, n in enumerate(inputs)}
    nodes = ir.rewrite(roots, lambda n, args: places.get(n) or ir.rebuilt(n, args))
    return tuple(nodes[root] for root in roots)


def applied(
    n: ir.Node, args: Sequence[Value], given: Mapping[Any, Value], captured: Sequence[Value]
) -> Value:
    """A node of a trace, on a step's own values. `args` are those of the node's operands."""
    if n.op in ("argument", "captured"):
        return (given if n.op == "argument" else captured)[n.attr]
    return apply(n.op, *args) if args else Value(n)
