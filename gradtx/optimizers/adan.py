"""Adan."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import BELOW_ONE, EPS, NON_NEGATIVE, Hyperparam, betas
from gradtx.core.stage import Count, PerElement
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def _adan(
    g: Tensor, m: Tensor, v: Tensor, n: Tensor, last: Tensor, t: Tensor, *,
    b1: Tensor, b2: Tensor, b3: Tensor, eps: Tensor, eps_root: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    change, t = torch.where(t == 0, 0, g - last), t + 1
    m, v = average(m, g, b1), average(v, change, b2)
    n = average(n, (g + (1 - b2) * change).abs().square(), b3)
    direction = debiased(m, b1, t) + (1 - b2) * debiased(v, b2, t)
    return quotient(direction, (debiased(n, b3, t) + eps_root).sqrt() + eps), m, v, n, g, t


@factory
def scale_by_adan(
    b1: Hyperparam = 0.98,
    b2: Hyperparam = 0.92,
    b3: Hyperparam = 0.99,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
) -> GradientTransformation:
    """`(m + (1 - b2) * v) / (sqrt(n + eps_root) + eps)`, of debiased moving averages.

    `m` follows `g`, `v` its change `d` since the last step, and `n` follows
    `(g + (1 - b2) * d) ** 2`.

    Args:
        b2: The decay of the average of the gradient's change.
        b3: The decay of the average of squares.

    >>> tx, w = gx.scale_by_adan(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0].round(decimals=4)
    tensor([ 1., -1.])
    """
    hyper = betas(b1, b2) | BELOW_ONE.on(b3=b3)
    hyper |= EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    moments = {"m": 0.0, "v": 0.0, "n": 0.0, "g": PerElement(least_bits=16), "t": Count()}
    return rule_stage("scale_by_adan", _adan, hyper, moments, power=2)


@factory
def adan(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.98,
    b2: Hyperparam = 0.92,
    b3: Hyperparam = 0.99,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    mask: Selector | None = None,
) -> GradientTransformation:
    """`scale_by_adan`, weight decay, then the learning rate.

    `u = -learning_rate * ((m + (1 - b2) * v) / (sqrt(n + eps_root) + eps) + weight_decay * w)`.

    Args:
        b2: The decay of the average of the gradient's change.
        b3: The decay of the average of squares.

    >>> tx, w = gx.adan(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
