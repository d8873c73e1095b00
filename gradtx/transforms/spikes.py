"""`skip_spikes`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import (
    BELOW_ONE,
    POSITIVE,
    Hyperparam,
    check_count,
)
from gradtx.core.stage import (
    Number,
    Role,
    Setup,
    Slot,
    Stage,
    Values,
    hyperparam,
)
from gradtx.core.value import lift, maximum, minimum, where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages

USUAL_NORM = "skip_spikes/typical"
# The keys of the latest spike's loss, and of the usual loss.
LOSSES = "skip_spikes/loss", "skip_spikes/typical_loss"
_FURTHEST_BELOW = 1e-6  # So that one vanishing norm cannot make the usual ones look like spikes.


@dataclass(frozen=True, eq=False, repr=False)
class SkipSpikes(Stage):
    factory, role, measures = "skip_spikes", Role.SPIKE, True

    factor: Any = hyperparam(POSITIVE)
    decay: Any = hyperparam(BELOW_ONE)
    loss_factor: Any = hyperparam(POSITIVE)
    warmup: int = 10
    patience: int = 3

    @property
    def needs_value(self) -> bool:  # type: ignore[override]
        return self.loss_factor is not None

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        count = Number(0, torch.int64)
        slots = {"typical": Number(shape=(1,)), "seen": count, "in_a_row": count}
        return slots | ({"typical_loss": Number(), "loss": Number()} if self.needs_value else {})

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        if g.verdict is None:  # Without an earlier check, skip non-finite gradients here.
            g = g.skip_unless(g.all_finite(), "nonfinite")
        norm, typical, seen = g.norm().detach(), state["typical"], state["seen"]
        counts = g.gate & (norm < math.inf) & (norm > 0)
        high, usable = norm > self.factor * typical, lift(1)
        if self.needs_value:
            loss, usual = g.mean_value().detach(), state["typical_loss"]
            margin, usable = self.loss_factor.detach() - 1, abs(loss) < math.inf
            high = high | (loss - usual > margin * abs(usual))
        high = (seen >= self.warmup) & high
        # Above 0, `in_a_row` counts skips. Below, it counts down the steps of a new level's trial.
        streak = state["in_a_row"]
        accepted = counts & usable & ~(high & (streak < self.patience))
        spike = counts & ~accepted
        # A norm still high after `patience` skips is the new level, unless the old one comes back.
        restarts = high | (seen == 0) | ((streak < 0) & (norm * self.factor < typical))
        # The mean is geometric, so an outlier moves it little. The first norms weigh equally.
        rate = maximum(1 - self.decay.detach(), 1 / (seen + 1))
        moved = typical * maximum(norm * inverse(typical), _FURTHEST_BELOW) ** rate
        after_accepting = where(high, -self.warmup, where(restarts, 0, minimum(streak + 1, 0)))
        new = {
            "typical": where(accepted, where(restarts, norm, moved), typical),
            "seen": seen + accepted,
            "in_a_row": where(accepted, after_accepting, where(spike, streak.relu() + 1, streak)),
        }
        if self.needs_value:
            again = restarts | ((streak < 0) & (usual - loss > margin * abs(loss)))
            mean = where(again, loss, usual + rate * (loss - usual))
            new |= {
                "typical_loss": where(accepted, mean, usual),
                "loss": where(spike, loss, state["loss"]),
            }
        return g.skip_unless(~spike, "spike"), new


@factory
def skip_spikes(
    factor: Hyperparam = 10.0,
    *,
    decay: Hyperparam = 0.95,
    warmup: int = 10,
    patience: int = 3,
    loss_factor: Hyperparam | None = None,
) -> GradientTransformation:
    """Skip a step whose norm is more than `factor` times the usual one, or is not finite.

    That is a geometric mean of recent norms, which forgets at the rate `1 - decay`. Nothing is
    skipped until it holds `warmup` norms. After `patience` skips in a row the next high norm is
    applied and becomes the usual one, so a lasting change cannot lock training out. If the norm
    falls back within `warmup` steps, so does the usual one. It must come before any clip.

    Args:
        loss_factor: Also skip a step whose loss is not finite, or lies above the usual loss by more
            than `loss_factor - 1` times the size of that. The loss is the mean over the window and
            all ranks. `grad_step` brings it, and `step` takes it as `value=`.
        factor: How many times the usual norm is a spike.
        warmup: The norms that it sees before it skips any.
        patience: The most skips in a row.

    >>> tx = gx.chain(gx.skip_spikes(warmup=2), gx.sgd(0.1))
    >>> state = tx.init(torch.zeros(1))
    >>> for size in (1.0, 1.0, 50.0):
    ...     _, state = tx.update(torch.tensor([size]), state)
    >>> gx.report(state).reason
    'spike'
    """
    counts = (
        check_count("skip_spikes: warmup", warmup),
        check_count("skip_spikes: patience", patience),
    )
    return of_stages(SkipSpikes(factor, decay, loss_factor, *counts))
