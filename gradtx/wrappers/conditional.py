"""Running a chain only on some steps: `apply_if_finite` and `conditionally_*`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Number, Setup, Slot, Values
from gradtx.core.steps import at_step
from gradtx.core.value import where
from gradtx.core.wrapper import Wrapper
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of

_COUNT = Number(0, torch.int64)


@dataclass(frozen=True, eq=False, repr=False)
class ApplyIfFinite(Wrapper):
    factory, measures, has_moments = "apply_if_finite", True, True

    max_consecutive_errors: int

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        counts = {"notfinite_count": _COUNT, "total_notfinite": _COUNT}
        return {**super().init(setup), **counts, "last_finite": Number(1, torch.bool)}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        finite = g.all_finite()
        in_a_row = where(finite, 0, state["notfinite_count"] + 1)
        runs = finite | (in_a_row > self.max_consecutive_errors)
        return ctx.inner[0](g, runs).reporting(g, runs), {
            "notfinite_count": in_a_row,
            "total_notfinite": state["total_notfinite"] + ~finite,
            "last_finite": finite,
        }


@factory
def apply_if_finite(
    inner: GradientTransformation, max_consecutive_errors: int
) -> GradientTransformation:
    """Give zero updates, and leave `inner`'s state alone, if any element is NaN or inf.

    After `max_consecutive_errors` such calls in a row it gives up, and `inner` gets the bad
    gradient. Prefer `check_finite`, which never does, and which skips the whole chain.

    Args:
        max_consecutive_errors: The bad calls in a row that it drops.

    >>> tx, bad = gx.apply_if_finite(gx.sgd(0.1), 1), torch.tensor([torch.nan])
    >>> first, state = tx.update(bad, tx.init(torch.zeros(1)))
    >>> first, tx.update(bad, state)[0], state.notfinite_count
    (tensor([0.]), tensor([nan]), tensor(1))
    """
    stages = stages_of(inner, "apply_if_finite")
    patience = check_count("apply_if_finite: max_consecutive_errors", max_consecutive_errors, 0)
    return of_stages(ApplyIfFinite(patience, spans=(len(stages),)), *stages)


@dataclass(frozen=True, eq=False, repr=False)
class ConditionallyMask(Wrapper):
    factory = "conditionally_mask"

    should_transform_fn: Callable[..., Any]
    forward_extra_args: bool

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {**super().init(setup), "step": _COUNT}

    def takes(self, keyword: str) -> bool:
        return self.forward_extra_args

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        runs = ctx.decide(self._ask, "should_transform_fn", [], [state["step"]])
        return self.otherwise(g, ctx.inner[0](g, runs), runs), {"step": state["step"] + 1}

    def otherwise(self, g: Grads, result: Grads, runs: Any) -> Grads:
        return result.with_values(result.values)  # Zeros that were asked for are a step.

    def _ask(self, given: Arguments) -> Any:
        extra = given.keywords if self.forward_extra_args else {}
        return at_step(self.should_transform_fn, given.numbers[0], **extra)


@dataclass(frozen=True, eq=False, repr=False)
class ConditionallyTransform(ConditionallyMask):
    factory = "conditionally_transform"

    def otherwise(self, g: Grads, result: Grads, runs: Any) -> Grads:
        return result.with_values(where(runs, result.values, g.values))


def _conditional(kind: Any, inner: Any, function: Any, forward: bool) -> GradientTransformation:
    stages = stages_of(inner, kind.factory)
    if not callable(function):
        raise TypeError(f"{kind.factory}: should_transform_fn must be a function of the step")
    return of_stages(kind(function, bool(forward), spans=(len(stages),)), *stages)


@factory
def conditionally_mask(
    inner: GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
) -> GradientTransformation:
    """Run `inner` where `should_transform_fn(step)` is true, and give zero updates otherwise.

    The step is a 0-d tensor that counts from 0. With `forward_extra_args` the function also gets
    the call's keywords. Across ranks, `inner` runs if any rank says so.

    >>> tx, w = gx.conditionally_mask(gx.sgd(1.0), lambda step: step < 1), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([0., 0.])
    """
    return _conditional(ConditionallyMask, inner, should_transform_fn, forward_extra_args)


@factory
def conditionally_transform(
    inner: GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
) -> GradientTransformation:
    """As `conditionally_mask`, but on the other steps the gradient passes unchanged.

    >>> tx = gx.conditionally_transform(gx.scale(10.0), lambda step: step >= 1)
    >>> first, state = tx.update(torch.ones(1), tx.init(torch.zeros(1)))
    >>> first, tx.update(torch.ones(1), state)[0]
    (tensor([1.]), tensor([10.]))
    """
    return _conditional(ConditionallyTransform, inner, should_transform_fn, forward_extra_args)
