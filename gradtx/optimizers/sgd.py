"""Stochastic gradient descent."""

from typing import Any

from gradtx.core.hyperparams import Hyperparam
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import add_noise
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.storage import stored_as


@factory
def sgd(
    learning_rate: Hyperparam,
    momentum: Hyperparam | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """`-learning_rate * g`, with `trace` first if there is a `momentum`.

    >>> tx = gx.sgd(0.1)
    >>> tx.update(torch.tensor([2.0]), tx.init(torch.zeros(1)))[0]
    tensor([-0.2000])
    """
    stored_as("trace", accumulator_dtype=accumulator_dtype)  # Checked even without momentum.
    rate = scale_by_learning_rate(learning_rate)
    return rate if momentum is None else chain(trace(momentum, nesterov, accumulator_dtype), rate)


@factory
def noisy_sgd(
    learning_rate: Hyperparam,
    eta: Hyperparam = 0.01,
    gamma: Hyperparam = 0.55,
    key: int | None = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """`add_noise`, then the learning rate.

    `u = -learning_rate * (g + noise)`, where the noise has the variance `eta / count**gamma`.

    >>> tx, w = gx.noisy_sgd(0.1, key=1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.6990, 1.3958])
    """
    return chain(add_noise(eta, gamma, key, seed=seed), scale_by_learning_rate(learning_rate))
