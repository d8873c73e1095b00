"""Schedules that open with a linear rise."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import Curve, Schedule
from gradtx.schedules.arguments import Scalar, check, ratio, surely
from gradtx.schedules.decay import cosine, exponential_decay, linear
from gradtx.schedules.joining import join_schedules


def _rise(init_value: Scalar, peak_value: Scalar, warmup_steps: Scalar) -> Schedule:
    check(init_value=init_value, peak_value=peak_value, warmup_steps=warmup_steps)
    return Curve(linear, (init_value, peak_value, warmup_steps, 0))


def warmup_constant_schedule(
    init_value: Scalar, peak_value: Scalar, warmup_steps: Scalar
) -> Schedule:
    """A linear rise to `peak_value`, which then holds.

    >>> schedule = gx.warmup_constant_schedule(0.0, 1.0, 2)
    >>> [round(schedule(step), 3) for step in range(5)]
    [0.0, 0.5, 1.0, 1.0, 1.0]
    """
    return _rise(init_value, peak_value, warmup_steps)


def _cosine_to(t: Tensor, peak: Tensor, steps: Tensor, end: Tensor, exponent: Tensor) -> Tensor:
    return cosine(t, peak, steps, ratio(end, peak, peak != 0), exponent)


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: Scalar,
    decay_steps: Scalar,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Schedule:
    """A linear rise to `peak_value`, then a cosine fall. `decay_steps` includes the warm-up.

    >>> rate = gx.warmup_cosine_decay_schedule(0.0, 1.0, 10, 110)
    >>> [round(rate(step), 6) for step in (5, 10, 60, 200)]
    [0.5, 1.0, 0.5, 0.0]
    """
    rise = _rise(init_value, peak_value, warmup_steps)
    check(decay_steps=decay_steps, end_value=end_value, exponent=exponent)
    if surely(decay_steps <= warmup_steps):
        raise ValueError(f"decay_steps ({decay_steps}) must be above warmup_steps ({warmup_steps})")
    fall = Curve(_cosine_to, (peak_value, decay_steps - warmup_steps, end_value, exponent))
    return join_schedules([rise, fall], [warmup_steps])


def warmup_exponential_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: Scalar,
    transition_steps: Scalar,
    decay_rate: Scalar,
    transition_begin: Scalar = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """A linear rise to `peak_value`, then `exponential_decay` from there.

    >>> schedule = gx.warmup_exponential_decay_schedule(0.0, 1.0, 2, 1, 0.5)
    >>> [round(schedule(step), 3) for step in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    rise = _rise(init_value, peak_value, warmup_steps)
    fall = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return join_schedules([rise, fall], [warmup_steps])


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: a `warmup_cosine_decay_schedule` for each dict of arguments, in turn.

    Args:
        cosine_kwargs: The arguments of each cycle.

    >>> cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 1, "decay_steps": 3}
    >>> [round(gx.sgdr_schedule([cycle, cycle])(step), 3) for step in range(6)]
    [0.0, 1.0, 0.5, 0.0, 1.0, 0.5]
    """
    cycles = list(cosine_kwargs)
    if not cycles:
        raise ValueError("sgdr_schedule needs the arguments of at least one cycle")
    schedules = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    return join_schedules(schedules, list(accumulate(x["decay_steps"] for x in cycles[:-1])))
