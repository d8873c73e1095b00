"""Loss scaling: `scale_loss`, `unscale` and `scaled`."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import POSITIVE, Hyperparam, check_count, check_number
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.state import State, usable
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx_kernels import widest


class ScaleLoss(Stage):
    def setup(self, setup: Setup) -> None:
        setup.scalar("scale", self.settings["init_scale"], torch.float32)
        setup.scalar("good_in_a_row", 0, torch.int64)
        setup.scalar("overflows_in_a_row", 0, torch.int64)

    def begin(self, turn: Turn) -> None:
        turn.run.scale = turn.get("scale")

    def end(self, turn: Turn) -> None:
        verdict, settings = turn.run.verdict, self.settings
        if verdict is None or not self.traits & Trait.DYNAMIC:
            return
        bad = ~verdict.finite
        good = verdict.finite if verdict.judged is None else verdict.finite & verdict.judged
        goods = torch.where(bad, 0, turn.get("good_in_a_row") + good)
        overflows = torch.where(good, 0, turn.get("overflows_in_a_row") + bad)
        grows = goods >= settings["growth_interval"]
        shrinks = bad & (overflows >= settings["hysteresis"])
        # A scale that starts outside the limits only moves towards them.
        scale = turn.get("scale").to(widest(bad.device))
        up = (scale * settings["growth_factor"]).clamp(max=settings["max_scale"]).maximum(scale)
        down = (scale * settings["backoff_factor"]).clamp(min=settings["min_scale"]).minimum(scale)
        turn.set("scale", torch.where(shrinks, down, torch.where(grows, up, scale)).float())
        turn.set("good_in_a_row", torch.where(grows, 0, goods))
        turn.set("overflows_in_a_row", overflows)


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
        "scale_loss",
        traits=Trait.SCALE | Trait.PATIENT | (Trait.DYNAMIC if dynamic else Trait.NONE),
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


class Unscale(Stage):
    def begin(self, turn: Turn) -> None:
        turn.run.scale = turn.hyper.get("scale", turn.run.scale)

    def apply(self, turn: Turn) -> None:
        run = turn.run
        if (scale := turn.hyper.get("scale", run.scale)) is not None:
            run.multiply(turn.lanes, scale.to(widest(scale.device)).reciprocal())
        run.scale = None


def unscale(scale: Hyperparam | None = None) -> GradientTransformation:
    """Divide by the scale that these gradients were made with, or by a given one.

    >>> tx = gx.unscale(8.0)
    >>> tx.update(torch.tensor([4.0], dtype=torch.float16), tx.init(torch.zeros(1)))[0]
    tensor([0.5000])
    """
    traits = Trait.UNSCALE | Trait.PATIENT
    if scale is None:
        return of_stages(Unscale("unscale", traits=traits))
    return of_stages(Unscale("unscale", {"scale": (scale, POSITIVE)}, traits=traits | Trait.GIVEN))


def scaled(loss: Tensor, state: State) -> Tensor:
    """The loss times the current scale, in at least float32. The loss itself without a scale.

    >>> state = gx.chain(gx.scale_loss(), gx.unscale(), gx.check_finite()).init(torch.zeros(1))
    >>> gx.scaled(torch.tensor(2.0, dtype=torch.float16), state)
    tensor(131072.)
    """
    key = usable(state)._plan.scale
    if key is None:
        return loss
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * state._tensors[key].to(
        loss.device
    )
