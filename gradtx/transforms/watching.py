"""Rules that only watch a step, and put numbers for each leaf in the report."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.kinds import Retraced, Variant, Watching
from gradtx.core.stage import Setup, Slot, Values
from gradtx.core.value import Value, function_name, lift
from gradtx.layout.layout import Layout
from gradtx.transforms.references import tests_types
from gradtx.transforms.rules import ELEMENTS, Rule, argument, compares_elements, refuse_complex
from gradtx.transforms.symbols import UNFUSED, AnyReal, Symbol, unwrapped
from gradtx.transforms.traces import Traces, applied
from gradtx_kernels import ir

_NORM = "leaf norm"  # In a trace, the one reduction. Its `attr` is the order.


class _AnyLeaf(Symbol):
    """A symbol that can be reduced to one number.

    It has no shape, so one trace serves all leaves. A pipeline's ranks, which hold different ones,
    then take part in the same collectives.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func).removeprefix("linalg_").removeprefix("vector_")
        if name not in ("norm", "sum", "mean"):
            return super().__torch_function__(func, types, args, kwargs)
        named = {key: x for key, x in (kwargs or {}).items() if x is not None and x is not False}
        # Of a matrix, `linalg.norm` takes other norms than `vector_norm` does.
        if function_name(func) == "linalg_norm" and (named or args[1:]):
            raise TypeError("it calls linalg.norm with options")
        order = {"p": named.pop("ord")} if "ord" in named else {}
        return getattr(args[0], name)(*args[1:], **order, **named)

    def norm(self, p: Any = 2) -> _AnyLeaf:
        if p not in ("fro", 2, 1, math.inf):
            raise TypeError(f"it takes a norm of order {p}")
        if not self.value.node.per_element:  # A constant leaf and a number look alike.
            raise TypeError("it reduces a constant, or what is one number already")
        norm = ir.node(_NORM, self.value.node, attr=2.0 if p == "fro" else float(p))
        return _AnyLeaf(Value(norm), self.real)

    def sum(self) -> Any:
        """Kernels take norms: this is that of the positive part, less that of the negative."""
        x: Any = self * 1
        return x.norm(1) if self.is_bool else x.relu().norm(1) - (-x).relu().norm(1)

    def mean(self) -> Any:
        return (self / _AnyLeaf(argument("leaf size"), self.real)).sum()


@dataclass(frozen=True, eq=False, repr=False)
class Watcher(Rule, Retraced, Watching):
    """The stage of a rule that returns one number for each of `reports`."""

    reports: tuple[str, ...] = field(default=(), kw_only=True)
    linear = True

    def structure(self) -> Any:
        return super().structure(), self.reports

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if compares_elements(self._trace()):
            refuse_complex(setup)
        return {}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g, state

    @cached_property
    def _traces(self) -> Traces:
        return Traces(self.rule)

    def variant(self, layout: Layout, place: int) -> Variant:
        return self._traces.current(self._trace)

    def _trace(self) -> list[ir.Node]:
        symbol = partial(_AnyLeaf, real=AnyReal())
        keywords = {name: symbol(argument(name, ELEMENTS)) for name in self.leaf_keywords}
        keywords = {**self.options, **keywords}
        try:
            if tests_types(self.rule):
                raise TypeError("it tests the type of a value")
            found = self.rule(symbol(argument("the update", ELEMENTS)), **keywords)
            roots = [lift(unwrapped(x)).node for x in (found if type(found) is tuple else [found])]
            if missing := next((n.attr for n in ir.walk(roots) if n.op == UNFUSED), None):
                raise TypeError(f"no kernel has {missing}")
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"the rule of {self.factory} reports, so it may use only what elementwise fuses, "
                f"and the norm, sum and mean of a whole leaf. It has no shapes or count ({error})"
            ) from error
        if len(roots) != len(self.reports) or any(n.per_element for n in roots):
            raise TypeError(
                f"the rule of {self.factory} must return one number for each of {self.reports}"
            )
        return roots

    def watch(self, update: Value, ctx: Context) -> Callable[[], dict[str, Value]]:
        roots, captured = ctx.variant
        sizes = ctx.per_leaf(lambda leaf: max(math.prod(leaf.whole), 1))
        given = {"the update": update, "leaf size": sizes, **self.leaf_values(ctx)}
        found: dict[ir.Node, Value] = {}

        def evaluated(nodes: Sequence[ir.Node], in_passing: bool) -> list[Value]:
            for n in (n for n in ir.walk(nodes) if n not in found):
                args = [found[arg] for arg in n.args]
                if n.op == _NORM:
                    found[n] = ctx.leaf_norms(args[0], n.attr, in_passing)
                else:
                    found[n] = applied(n, args, given, captured)
            return [found[n] for n in nodes]

        # The pass that writes can take only 2-norms, and only those that no other norm needs.
        norms = [n for n in ir.walk(roots) if n.op == _NORM]
        evaluated([n.args[0] if n.attr == 2 else n for n in norms], False)
        return lambda: dict(zip(self.reports, evaluated(roots, True), strict=True))
