"""ADOPT."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import (
    BOUND,
    EPS,
    FRACTION,
    Curve,
    Hyperparam,
    Schedule,
    betas,
)
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import (
    average,
    quotient,
)
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _adopt(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, clip_value: Tensor, count: Tensor, nesterov: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    # The first gradient only starts `nu`.
    b1, b2 = torch.where(count == 1, 1, b1), torch.where(count == 1, 0, b2)
    size = torch.where(count == 1, 0, nu.sqrt().maximum(eps))
    x = quotient(g, size).clamp(-clip_value, clip_value)
    mu = average(mu, x, b1)
    return average(mu, x, b1) if nesterov else mu, mu, average(nu, g.square(), b2)


def _fourth_root(t: Tensor) -> Tensor:
    return t.sqrt().sqrt()


_FOURTH_ROOT = Curve(_fourth_root, ())


@factory
def scale_by_adopt(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.9999,
    eps: Hyperparam = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _FOURTH_ROOT,
) -> GradientTransformation:
    """A moving average of `g / max(sqrt(nu), eps)`, with the `nu` of the step before.

    With `use_clipping`, that ratio is first clamped to `clip_value_fn(step)`, by default
    `step ** 0.25`. The first update is zero.

    >>> tx, w = gx.contrib.scale_by_adopt(), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 0.1000, -0.1000])
    """
    hyper = (
        betas(b1, b2, FRACTION)
        | EPS.on(eps=eps)
        | BOUND.on(clip_value=clip_value_fn if use_clipping else math.inf)
    )
    return rule_stage(
        "scale_by_adopt",
        _adopt,
        hyper,
        {"mu": 0.0, "nu": 0.0},
        power=2,
        storage=stored_as("mu", mu_dtype=mu_dtype),
        nesterov=nesterov,
    )


@factory
def adopt(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.9999,
    eps: Hyperparam = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _FOURTH_ROOT,
) -> GradientTransformation:
    """`scale_by_adopt`, then the learning rate.

    `u = -learning_rate * m`, where `m` averages `g / max(sqrt(v), eps)` with the last step's `v`.

    >>> tx, w = gx.contrib.adopt(0.1), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     w, state = tx.step(torch.tensor([3.0, -4.0]), state, w)
    >>> w
    tensor([0.9900, 1.0100])
    """
    return chain(
        scale_by_adopt(
            b1,
            b2,
            eps,
            mu_dtype,
            nesterov=nesterov,
            use_clipping=use_clipping,
            clip_value_fn=clip_value_fn,
        ),
        scale_by_learning_rate(learning_rate),
    )
