"""Schedules: functions from the number of applied updates to a value.

A chain calls one with a 0-d integer tensor on the device. Those here also take a Python number,
and then return a float.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import FINITE, POSITIVE, Schedule, as_scalar, check_number
from gradtx_kernels import widest


class _Schedule:
    def __init__(self, curve: Callable[..., Tensor], *args: Any) -> None:
        self.curve, self.args = curve, args

    def __call__(self, count: Any) -> Any:
        if isinstance(count, Tensor):
            return self.curve(count.to(widest(count.device)), *self.args)
        return self.curve(torch.as_tensor(count, dtype=torch.float64), *self.args).tolist()

    def __repr__(self) -> str:
        return f"{self.curve.__name__.strip('_')}_schedule{self.args}"


def _finite(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            check_number(name, value, FINITE)


def _constant(t: Tensor, value: float) -> Tensor:
    return t * 0 + value


def constant_schedule(value: float) -> Schedule:
    """Always `value`."""
    _finite(value=value)
    return _Schedule(_constant, value)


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
        return constant_schedule(init_value)
    return _Schedule(_linear, init_value, end_value, transition_steps, max(transition_begin, 0))


def _exponential(
    t: Tensor, start: float, steps: int, rate: float, begin: int, staircase: bool, end: float | None
) -> Tensor:
    power = (t - begin).clamp(min=0) / steps
    value = start * rate ** (power.floor() if staircase else power)
    return value if end is None else value.clamp(min=end) if rate < 1 else value.clamp(max=end)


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
        return constant_schedule(init_value)
    begin = max(transition_begin, 0)
    return _Schedule(
        _exponential, init_value, transition_steps, decay_rate, begin, staircase, end_value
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
    return _Schedule(_cosine, init_value, decay_steps, alpha, exponent)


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
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    fall = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, alpha, exponent)
    return join_schedules([rise, fall], [warmup_steps])


def _joined(t: Tensor, schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Tensor:
    value = as_scalar(schedules[0](t.long()), t.device)
    for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
        later = schedule((t.long() - boundary).clamp(min=0))
        value = torch.where(t < boundary, value, as_scalar(later, t.device))
    return value


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts from its own start."""
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(f"{len(schedules)} schedules need {len(schedules) - 1} boundaries")
    return _Schedule(_joined, tuple(schedules), tuple(boundaries))
