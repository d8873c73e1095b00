"""Yogi."""

from torch import Tensor

from gradtx.core.hyperparams import EPS, NON_NEGATIVE, Hyperparam, betas, check_number
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate


def _yogi(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, eps_root: Tensor, count: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mu, nu = average(mu, g, b1), nu + (1 - b2) * (g.square() - nu).sign() * g.square()
    size = (debiased(nu, b2, count) + eps_root).sqrt() + eps
    return quotient(debiased(mu, b1, count), size), mu, nu


@factory
def scale_by_yogi(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-3,
    eps_root: Hyperparam = 0.0,
    initial_accumulator_value: float = 1e-6,
) -> GradientTransformation:
    """Adam whose `nu` moves towards `g ** 2` by `(1 - b2) * g ** 2`, however far away that is.

    >>> tx, w = gx.scale_by_yogi(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.9996, -0.9997])
    """
    start = check_number("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
    hyper = betas(b1, b2) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    return rule_stage("scale_by_yogi", _yogi, hyper, {"mu": 0.0, "nu": start}, power=2)


@factory
def yogi(
    learning_rate: Hyperparam, b1: Hyperparam = 0.9, b2: Hyperparam = 0.999, eps: Hyperparam = 1e-3
) -> GradientTransformation:
    """`scale_by_yogi`, then the learning rate.

    `u = -learning_rate * m / (sqrt(v) + eps)`, where `v += (1 - b2) * sign(g**2 - v) * g**2`.

    >>> tx, w = gx.yogi(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))
