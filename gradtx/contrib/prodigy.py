"""Prodigy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import (
    BELOW_ONE,
    EPS,
    FRACTION,
    POSITIVE,
    RATE,
    Hyperparam,
)
from gradtx.core.stage import (
    CopyOfParams,
    Number,
    PerElement,
    Role,
    Setup,
    Slot,
    Stage,
    Values,
    hyperparam,
)
from gradtx.core.value import Value, maximum, where
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.momentum import quotient
from gradtx.transforms.rules import refuse_complex, saturated
from gradtx.transforms.scaling import add_decayed_weights

_MOMENTS = ("exp_avg", "exp_avg_sq", "grad_sum")


@dataclass(frozen=True, eq=False, repr=False)
class Prodigy(Stage):
    """It gives Adam's direction, and leaves its rate to be applied after the weight decay."""

    factory, role = "prodigy", Role.OPTIMIZER
    has_moments = whole = every_leaf = True

    learning_rate: Any = hyperparam(RATE)
    b1: Any = hyperparam(BELOW_ONE.answering("betas", 0))
    b2: Any = hyperparam(BELOW_ONE.answering("betas", 1))
    beta3: Any = hyperparam(FRACTION)
    eps: Any = hyperparam(EPS)
    estim_lr0: Any = hyperparam(POSITIVE)
    estim_lr_coef: Any = hyperparam(POSITIVE)
    safeguard_warmup: bool = False

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        refuse_complex(setup)
        start = self.estim_lr0 if isinstance(self.estim_lr0, float) else 0.0
        return {
            **dict.fromkeys(_MOMENTS, PerElement()),
            "grad_sum": PerElement(least_bits=16),
            "params0": CopyOfParams(list(setup.groups)),
            "estim_lr": Number(start),
            "numerator_weighted": Number(),
            "count": Number(0, torch.int64),
        }

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        b1, b2, count = self.b1, self.b2, state["count"] + 1
        b3 = b2.sqrt() if self.beta3 is None else self.beta3
        # Weights may be loaded after init.
        start = where(count == 1, ctx.params, state.get("params0", ctx.params))
        d = where(count == 1, self.estim_lr0, state["estim_lr"])
        rate = d * self.learning_rate * (1 - b2**count).sqrt() / (1 - b1**count)
        x, growth = saturated(g, 2), d / self.estim_lr0
        old = [state.get(name, Value({})) for name in _MOMENTS]
        new = (
            b1 * old[0] + (1 - b1) * d * x,
            b2 * old[1] + (1 - b2) * (d * x).square(),
            b3 * old[2] + growth * (d if self.safeguard_warmup else rate) * x,
        )
        mean, square, total = (where(g.present, *pair) for pair in zip(new, old, strict=True))
        progress, size = ctx.totals(x * (start - ctx.params), abs(total))
        numerator = b3 * state["numerator_weighted"] + growth * rate * progress
        d = maximum(d, self.estim_lr_coef * numerator * inverse(size))
        direction = quotient(mean, square.sqrt() + d * self.eps)
        return replace(g.with_values(direction), rate=rate), {
            **dict(zip(_MOMENTS, (mean, square, total), strict=True)),
            "params0": start,
            "estim_lr": d,
            "numerator_weighted": numerator,
            "count": count,
        }


class ScaleByEstimatedRate(Stage):
    factory = "scale_by_estimated_rate"

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g.with_values(g.values * -g.rate), state


@factory
def prodigy(
    learning_rate: Hyperparam = 1.0,
    betas: tuple[Hyperparam, Hyperparam] = (0.9, 0.999),
    beta3: Hyperparam | None = None,
    eps: Hyperparam = 1e-8,
    estim_lr0: Hyperparam = 1e-6,
    estim_lr_coef: Hyperparam = 1.0,
    weight_decay: Hyperparam = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Selector | None = None,
) -> GradientTransformation:
    """AdamW that finds its own rate. `learning_rate` multiplies that, and is usually 1 or below.

    The estimate `estim_lr` starts at `estim_lr0` and only grows. It is the sum of past
    `g . (params0 - params)` over the 1-norm of the sum of past `g`, both weighted by the rates and
    decayed by `beta3`, which is by default the root of `betas[1]`.

    Args:
        betas: `(b1, b2)`, as for Adam.
        beta3: The decay of the sums behind the estimate. By default it is `sqrt(b2)`.
        estim_lr0: The first estimate.
        estim_lr_coef: Multiplies the estimate.
        safeguard_warmup: Leave the rate out of the estimate's denominator, for a schedule that
            warms up.

    >>> tx, w = gx.contrib.prodigy(), torch.zeros(1)
    >>> state = tx.init(w)
    >>> for _ in range(300):
    ...     w, state = tx.step(w - 5, state, w)
    >>> w.round(decimals=2)
    tensor([5.])
    """
    b1, b2 = betas
    return chain(
        of_stages(
            Prodigy(learning_rate, b1, b2, beta3, eps, estim_lr0, estim_lr_coef, safeguard_warmup)
        ),
        add_decayed_weights(weight_decay, weight_decay_mask),
        of_stages(ScaleByEstimatedRate()),
    )
