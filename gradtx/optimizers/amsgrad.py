"""AMSGrad."""

from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import EPS, NON_NEGATIVE, Hyperparam, betas
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _amsgrad(
    g: Tensor, mu: Tensor, nu: Tensor, nu_max: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, eps_root: Tensor, count: Tensor,
    bias_correction_mu: bool, bias_correction_nu: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    mu, nu = average(mu, g, b1), average(nu, g.abs().square(), b2)
    nu_max = nu_max.maximum(debiased(nu, b2, count) if bias_correction_nu else nu)
    mean = debiased(mu, b1, count) if bias_correction_mu else mu
    return quotient(mean, (nu_max + eps_root).sqrt() + eps), mu, nu, nu_max


@factory
def scale_by_amsgrad(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """Adam with the largest `nu` so far. As in optax, and unlike torch, `nu` is debiased first.

    >>> tx, w = gx.scale_by_amsgrad(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0].round(decimals=4)
    tensor([ 1., -1.])
    """
    hyper = betas(b1, b2) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    return rule_stage(
        "scale_by_amsgrad",
        _amsgrad,
        hyper,
        {"mu": 0.0, "nu": 0.0, "nu_max": 0.0},
        power=2,
        storage=stored_as("mu", mu_dtype=mu_dtype),
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
    )


@factory
def amsgrad(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """`scale_by_amsgrad`, then the learning rate.

    `u = -learning_rate * m / (sqrt(v_max + eps_root) + eps)`, with the largest of Adam's `v` so
    far.

    >>> tx, w = gx.amsgrad(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scale_by_learning_rate(learning_rate),
    )
