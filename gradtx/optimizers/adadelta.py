"""Adadelta."""

from torch import Tensor

from gradtx.core.hyperparams import EPS, FRACTION, Hyperparam
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def _adadelta(
    g: Tensor, e_g: Tensor, e_x: Tensor, *, rho: Tensor, eps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    e_g = average(e_g, g.abs().square(), rho)
    x = quotient(g, (e_g + eps).sqrt()) * (e_x + eps).sqrt()
    return x, e_g, average(e_x, x.abs().square(), rho)


@factory
def scale_by_adadelta(rho: Hyperparam = 0.9, eps: Hyperparam = 1e-6) -> GradientTransformation:
    """`x = g * sqrt(e_x + eps) / sqrt(e_g + eps)`, of moving averages of `x ** 2` and `g ** 2`.

    >>> tx, w = gx.scale_by_adadelta(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.0032, -0.0032])
    """
    hyper = FRACTION.answering("rho").on(rho=rho) | EPS.on(eps=eps)
    return rule_stage("scale_by_adadelta", _adadelta, hyper, {"e_g": 0.0, "e_x": 0.0}, power=2)


@factory
def adadelta(
    learning_rate: Hyperparam | None = None,
    rho: Hyperparam = 0.9,
    eps: Hyperparam = 1e-6,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector | None = None,
) -> GradientTransformation:
    """Weight decay, `scale_by_adadelta`, then the learning rate.

    `u = -learning_rate * x`, where `x = g * sqrt(e_x + eps) / sqrt(e_g + eps)`, of moving averages
    of `x**2` and `g**2`.

    As in optax, nothing flips the sign without a learning rate. torch's default is 1.0.

    >>> tx, w = gx.adadelta(1.0), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9968, 1.0032])
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    )
