"""Adam and AdamW."""

from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import EPS, NON_NEGATIVE, Hyperparam, betas
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, look_ahead, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _adam(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, eps_root: Tensor, count: Tensor, nesterov: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mu, nu = average(mu, g, b1), average(nu, g.abs().square(), b2)
    size = (debiased(nu, b2, count) + eps_root).sqrt() + eps
    return quotient(look_ahead(g, mu, b1, count, nesterov), size), mu, nu


@factory
def scale_by_adam(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`mu / (sqrt(nu + eps_root) + eps)`, of debiased moving averages of `g` and its square.

    >>> tx, w = gx.scale_by_adam(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0].round(decimals=4)
    tensor([ 1., -1.])
    """
    hyper = betas(b1, b2) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    return rule_stage(
        "scale_by_adam",
        _adam,
        hyper,
        {"mu": 0.0, "nu": 0.0},
        power=2,
        storage=stored_as("mu", mu_dtype=mu_dtype),
        nesterov=nesterov,
    )


@factory
def adam(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`scale_by_adam`, then the learning rate.

    `u = -learning_rate * m / (sqrt(v + eps_root) + eps)`, where `m` and `v` are debiased moving
    averages of the gradient and of its square.

    >>> tx, w = gx.adam(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@factory
def adamw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparam = 1e-4,
    mask: Selector | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam with decoupled weight decay on the leaves that `mask` selects.

    `u = -learning_rate * (m / (sqrt(v + eps_root) + eps) + weight_decay * w)`, where `m` and `v`
    are debiased moving averages of the gradient and of its square.

    The default decay is optax's 1e-4, where `torch.optim.AdamW` has 1e-2.

    >>> tx, w = gx.adamw(0.1, weight_decay=0.5), torch.ones(1)
    >>> tx.step(torch.tensor([3.0]), tx.init(w), w)[0]
    tensor([0.8500])
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
