"""Adafactor."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import NON_NEGATIVE, POSITIVE, Hyperparam, check_count
from gradtx.core.stage import Role
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.leafwise import leaf_rule
from gradtx.transforms.momentum import average, ema, quotient
from gradtx.transforms.scaling import (
    decay_stage,
    scale,
    scale_by_learning_rate,
)
from gradtx.transforms.starts import Moment
from gradtx.transforms.storage import stored_as

Shape = tuple[int, ...]
# The learning rate does not scale optax's decay, and does scale that of torch's Adafactor.
_DECAY_AFTER_RATE = NON_NEGATIVE.answering("weight_decay", per_rate=True)


def _factored_axes(shape: Shape, factored: bool, min_dim_size_to_factor: int) -> list[int]:
    """The second longest axis and the longest, or none."""
    axes = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
    return axes if factored and len(axes) == 2 and shape[axes[0]] >= min_dim_size_to_factor else []


def _moments(
    shape: Shape, dtype: Any, *, factored: bool, min_dim_size_to_factor: int, **_: Any
) -> dict[str, Moment]:
    axes = _factored_axes(shape, factored, min_dim_size_to_factor)
    means = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in axes]
    shapes = {"v_col": means[0], "v_row": means[1]} if axes else {"v": shape}
    return {name: Moment(own, whole=True) for name, own in shapes.items()}


def _power_decay(step: Tensor, exponent: Tensor) -> Tensor:
    return 1 - (step + 1).clamp(min=1) ** -exponent


def _factored_rms(
    g: Tensor, *moments: Tensor,
    decay_rate: Tensor, epsilon: Tensor, count: Tensor,
    factored: bool, min_dim_size_to_factor: int, step_offset: int,
    decay_rate_fn: Callable[..., Tensor],
) -> tuple[Tensor, ...]:  # fmt: skip
    square = g.abs().square()
    decay = decay_rate_fn(count - 1 - step_offset, decay_rate)
    axes = _factored_axes(g.shape, factored, min_dim_size_to_factor)
    news = [square.mean(axis, keepdim=True) for axis in axes] or [square[..., None].mean(-1)]
    news = [
        average(old, new + epsilon.to(new.dtype), decay)
        for old, new in zip(moments, news, strict=True)
    ]
    if not axes:
        return g * quotient(1, news[0].sqrt()), *news
    # Roots first: the ratio of a tiny row to a large mean can underflow.
    rows = quotient(news[1].mean(axes[0], keepdim=True).sqrt(), news[1].sqrt())
    return g * rows * quotient(1, news[0].sqrt()), *news


@factory
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Hyperparam = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Hyperparam = 1e-30,
    decay_rate_fn: Callable[[Tensor, Tensor], Tensor] = _power_decay,
) -> GradientTransformation:
    """Divide by a moving RMS, which for large matrices is kept by row and by column only.

    Args:
        decay_rate: The decay at step t is `1 - t**-decay_rate`.
        step_offset: The step from which t is counted, as when fine-tuning.
        epsilon: Added to each squared gradient.
        decay_rate_fn: From the step and `decay_rate` to the decay.

    >>> tx, w = gx.scale_by_factored_rms(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0].round(decimals=4)
    tensor([ 1., -1.])
    """
    options = {
        "factored": factored,
        "step_offset": step_offset,
        "min_dim_size_to_factor": check_count("min_dim_size_to_factor", min_dim_size_to_factor, 0),
        "decay_rate_fn": decay_rate_fn,
    }
    hyper = NON_NEGATIVE.on(decay_rate=decay_rate, epsilon=epsilon)
    return leaf_rule(
        "scale_by_factored_rms", _factored_rms, hyper, options, describe=_moments, power=2
    )


def _rms(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel())


def _clip_block(g: Tensor, *, threshold: Tensor) -> Tensor:
    return g / (_rms(g) / threshold).clamp_min(1)


@factory
def clip_by_block_rms(threshold: Hyperparam) -> GradientTransformation:
    """Scale down each leaf whose RMS is above `threshold`.

    Args:
        threshold: The largest RMS.

    >>> tx, w = gx.clip_by_block_rms(1.0), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.8485, -1.1314])
    """
    hyper = POSITIVE.on(threshold=threshold)
    return leaf_rule("clip_by_block_rms", _clip_block, hyper, hides=(Role.SPIKE,))


def _param_block(g: Tensor, *, param: Tensor, min_scale: Tensor) -> Tensor:
    return g * _rms(param).clamp_min(min_scale)


@factory
def scale_by_param_block_rms(min_scale: Hyperparam = 1e-3) -> GradientTransformation:
    """Multiply each leaf by the RMS of its parameter, or by `min_scale` if that is more.

    >>> tx, w = gx.scale_by_param_block_rms(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -4.])
    """
    return leaf_rule(
        "scale_by_param_block_rms", _param_block, {"min_scale": (min_scale, NON_NEGATIVE)}
    )


@factory
def adafactor(
    learning_rate: Hyperparam | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Hyperparam = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Hyperparam | None = 1.0,
    momentum: Hyperparam | None = None,
    dtype_momentum: Any = None,
    weight_decay_rate: Hyperparam | None = None,
    eps: Hyperparam = 1e-30,
    factored: bool = True,
    weight_decay_mask: Selector | None = None,
) -> GradientTransformation:
    """An adaptive optimizer whose state for a matrix is one row and one column.

    `x = g / sqrt(r c / mean(r))`, where `r` and `c` are moving averages of the means of `g**2`
    along each side. `x` is clipped by its RMS, and `u = -learning_rate * rms(w) * x`.

    Args:
        decay_rate: The second moment's decay at step t is `1 - t**-decay_rate`.
        decay_offset: The step from which t is counted, as when fine-tuning.
        multiply_by_parameter_scale: Multiply each leaf's step by the RMS of its weights.
        clipping_threshold: The largest RMS of a leaf's update, or `None`.
        dtype_momentum: `torch.bfloat16` stores the momentum in 16 bits.
        weight_decay_rate: The share of each weight that is taken off at each step, whatever the
            learning rate.
        eps: Added to each squared gradient.

    >>> tx, w = gx.adafactor(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    stored_as("ema", dtype_momentum=dtype_momentum)  # So that an error has this name.
    stages = [
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)
    ]
    if clipping_threshold is not None:
        stages.append(clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        stages.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        stages.append(scale_by_param_block_rms())
    if momentum is not None:
        stages.append(ema(momentum, False, dtype_momentum))
    # A chain that needs the parameters anyway has the stage, so that a param group can set it.
    if weight_decay_rate is not None or multiply_by_parameter_scale:
        decay = 0.0 if weight_decay_rate is None else weight_decay_rate
        stages.append(decay_stage(decay, weight_decay_mask, _DECAY_AFTER_RATE))
    return chain(*stages, scale(-1.0))
