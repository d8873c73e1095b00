"""Descent by the sign of the gradient, or of its average."""

from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import Hyperparam
from gradtx.core.stage import Role
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import ema
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate


def _sign(g: Tensor) -> Tensor:
    return g.sign()


@factory
def scale_by_sign() -> GradientTransformation:
    """-1, 0 or 1 for each element.

    >>> tx, w = gx.scale_by_sign(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1., -1.])
    """
    return rule_stage("scale_by_sign", _sign, {}, hides=(Role.CHECK, Role.SPIKE))


@factory
def sign_sgd(learning_rate: Hyperparam) -> GradientTransformation:
    """`-learning_rate * sign(g)`.

    >>> tx = gx.sign_sgd(0.1)
    >>> tx.update(torch.tensor([5.0, -0.2]), tx.init(torch.zeros(2)))[0]
    tensor([-0.1000,  0.1000])
    """
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


@factory
def signum(
    learning_rate: Hyperparam, beta: Hyperparam = 0.9, accumulator_dtype: Any = None
) -> GradientTransformation:
    """`sign_sgd` on a moving average of the gradient, with the decay `beta`.

    >>> tx, w = gx.signum(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(ema(beta, False, accumulator_dtype), sign_sgd(learning_rate))
