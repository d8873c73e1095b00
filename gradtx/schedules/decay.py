"""Schedules of one piece: constant, polynomial, exponential and cosine."""

import math

import torch
from torch import Tensor

from gradtx.core.hyperparams import POSITIVE, Curve, Schedule
from gradtx.schedules.arguments import Scalar, check, raised, ratio, surely


def _constant(t: Tensor, value: Tensor) -> Tensor:
    return t * 0 + value


def constant_schedule(value: Scalar) -> Schedule:
    """Always `value`.

    Args:
        value: A number.

    >>> schedule = gx.constant_schedule(0.1)
    >>> [round(schedule(step), 3) for step in range(5)]
    [0.1, 0.1, 0.1, 0.1, 0.1]
    """
    check(value=value)
    return Curve(_constant, (value,))


def _remaining(t: Tensor, start: Tensor, end: Tensor, steps: Tensor, begin: Tensor) -> Tensor:
    """A rise of no steps is over when it begins. A fall of none never begins, as in optax."""
    since = t - begin.clamp(min=0)
    done = ratio(since.clamp(min=0).clamp(max=steps), steps, steps > 0)
    return torch.where((steps <= 0) & (abs(end) > abs(start)) & (since >= 0), 0, 1 - done)


def linear(t: Tensor, start: Tensor, end: Tensor, steps: Tensor, begin: Tensor) -> Tensor:
    left = _remaining(t, start, end, steps, begin)
    return torch.where((steps <= 0) & (left == 1), start, end + (start - end) * left)


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: Scalar, transition_begin: Scalar = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, which then holds.

    With no `transition_steps`, a rise away from 0 happens at once, and a fall never does.

    >>> [gx.linear_schedule(1.0, 0.0, 4)(step) for step in (0, 1, 9)]
    [1.0, 0.75, 0.0]
    """
    check(init_value=init_value, end_value=end_value, transition_steps=transition_steps)
    return Curve(linear, (init_value, end_value, transition_steps, transition_begin))


def _polynomial(
    t: Tensor, start: Tensor, end: Tensor, power: Tensor, steps: Tensor, begin: Tensor
) -> Tensor:
    return end + (start - end) * raised(_remaining(t, start, end, steps, begin), power)


def polynomial_schedule(
    init_value: Scalar,
    end_value: Scalar,
    power: Scalar,
    transition_steps: Scalar,
    transition_begin: Scalar = 0,
) -> Schedule:
    """`end_value + (init_value - end_value) * (1 - step / transition_steps) ** power`.

    The step counts from `transition_begin`, and the last value holds.

    Args:
        power: 1 gives a straight line.

    >>> schedule = gx.polynomial_schedule(1.0, 0.0, 2, 4)
    >>> [round(schedule(step), 3) for step in range(5)]
    [1.0, 0.562, 0.25, 0.062, 0.0]
    """
    check(
        init_value=init_value, end_value=end_value, power=power, transition_steps=transition_steps
    )
    return Curve(_polynomial, (init_value, end_value, power, transition_steps, transition_begin))


def _exponential(
    t: Tensor,
    start: Tensor,
    steps: Tensor,
    rate: Tensor,
    begin: Tensor,
    shape: str,
    end: Tensor | None,
) -> Tensor:
    moves = (steps > 0) & (rate != 0)
    power = ratio((t - begin).clamp(min=0), steps, moves)
    value = start * rate ** (power.floor() if shape == "stairs" else power)
    if end is None:
        return value
    stuck = torch.where((rate > 1) & (t >= begin), end, start)
    return torch.where(moves, torch.where(rate < 1, value.maximum(end), value.minimum(end)), stuck)


def exponential_decay(
    init_value: Scalar,
    transition_steps: Scalar,
    decay_rate: Scalar,
    transition_begin: Scalar = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """`init_value * decay_rate ** (step / transition_steps)`, stopping at `end_value`.

    >>> schedule = gx.exponential_decay(1.0, 2, 0.25)
    >>> [round(schedule(step), 3) for step in range(5)]
    [1.0, 0.5, 0.25, 0.125, 0.062]
    """
    check(init_value=init_value, transition_steps=transition_steps, decay_rate=decay_rate)
    if surely(decay_rate == 0):
        raise ValueError("decay_rate must not be 0; to hold a value, use constant_schedule")
    if surely(transition_steps <= 0) and surely(decay_rate > 1) and end_value is None:
        raise ValueError("a rise needs transition_steps above 0, or an end_value to jump to")
    shape, begin = "stairs" if staircase else "smooth", transition_begin * (transition_begin > 0)
    # A negative rate changes sign from one stair to the next.
    knots = (begin + 1, begin + transition_steps)
    return Curve(
        _exponential, (init_value, transition_steps, decay_rate, begin, shape, end_value), knots
    )


def cosine(t: Tensor, start: Tensor, steps: Tensor, alpha: Tensor, exponent: Tensor) -> Tensor:
    # Steps that are not positive are refused, and within a batch they give NaN.
    wave = (
        1 + torch.cos(t.clamp(max=steps) * torch.where(steps > 0, math.pi / steps, math.nan))
    ) / 2
    return start * (alpha + (1 - alpha) * raised(wave, exponent))


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: Scalar, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Schedule:
    """Half a cosine wave from `init_value` down to `alpha * init_value`, which then holds.

    Args:
        alpha: The last value over the first.

    >>> schedule = gx.cosine_decay_schedule(1.0, 4)
    >>> [round(schedule(step), 3) for step in range(5)]
    [1.0, 0.854, 0.5, 0.146, 0.0]
    """
    check(init_value=init_value, alpha=alpha, exponent=exponent)
    check(POSITIVE, decay_steps=decay_steps)
    return Curve(cosine, (init_value, decay_steps, alpha, exponent))
