"""Optimistic descent, for games and saddle points."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import FINITE, Hyperparam
from gradtx.core.stage import PerElement, PerLeaf
from gradtx.optimizers.adam import scale_by_adam
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale, scale_by_learning_rate


def _optimistic(
    g: Tensor, first: Tensor, last: Tensor, *, alpha: Tensor, beta: Tensor
) -> tuple[Tensor, float, Tensor]:
    return alpha * g + beta * torch.where(first, 0, g - last), 0.0, g


@factory
def scale_by_optimistic_gradient(
    alpha: Hyperparam = 1.0, beta: Hyperparam = 1.0
) -> GradientTransformation:
    """`alpha * g + beta * (g - previous_gradient)`. The first step has no second term.

    Args:
        beta: The weight of its change since the last step.

    >>> tx, w = gx.scale_by_optimistic_gradient(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -4.])
    """
    moments = {
        "is_initial_step": PerLeaf(1, torch.bool),
        "previous_gradient": PerElement(least_bits=16),
    }
    return rule_stage(
        "scale_by_optimistic_gradient",
        _optimistic,
        FINITE.on(alpha=alpha, beta=beta),
        moments,
        power=1,
    )


@factory
def optimistic_gradient_descent(
    learning_rate: Hyperparam, alpha: Hyperparam = 1.0, beta: Hyperparam = 1.0
) -> GradientTransformation:
    """`scale_by_optimistic_gradient`, then the learning rate.

    `u = -learning_rate * (alpha * g + beta * (g - previous_g))`.

    Args:
        beta: The weight of its change since the last step.

    >>> tx, w = gx.optimistic_gradient_descent(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.7000, 1.4000])
    """
    return chain(scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate))


@factory
def optimistic_adam(
    learning_rate: Hyperparam,
    optimism: Hyperparam | None = None,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """The older form of `optimistic_adam_v2`: `alpha` is the rate, and `beta` is `optimism`.

    Args:
        optimism: The weight of the change since the last step. By default it is the rate.

    >>> tx, w = gx.optimistic_adam(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8526, 1.1474])
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(
            learning_rate, learning_rate if optimism is None else optimism
        ),
        scale(-1.0),
    )


@factory
def optimistic_adam_v2(
    learning_rate: Hyperparam,
    *,
    alpha: Hyperparam = 1.0,
    beta: Hyperparam = 1.0,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """`scale_by_adam`, then `optimistic_gradient_descent`.

    `u = -learning_rate * (alpha * x + beta * (x - previous_x))`, where `x` is Adam's direction.

    Args:
        beta: The weight of its change since the last step.

    >>> tx, w = gx.optimistic_adam_v2(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8526, 1.1474])
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        optimistic_gradient_descent(learning_rate, alpha, beta),
    )
