"""Per-element rules. Any run of them becomes part of one kernel."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.custom import factory_name
from gradtx.core.hyperparams import FINITE, NUMBER, Hyperparam, Limit, check_number
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx_kernels import Expr, Lowering, where, widest

Rule = Callable[..., Any]


class RuleStage(Stage):
    """A stage made from a function whose signature says what it needs."""

    def __init__(
        self,
        factory: str,
        rule: Rule,
        hyper: Mapping[str, tuple[Hyperparam, Limit]],
        traits: Trait,
        **settings: Any,
    ) -> None:
        self.rule, self.wants = rule, set(inspect.signature(rule).parameters)
        traits |= Trait.PARAMS if "param" in self.wants else Trait.NONE
        super().__init__(factory, hyper, traits=traits, **settings)

    def setup(self, setup: Setup) -> None:
        if "count" in self.wants:
            setup.scalar("count", 0, torch.int64)

    def keywords(self, turn: Turn) -> dict[str, Any]:
        keywords = turn.hyper | self.settings
        if "count" in self.wants:
            count = turn.get("count") + 1
            turn.propose("count", count)
            keywords["count"] = count.to(widest(count.device))
        return keywords

    def sample_keywords(self) -> dict[str, Any]:
        names = [*self.hyper, *(self.wants & {"count"})]
        return {name: torch.full((), 0.5, dtype=torch.float64) for name in names} | self.settings


class Elementwise(RuleStage):
    moments: Mapping[str, float]

    def structure(self) -> Any:
        return super().structure(), tuple(self.moments), "count" in self.wants

    def setup(self, setup: Setup) -> None:
        super().setup(setup)
        # A trial, so that a faulty rule fails here and not in the middle of a step.
        trial, element = Lowering(), Expr("read", None)
        keywords = self.sample_keywords() | dict.fromkeys(self.wants & {"param"}, element)
        for result in self._results(element, [element] * len(self.moments), keywords):
            trial.step(result)
        for group in setup.groups.values():
            if group.dtype.is_complex and any(op in ("lt", "le") for op, *_ in trial.steps):
                raise TypeError(
                    f"{setup.name} compares elements, and {group.leaves[0].path!r} is complex; "
                    "mask it out, or train torch.view_as_real of it"
                )
        for name, fill in self.moments.items():
            setup.buffer(name, fill)

    def apply(self, turn: Turn) -> None:
        run, keywords = turn.run, self.keywords(turn)
        for lane in turn.lanes:
            if "param" in self.wants:
                keywords["param"] = run.param(lane)
            olds = [turn.read(lane, name) for name in self.moments]
            update, *news = self._results(run.value(lane), olds, keywords)
            for name, old, new in zip(self.moments, olds, news, strict=True):
                turn.write(lane, name, old, new)
            run.rewrite(lane, where(None, update, 0))

    def _results(
        self, g: Expr, moments: Sequence[Expr], keywords: Mapping[str, Any]
    ) -> Sequence[Any]:
        results = self.rule(g, *moments, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != 1 + len(moments):
            raise TypeError(
                f"the rule of {self.factory} returned {len(results)} values; return the update, "
                f"then each of the moments {list(self.moments)}"
            )
        return results


def rule_stage(
    factory: str,
    rule: Rule,
    hyper: Mapping[str, tuple[Hyperparam, Limit]],
    moments: Mapping[str, float] | None = None,
    *,
    traits: Trait = Trait.RULE,
    **settings: Any,
) -> GradientTransformation:
    """`elementwise`, with limits on the hyperparameters and fixed settings for the rule."""
    stage = Elementwise(
        factory, rule, hyper, traits | (Trait.MOMENTS if moments else traits), **settings
    )
    stage.moments = {
        name: check_number(f"{factory}: the start of {name}", fill, FINITE)
        for name, fill in (moments or {}).items()
    }
    return of_stages(stage)


def elementwise(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    moments: Mapping[str, float] | Sequence[str] = (),
    *,
    name: str | None = None,
    **hyperparams: Hyperparam,
) -> GradientTransformation:
    """A transform from a rule for one element, fused with its neighbours into one kernel.

    `rule(g, *moments, **hyperparams)` returns the update, followed by the new moments if it has
    any. It may also take the keywords `param`, and `count`, which is 1 on the first applied
    update. Arithmetic, comparisons, `abs`, `sqrt`, `rsqrt`, `sign`, `maximum`, `minimum`,
    `clamp`, `lerp` and `where` are fused. Torch's other pointwise functions work at its speed.

    Args:
        rule: A pure function. Python numbers in it are compiled in, so pass those that change as
            hyperparameters.
        moments: Their names, or a dict from name to starting value. They start at 0 otherwise.
        name: Of the stage. By default, of the function that defines `rule`, or of `rule` itself.
        **hyperparams: Floats, 0-d tensors or schedules. The rule gets them as 0-d tensors.

    >>> def signum(g, m, *, beta):
    ...     m = beta * m + (1 - beta) * g
    ...     return m.sign(), m
    >>> tx = gx.chain(gx.elementwise(signum, ["m"], beta=0.9), gx.scale_by_learning_rate(0.1))
    >>> tx.update(torch.tensor([5.0, -2.0]), tx.init(torch.zeros(2)))[0]
    tensor([-0.1000,  0.1000])
    """
    if isinstance(moments, str):
        moments = [moments]
    starts = dict(moments) if isinstance(moments, Mapping) else dict.fromkeys(moments, 0.0)
    own = getattr(rule, "__name__", "")
    name = name or factory_name(rule, own if own.isidentifier() else "elementwise")
    for word in (name, *starts, *hyperparams):
        if not word.isidentifier() or word in ("param", "count"):
            raise ValueError(f"elementwise: {word!r} must be an identifier, and not param or count")
    return rule_stage(name, rule, {key: (v, NUMBER) for key, v in hyperparams.items()}, starts)
