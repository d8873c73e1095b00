"""Loss scaling: `scale_loss` and `unscale`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import POSITIVE, Hyperparam, check_count, check_number
from gradtx.core.kinds import Outcome, Surrounding
from gradtx.core.stage import Number, Role, Setup, Slot, Values, hyperparam
from gradtx.core.value import lift, maximum, minimum, where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class ScaleLoss(Surrounding):
    factory, role, linear = "scale_loss", Role.SCALE, True

    init_scale: float
    dynamic: bool
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    hysteresis: int
    min_scale: float
    max_scale: float

    def structure(self) -> Any:
        return super().structure(), self.dynamic

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        scale = Number(float(np.float32(self.init_scale)), torch.float32)
        count = Number(0, torch.int64)
        return {"scale": scale, "good_in_a_row": count, "overflows_in_a_row": count}

    def prepare(self, state: Values, ctx: Context) -> Context:
        return replace(ctx, scale=state["scale"])

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Values:
        if outcome.verdict is None or not self.dynamic:
            return state
        good, bad = outcome.verdict.finite & outcome.verdict.judged, ~outcome.verdict.finite
        goods = where(bad, 0, state["good_in_a_row"] + good)
        overflows = where(good, 0, state["overflows_in_a_row"] + bad)
        grows, shrinks = goods >= self.growth_interval, bad & (overflows >= self.hysteresis)
        # A scale that starts outside the limits only moves towards them.
        scale = state["scale"]
        up = maximum(minimum(scale * self.growth_factor, self.max_scale), scale)
        down = minimum(maximum(scale * self.backoff_factor, self.min_scale), scale)
        return {
            "scale": where(shrinks, down, where(grows, up, scale)).rounded(torch.float32),
            "good_in_a_row": where(grows, 0, goods),
            "overflows_in_a_row": overflows,
        }


@factory
def scale_loss(
    init_scale: float = 2.0**16,
    *,
    dynamic: bool = True,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    hysteresis: int = 1,
    min_scale: float = 2.0**-14,
    max_scale: float = 2.0**24,
) -> GradientTransformation:
    """Own the loss scale, and move it after each call on the verdict of `check_finite`.

    It grows after `growth_interval` finite gradients in a row, and backs off at the
    `hysteresis`-th overflow in a row and each one after. Between `min_scale` and `max_scale` the
    defaults follow `torch.amp.GradScaler` step for step.

    Args:
        init_scale: The first scale.
        dynamic: `False` keeps it fixed.
        growth_factor: By which it grows.
        backoff_factor: By which it shrinks.
        growth_interval: The finite gradients in a row after which it grows.
        hysteresis: The overflows after which it shrinks.
        min_scale: Its floor.
        max_scale: Its ceiling.

    >>> tx = gx.chain(gx.scale_loss(1024.0), gx.unscale(), gx.check_finite())
    >>> _, state = tx.update(torch.tensor([torch.inf]), tx.init(torch.zeros(1)))
    >>> gx.report(state).loss_scale
    512.0
    """
    scales = {"init_scale": init_scale, "min_scale": min_scale, "max_scale": max_scale}
    for name, value in scales.items():
        if not 2.0**-126 <= check_number(f"scale_loss: {name}", value, POSITIVE) <= 2.0**127:
            raise ValueError(f"scale_loss: {name} must be in the range of float32, not {value}")
    if min_scale > max_scale:
        raise ValueError(f"scale_loss: min_scale ({min_scale}) is above max_scale ({max_scale})")
    if check_number("scale_loss: growth_factor", growth_factor, POSITIVE) < 1:
        raise ValueError(f"scale_loss: growth_factor must be at least 1, not {growth_factor}")
    if check_number("scale_loss: backoff_factor", backoff_factor, POSITIVE) >= 1:
        raise ValueError(f"scale_loss: backoff_factor must be below 1, not {backoff_factor}")
    stage = ScaleLoss(
        init_scale=float(init_scale),
        dynamic=bool(dynamic),
        growth_factor=float(growth_factor),
        backoff_factor=float(backoff_factor),
        growth_interval=check_count("scale_loss: growth_interval", growth_interval),
        hysteresis=check_count("scale_loss: hysteresis", hysteresis),
        min_scale=float(min_scale),
        max_scale=float(max_scale),
    )
    return of_stages(stage)


@dataclass(frozen=True, eq=False, repr=False)
class Unscale(Surrounding):
    factory, role, linear = "unscale", Role.UNSCALE, True

    scale: Any = hyperparam(POSITIVE)

    def prepare(self, state: Values, ctx: Context) -> Context:
        return ctx if self.scale is None else replace(ctx, scale=self.scale)

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return replace(
            g * (1 / (g.scale if self.scale is None else self.scale)), scale=lift(1)
        ), state


@factory
def unscale(scale: Hyperparam | None = None) -> GradientTransformation:
    """Divide by the scale that these gradients were made with, or by a given one.

    Args:
        scale: A fixed scale, for a chain without `scale_loss`.

    >>> tx = gx.unscale(8.0)
    >>> tx.update(torch.tensor([4.0], dtype=torch.float16), tx.init(torch.zeros(1)))[0]
    tensor([0.5000])
    """
    return of_stages(Unscale(scale))
