"""AdEMAMix."""

from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import EPS, FRACTION, NON_NEGATIVE, Hyperparam, betas
from gradtx.core.stage import PerElement
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _ademamix(
    g: Tensor, m1: Tensor, m2: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, b3: Tensor, alpha: Tensor, eps: Tensor, eps_root: Tensor, count: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    m1, m2, nu = average(m1, g, b1), average(m2, g, b3), average(nu, g.abs().square(), b2)
    size = (debiased(nu, b2, count) + eps_root).sqrt() + eps
    return quotient(debiased(m1, b1, count) + alpha * m2, size), m1, m2, nu


@factory
def scale_by_ademamix(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    b3: Hyperparam = 0.9999,
    alpha: Hyperparam = 6.0,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
) -> GradientTransformation:
    """Adam with `m1 + alpha * m2` for its mean, where `m2` is a slow average with decay `b3`.

    Args:
        alpha: The weight of the slow average.

    >>> tx, w = gx.contrib.scale_by_ademamix(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1.0006, -1.0006])
    """
    hyper = betas(b1, b2) | FRACTION.on(b3=b3) | NON_NEGATIVE.on(alpha=alpha)
    hyper |= EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    return rule_stage(
        "scale_by_ademamix",
        _ademamix,
        hyper,
        {"m1": 0.0, "m2": PerElement(least_bits=16), "nu": 0.0},
        power=2,
        storage=stored_as("m1", mu_dtype=mu_dtype) + stored_as("m2", mu_dtype=mu_dtype),
    )


@factory
def ademamix(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    b3: Hyperparam = 0.9999,
    alpha: Hyperparam = 5.0,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparam = 0.0,
    mask: Selector | None = None,
) -> GradientTransformation:
    """`scale_by_ademamix`, weight decay, then the learning rate. `b3` and `alpha` often warm up.

    `u = -learning_rate * ((m1 + alpha * m2) / (sqrt(v) + eps) + weight_decay * w)`.

    Args:
        alpha: The weight of the slow average.

    >>> tx = gx.contrib.ademamix(0.1, alpha=gx.linear_schedule(0.0, 5.0, 1000))
    >>> tx.step(torch.ones(1), tx.init(torch.zeros(1)), torch.zeros(1))[0]
    tensor([-0.1000])
    """
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
