"""`skip_spikes`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads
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
from gradtx.core.value import maximum, where
from gradtx.transformation.chain import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class SkipSpikes(Stage):
    factory, role, measures, gated = "skip_spikes", Role.SPIKE, True, False

    factor: Any = hyperparam(POSITIVE)
    decay: Any = hyperparam(BELOW_ONE)
    warmup: int = 10
    patience: int = 3

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        count = Number(0, torch.int64)
        return {"typical": Number(shape=(1,)), "seen": count, "in_a_row": count}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        norm, typical, seen = g.norm().detach(), state["typical"], state["seen"]
        counts = g.gate & (norm < math.inf) & (norm > 0)
        high = (seen >= self.warmup) & (norm > self.factor * typical)
        spike = counts & high & (state["in_a_row"] < self.patience)
        # A plain mean at first. A high norm that outlasts our patience is the new normal.
        rate = where(high, 1, maximum(1 - self.decay.detach(), 1 / (seen + 1)))
        accepted = counts & ~spike
        return g.skip_unless(~spike, "spike"), {
            "typical": where(accepted, typical + rate * (norm - typical), typical),
            "seen": seen + accepted,
            "in_a_row": where(accepted, 0, state["in_a_row"] + spike),
        }


def skip_spikes(
    factor: Hyperparam = 10.0, *, decay: Hyperparam = 0.95, warmup: int = 10, patience: int = 3
) -> GradientTransformation:
    """Skip a step whose finite norm is more than `factor` times the recent average.

    The average forgets at the rate `1 - decay`, and nothing is skipped until it holds `warmup`
    norms. After `patience` skips in a row the next high norm is applied and becomes the average,
    so a lasting change cannot lock training out. Put it before clipping, which hides spikes.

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
    return of_stages(SkipSpikes(factor, decay, *counts))
