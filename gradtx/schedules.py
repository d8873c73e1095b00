"""Schedules: functions from the number of applied updates to a value.

A chain calls one with a 0-d integer tensor on the device. Those here also take a Python number,
and then return a float.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import FINITE, POSITIVE, Curve, Schedule, as_scalar, check_number


def _finite(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            check_number(name, value, FINITE)


def _constant(t: Tensor, value: float) -> Tensor:
    return t * 0 + value


def constant_schedule(value: float) -> Schedule:
    """Always `value`."""
    _finite(value=value)
    return Curve(_constant, (value,))


def _no_transition(name: str, value: float, surprising: bool) -> Schedule:
    if surprising:
        warnings.warn(
            f"{name} stays at its init_value of {value} for ever, as in optax, since it has no "
            "steps or no rate to move by; give it some, or use constant_schedule",
            stacklevel=3,
        )
    return constant_schedule(value)


def _linear(t: Tensor, start: float, end: float, steps: int, begin: int) -> Tensor:
    return end + (start - end) * (1 - (t - begin).clamp(0, steps) / steps)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, which then holds.

    >>> [gx.linear_schedule(1.0, 0.0, 4)(step) for step in (0, 1, 9)]
    [1.0, 0.75, 0.0]
    """
    _finite(init_value=init_value, end_value=end_value, transition_steps=transition_steps)
    if transition_steps <= 0:
        return _no_transition("linear_schedule", init_value, init_value != end_value)
    return Curve(_linear, (init_value, end_value, transition_steps, max(transition_begin, 0)))


def _exponential(
    t: Tensor,
    start: float,
    steps: int,
    rate: float,
    begin: int,
    shape: str,
    low: float | None,
    high: float | None,
) -> Tensor:
    power = (t - begin).clamp(min=0) / steps
    value = start * rate ** (power.floor() if shape == "stairs" else power)
    return value if low is None and high is None else value.clamp(low, high)


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """`init_value * decay_rate ** (step / transition_steps)`, stopping at `end_value`."""
    _finite(init_value=init_value, transition_steps=transition_steps, decay_rate=decay_rate)
    if transition_steps <= 0 or decay_rate == 0:
        return _no_transition("exponential_decay", init_value, decay_rate != 1)
    begin, shape = max(transition_begin, 0), "stairs" if staircase else "smooth"
    ends = (end_value, None) if decay_rate < 1 else (None, end_value)
    # A negative rate changes sign from one stair to the next.
    knots = (begin + 1, begin + transition_steps)
    return Curve(
        _exponential, (init_value, transition_steps, decay_rate, begin, shape, *ends), knots
    )


def _cosine(t: Tensor, start: float, steps: int, alpha: float, exponent: float) -> Tensor:
    wave = (1 + torch.cos(t.clamp(max=steps) * (math.pi / steps))) / 2
    return start * (alpha + (1 - alpha) * wave**exponent)


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Half a cosine wave from `init_value` down to `alpha * init_value`, which then holds."""
    _finite(init_value=init_value, alpha=alpha, exponent=exponent)
    check_number("decay_steps", decay_steps, POSITIVE)
    return Curve(_cosine, (init_value, decay_steps, alpha, exponent))


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A linear rise to `peak_value`, then a cosine fall. `decay_steps` includes the warm-up."""
    if not decay_steps > warmup_steps:
        raise ValueError(f"decay_steps ({decay_steps}) must be above warmup_steps ({warmup_steps})")
    alpha = 0.0 if peak_value == 0 else end_value / peak_value
    rise = linear_schedule(init_value, peak_value if warmup_steps > 0 else init_value, warmup_steps)
    fall = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, alpha, exponent)
    return join_schedules([rise, fall], [warmup_steps])


def _joined(t: Tensor, schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Tensor:
    def at(schedule: Schedule, step: Tensor) -> Tensor:
        own = isinstance(schedule, Curve)
        return schedule(step) if own else as_scalar(schedule(step.long()), step.device)

    value = at(schedules[0], t)
    for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
        value = torch.where(t < boundary, value, at(schedule, (t - boundary).clamp(min=0)))
    return value


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts from its own start."""
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(f"{len(schedules)} schedules need {len(schedules) - 1} boundaries")
    knots = [step for boundary in boundaries for step in (max(boundary - 1, 0), boundary)]
    for start, schedule in zip((0, *boundaries), schedules, strict=True):
        knots += [start + knot for knot in getattr(schedule, "knots", ())]
    return Curve(_joined, (tuple(schedules), tuple(boundaries)), tuple(knots))
