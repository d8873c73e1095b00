"""Adamax and AdamaxW."""

from torch import Tensor

from gradtx.core.hyperparams import BELOW_ONE, EPS, FRACTION, Hyperparam, betas
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def _adamax(
    g: Tensor, mu: Tensor, nu: Tensor, *, b1: Tensor, b2: Tensor, eps: Tensor, count: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    mu, nu = average(mu, g, b1), (g.abs() + eps).maximum(b2 * nu)
    return quotient(debiased(mu, b1, count), nu), mu, nu


@factory
def scale_by_adamax(
    b1: Hyperparam = 0.9, b2: Hyperparam = 0.999, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """Adam's debiased `mu`, over `nu = max(b2 * nu, |g| + eps)`.

    Args:
        b2: The decay of the running maximum.

    >>> tx, w = gx.scale_by_adamax(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1., -1.])
    """
    hyper = betas(b1, b2, BELOW_ONE, FRACTION) | EPS.on(eps=eps)
    return rule_stage("scale_by_adamax", _adamax, hyper, {"mu": 0.0, "nu": 0.0}, power=1)


@factory
def adamax(
    learning_rate: Hyperparam, b1: Hyperparam = 0.9, b2: Hyperparam = 0.999, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """`scale_by_adamax`, then the learning rate.

    `u = -learning_rate * m / v`, where `m` is Adam's and `v = max(b2 * v, |g| + eps)`.

    Args:
        b2: The decay of the running maximum.

    >>> tx = gx.adamax(0.1)
    >>> tx.update(torch.tensor([3.0, -0.5]), tx.init(torch.zeros(2)))[0]
    tensor([-0.1000,  0.1000])
    """
    return chain(scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


@factory
def adamaxw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 1e-4,
    mask: Selector | None = None,
) -> GradientTransformation:
    """Adamax with decoupled weight decay on the leaves that `mask` selects.

    `u = -learning_rate * (m / v + weight_decay * w)`, where `v = max(b2 * v, |g| + eps)`.

    Args:
        b2: The decay of the running maximum.

    >>> tx, w = gx.adamaxw(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
