"""Users' rules for one element."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.hyperparams import Hyperparam
from gradtx.core.kinds import Retraced, Variant
from gradtx.core.stage import Role, Setup, Slot
from gradtx.core.steps import hashed, unhashed
from gradtx.core.value import Value
from gradtx.layout.layout import Layout
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.rules import Elementwise, argument, options_of, starts, users_rule, with_keys
from gradtx.transforms.symbols import UNFUSED, AnyReal, Symbol, unwrapped
from gradtx.transforms.traces import Traces, applied
from gradtx.transforms.unfused import FlatRootAtZero
from gradtx_kernels import ir
from gradtx_kernels.internals import observed
from gradtx_kernels.kernel import Step, lower
from gradtx_kernels.torch_backend.steps import Evaluator

_NEEDS_NUMBERS = "it needs the value of a hyperparameter or of the count, or a dtype"


@dataclass(frozen=True, eq=False, repr=False)
class RetracedRule(Elementwise, Retraced):
    """A user's elementwise rule, traced again whenever what it refers to may have changed.

    Equal traces share a program. A rule that no kernel can compute runs on plain torch, between its
    neighbours' passes.
    """

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        # A trial, so that a faulty rule fails here and not in the middle of a step.
        self.sample()
        if self.variant(setup.layout, 0)[0] is _NEEDS_NUMBERS:
            warnings.warn(f"{setup.name} will not be fused, as {_NEEDS_NUMBERS}", stacklevel=2)
        return super().init(setup)

    def sample(self) -> list[ir.Node]:
        half = torch.full((), 0.5, dtype=torch.float64, device="cpu")
        return self.trial(lambda _: half.clone(), partial(self._on_symbols, torch.float32))

    def _on_symbols(
        self, real: Any, elements: Sequence[Value], keywords: Mapping[str, Any]
    ) -> Sequence[Any]:
        def symbol(x: Any) -> Any:
            return Symbol(x, real) if isinstance(x, Value) else x

        given = {name: symbol(x) for name, x in keywords.items()}
        return list(map(unwrapped, self.call(list(map(symbol, elements)), given)))

    def _traced(self, number: Callable[[str], Any]) -> list[ir.Node]:
        return self.trial(number, partial(self._on_symbols, AnyReal()))

    @cached_property
    def _traceable(self) -> bool:
        """Whether the rule gives the same on symbols as on tensors. A type test can break that."""
        names = [*self.given, "count"]
        samples = dict(
            zip(names, [*(0.5 + 0.1 / n for n in range(1, len(names))), 3.0], strict=True)
        )
        ramp = torch.tensor([0.75, -1.25], dtype=torch.float64, device="cpu")
        given: dict[Any, Tensor] = {i: ramp * (1 + i) for i in range(1 + len(self.moments))}
        given |= {"param": ramp * 0.3, "grad": ramp * -0.7}
        given |= {name: ramp.new_full((), value) for name, value in samples.items()}
        trials = self._traced(argument), self._traced(lambda name: given[name].clone())
        pairs = zip(*(_on_torch(roots, given, ramp.dtype) for roots in trials), strict=True)
        return all(torch.allclose(a, b, equal_nan=True) for a, b in pairs)

    @cached_property
    def _traces(self) -> Traces:
        return Traces(self.rule)

    def variant(self, layout: Layout, place: int) -> Variant:
        return self._traces.current(self._trace)

    def _trace(self) -> list[ir.Node] | str:
        """The rule's results, or why it cannot be fused."""
        try:
            roots = self._traced(argument)
            if missing := next((n.attr for n in ir.walk(roots) if n.op == UNFUSED), None):
                return f"no kernel has {missing}"
            if not observed() and not self._traceable:
                return _NEEDS_NUMBERS
        except Exception:  # A faulty rule will raise again when it runs on real numbers.
            return _NEEDS_NUMBERS
        return roots

    def results(
        self, elements: list[Value], numbers: dict[str, Any], ctx: Context
    ) -> Sequence[Any]:
        roots, captured = ctx.variant
        leaves = self.leaf_values(ctx)
        if isinstance(roots, str):
            inputs = [*elements, *leaves.values()]
            run = partial(self._run, list(numbers))
            values = list(numbers.values())
            return ctx.callback(run, roots, inputs, values, outputs=len(elements), whole=False)
        named: dict[Any, Value] = dict(enumerate(elements)) | numbers | leaves
        found: dict[ir.Node, Value] = {}
        for n in ir.walk(roots):
            found[n] = applied(n, [found[arg] for arg in n.args], named, captured)
        return [found[root] for root in roots]

    def _run(self, names: list[str], given: Arguments) -> tuple[Any, dict[str, Tensor]]:
        results = []
        for i, leaves in enumerate(zip(*given.leaves, strict=True)):
            pairs = zip(names, given.numbers, strict=True)
            keywords = {name: hashed(x[i] if x.ndim else x) for name, x in pairs}
            keywords |= dict(zip(self.leaf_keywords, leaves[1 + len(self.moments) :], strict=True))
            with FlatRootAtZero():
                values = self.call(leaves[: 1 + len(self.moments)], keywords)
            results.append([_like(leaves[0], value) for value in values])
        return [[leaf[i] for leaf in results] for i in range(1 + len(self.moments))], {}


def _like(leaf: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full_like(leaf, value)
    return unhashed(value).to(leaf).expand(leaf.shape)


def _on_torch(roots: list[ir.Node], leaves: Any, dtype: torch.dtype) -> list[Tensor]:
    real, device = dtype.to_real(), leaves[0].device
    steps, wanted = lower(roots, lambda n: not n.args, lambda n: Step(n.op, attr=n.attr))

    def load(step: Step) -> Tensor:
        return leaves[step.attr] if step.op == "argument" else step.attr.tensor.to(device, real)

    return Evaluator(steps, wanted, real, device)(load)


@factory
def elementwise(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    moments: Mapping[str, float] | Sequence[str] = (),
    *,
    name: str | None = None,
    **hyperparams: Hyperparam,
) -> GradientTransformation:
    """A transform from a rule for one element, fused with its neighbours into one kernel.

    `rule(g, *moments, **hyperparams)` returns the update, followed by the new moments if it has
    any. It may also take the keywords `param`; `grad`, the gradient as it was before the
    optimizer's first stage; and `count`, which is 1 on the first applied update.
    Arithmetic, comparisons, `abs`, `sqrt`, `exp`, `log`, `pow`, `tanh`, `sigmoid`,
    `sign`, `maximum`, `minimum`, `clamp`, `lerp` and `where` are fused. A rule with another of
    torch's pointwise functions runs at torch's speed.

    Args:
        rule: A pure function. A Python number in it is compiled in, until it is seen to change.
        moments: Their names, or a dict from name to starting value. They start at 0 otherwise.
        name: Of the stage. By default, of the function that defines `rule`, or of `rule` itself.
        **hyperparams: Floats, 0-d tensors or schedules. The rule uses them as 0-d tensors.

    >>> def signum(g, m, *, beta):
    ...     m = beta * m + (1 - beta) * g
    ...     return m.sign(), m
    >>> tx = gx.chain(gx.elementwise(signum, ["m"], beta=0.9), gx.scale_by_learning_rate(0.1))
    >>> tx.update(torch.tensor([5.0, -2.0]), tx.init(torch.zeros(2)))[0]
    tensor([-0.1000,  0.1000])
    """
    if isinstance(moments, str):
        moments = [moments]
    named = dict(moments) if isinstance(moments, Mapping) else dict.fromkeys(moments, 0.0)
    name = users_rule("elementwise", rule, name, [*named, *hyperparams])
    (rule, options), given = options_of(rule), with_keys(hyperparams)
    return of_stages(RetracedRule(name, Role.OPTIMIZER, rule, given, options, starts(name, named)))
