"""Stochastic gradient descent."""

from typing import Any

from gradtx.core.hyperparams import Hyperparam
from gradtx.transformation.chain import GradientTransformation, chain
from gradtx.transforms.momentum import require_float32, trace
from gradtx.transforms.scaling import scale_by_learning_rate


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
    require_float32("accumulator_dtype", accumulator_dtype)
    rate = scale_by_learning_rate(learning_rate)
    return rate if momentum is None else chain(trace(momentum, nesterov), rate)
