"""`reduce_on_plateau`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import (
    ABOVE_ZERO,
    FRACTION,
    NON_NEGATIVE,
    Hyperparam,
    check_count,
)
from gradtx.core.stage import (
    Number,
    Setup,
    Slot,
    Stage,
    Values,
    hyperparam,
)
from gradtx.core.value import Value, maximum, where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class ReduceOnPlateau(Stage):
    factory, rate_factor = "reduce_on_plateau", "scale"
    needs_value = has_moments = whole = True

    factor: Any = hyperparam(ABOVE_ZERO)
    rtol: Any = hyperparam(FRACTION)
    atol: Any = hyperparam(NON_NEGATIVE)
    min_scale: Any = hyperparam(NON_NEGATIVE)
    patience: int = 10
    cooldown: int = 0
    accumulation_size: int = 1

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        slots = {"scale": Number(1), "best_value": Number(math.inf), "avg_value": Number()}
        return slots | dict.fromkeys(
            ("plateau_count", "cooldown_count", "count"), Number(0, torch.int64)
        )

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        count = state["count"] + 1
        mean = (state["count"] * state["avg_value"] + g.mean_value().detach()) / count
        waiting = {**state, "count": count, "avg_value": mean}
        judged = waiting | self._judged(state, mean)
        new = {k: where(count >= self.accumulation_size, judged[k], waiting[k]) for k in state}
        return g * new["scale"], new

    def _judged(self, state: Values, mean: Value) -> dict[str, Any]:
        best, scale, cooling = state["best_value"], state["scale"], state["cooldown_count"] > 0
        better = mean < (1 - self.rtol) * best - self.atol
        waited = where(better, 0, state["plateau_count"] + 1)
        cuts = ~cooling & (waited >= self.patience)
        return {
            "scale": maximum(where(cuts, scale * self.factor, scale), self.min_scale),
            "best_value": where(better, mean, best),
            "plateau_count": where(cooling | cuts, 0, waited),
            "cooldown_count": where(cooling, state["cooldown_count"] - 1, cuts * self.cooldown),
            "count": 0,
            "avg_value": 0,
        }


@factory
def reduce_on_plateau(
    factor: Hyperparam = 0.1,
    patience: int = 10,
    rtol: Hyperparam = 1e-4,
    atol: Hyperparam = 0.0,
    cooldown: int = 0,
    accumulation_size: int = 1,
    min_scale: Hyperparam = 0.0,
) -> GradientTransformation:
    """Multiply by a scale, which shrinks by `factor` when the loss has stopped falling.

    Put it after the optimizer, and pass the loss as `value=`. Each `accumulation_size` values are
    averaged, and the mean is better if it is below `(1 - rtol) * best - atol`. After `patience`
    means that are not, the scale is cut, down to `min_scale`, and `cooldown` means are let pass.
    The reported learning rate includes the scale.

    Args:
        factor: By which the scale shrinks.
        patience: The values without improvement after which it does.
        rtol: An improvement must be more than this share of the best value.
        atol: And more than this on top.
        cooldown: The values that are passed over after it has shrunk.
        accumulation_size: The calls whose losses are averaged into one value.

    >>> tx = gx.chain(gx.sgd(1.0), gx.contrib.reduce_on_plateau(0.5, patience=2))
    >>> state = tx.init(torch.zeros(1))
    >>> for loss in (3.0, 3.0, 3.0):
    ...     _, state = tx.update(torch.ones(1), state, value=loss)
    >>> gx.report(state).learning_rate
    0.5
    """
    counts = (
        check_count("reduce_on_plateau: patience", patience),
        check_count("reduce_on_plateau: cooldown", cooldown, 0),
        check_count("reduce_on_plateau: accumulation_size", accumulation_size),
    )
    return of_stages(ReduceOnPlateau(factor, rtol, atol, min_scale, *counts))
