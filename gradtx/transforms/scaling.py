"""Stateless pieces: multiplying, decaying weights, and doing nothing."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import (
    FINITE,
    RATE,
    WEIGHT_DECAY,
    Hyperparam,
    Limit,
    Schedule,
)
from gradtx.core.stage import Role, Stage
from gradtx.layout.selectors import Selector
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.declaring import declare
from gradtx.transforms.elementwise import elementwise
from gradtx.transforms.masking import masked
from gradtx.transforms.rules import rule_stage


def _scale(g: Tensor, *, step_size: Tensor) -> Tensor:
    return g * step_size


@factory
def scale(step_size: Hyperparam) -> GradientTransformation:
    """Multiply by `step_size`.

    Args:
        step_size: The factor.

    >>> tx, w = gx.scale(2.0), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 6., -8.])
    """
    hyper = FINITE.on(step_size=step_size)
    return rule_stage("scale", _scale, hyper, role=Role.OTHER, rate_factor="step_size")


@factory
def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply by a function of the number of updates applied so far.

    Args:
        step_size_fn: From the step to the factor.

    >>> tx, w = gx.scale_by_schedule(lambda step: 10**-step), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 0.3000, -0.4000])
    """
    hyper = FINITE.on(step_size=step_size_fn)
    return rule_stage("scale_by_schedule", _scale, hyper, rate_factor="step_size")


def _descend(g: Tensor, *, learning_rate: Tensor) -> Tensor:
    return -g * learning_rate


def _ascend(g: Tensor, *, learning_rate: Tensor) -> Tensor:
    return g * learning_rate


@factory
def scale_by_learning_rate(
    learning_rate: Hyperparam | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply by minus the learning rate. This is the rate that `report` shows.

    Args:
        flip_sign: Descend. `False` leaves the sign as it is.

    >>> tx, w = gx.scale_by_learning_rate(0.1), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([-0.3000,  0.4000])
    """
    if learning_rate is None:
        return identity()
    hyper = RATE.on(learning_rate=learning_rate)
    rule = _descend if flip_sign else _ascend
    return rule_stage("scale_by_learning_rate", rule, hyper, rate_factor="learning_rate")


def _decay(g: Tensor, *, param: Tensor, weight_decay: Tensor) -> Tensor:
    return g + weight_decay * param


def _cautious_decay(g: Tensor, *, param: Tensor, weight_decay: Tensor) -> Tensor:
    return torch.where(g.sign() * param < 0, g, g + weight_decay * param)


@factory
def add_decayed_weights(
    weight_decay: Hyperparam = 0.0, mask: Selector | None = None, *, cautious: bool = False
) -> GradientTransformation:
    """Add `weight_decay * param`.

    Args:
        cautious: Leave out the elements at which the update and the weight have opposite signs,
            where decay would work against the step.

    >>> tx, w = gx.add_decayed_weights(0.5, cautious=True), torch.tensor([2.0, -2.0])
    >>> tx.update(torch.ones(2), tx.init(w), w)[0]
    tensor([2., 1.])
    """
    if not cautious:
        return decay_stage(weight_decay, mask, WEIGHT_DECAY)
    rule = elementwise(_cautious_decay, name="add_decayed_weights", weight_decay=weight_decay)
    decay = declare(rule, {"weight_decay": "[0, inf)"}, before_rate=True)
    return decay if mask is None else masked(decay, mask)


def decay_stage(rate: Hyperparam, mask: Selector | None, limit: Limit) -> GradientTransformation:
    decay = rule_stage("add_decayed_weights", _decay, limit.on(weight_decay=rate))
    return decay if mask is None else masked(decay, mask)


class Identity(Stage):
    factory, linear = "identity", True


@factory
def identity() -> GradientTransformation:
    """Pass the gradient on.

    >>> tx, w = gx.identity(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -4.])
    """
    return of_stages(Identity())


def _zero(g: Tensor) -> float:
    return 0.0


@factory
def set_to_zero() -> GradientTransformation:
    """Give zero updates. Unlike `frozen=`, the leaves still count in earlier norms and checks.

    >>> tx, w = gx.set_to_zero(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0., 0.])
    """
    return rule_stage("set_to_zero", _zero, {}, role=Role.OTHER)
