"""Running sums and averages of the gradient: `trace` and `ema`."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import BELOW_ONE, FRACTION, NON_NEGATIVE, Hyperparam
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.storage import stored_as


def average(moment: Any, value: Any, decay: Any) -> Any:
    return decay * moment + (1 - decay) * value


def debiased(moment: Tensor, decay: Tensor, count: Tensor) -> Tensor:
    """An average that started at zero, as if it had not. The division is done once, on scalars."""
    return moment * (1 - decay**count).reciprocal()


def quotient(a: Any, b: Any) -> Any:
    """`a / b`, or 0 where `b` is 0. With no epsilon, a zero gradient would leave a lasting NaN."""
    return a / torch.where(b == 0, torch.inf, b)


def look_ahead(g: Tensor, moment: Tensor, decay: Tensor, count: Tensor, nesterov: bool) -> Tensor:
    """The debiased average, or with `nesterov` what it would be after one more such gradient."""
    if not nesterov:
        return debiased(moment, decay, count)
    return average(debiased(moment, decay, count + 1), debiased(g, decay, count), decay)


def _trace(g: Tensor, trace: Tensor, *, decay: Tensor, nesterov: bool) -> tuple[Tensor, Tensor]:
    trace = g + decay * trace
    return g + decay * trace if nesterov else trace, trace


@factory
def trace(
    decay: Hyperparam, nesterov: bool = False, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Heavy-ball momentum: `trace = g + decay * trace`.

    >>> tx, w = gx.trace(0.5), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 4.5000, -6.0000])
    """
    hyper = NON_NEGATIVE.answering("momentum").on(decay=decay)
    storage = stored_as("trace", accumulator_dtype=accumulator_dtype)
    return rule_stage(
        "trace", _trace, hyper, {"trace": 0.0}, power=1, storage=storage, nesterov=nesterov
    )


def _ema(
    g: Tensor, ema: Tensor, *, decay: Tensor, count: Tensor, debias: bool
) -> tuple[Tensor, Tensor]:
    ema = average(ema, g, decay)
    return debiased(ema, decay, count) if debias else ema, ema


@factory
def ema(
    decay: Hyperparam, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """A moving average of the updates: `ema = decay * ema + (1 - decay) * g`.

    >>> tx, w = gx.ema(0.5, debias=False), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 2.2500, -3.0000])
    """
    hyper = {"decay": (decay, BELOW_ONE if debias else FRACTION)}
    storage = stored_as("ema", accumulator_dtype=accumulator_dtype)
    return rule_stage("ema", _ema, hyper, {"ema": 0.0}, storage=storage, debias=debias)
