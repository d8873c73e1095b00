"""Schedules made of others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import Curve, Schedule, as_scalar
from gradtx.core.steps import at_step
from gradtx.schedules.arguments import Scalar


def _at(schedule: Schedule, t: Tensor) -> Tensor:
    """A user's function gets whole steps."""
    return schedule(t) if isinstance(schedule, Curve) else as_scalar(at_step(schedule, t), t.device)


def _knots(schedule: Schedule, start: Scalar) -> list[Any]:
    return [start + knot for knot in (-1, 0, *getattr(schedule, "knots", ()))]


def _joined(t: Tensor, schedules: Sequence[Schedule], boundaries: Sequence[Tensor]) -> Tensor:
    value = _at(schedules[0], t)
    for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
        value = torch.where(t < boundary, value, _at(schedule, (t - boundary).clamp(min=0)))
    return value


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Scalar]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts from its own start.

    Args:
        schedules: One more than there are boundaries.
        boundaries: The steps at which the next one starts.

    >>> stages = [gx.constant_schedule(1.0), gx.linear_schedule(1.0, 0.0, 2)]
    >>> gx.join_schedules(stages, [10])(11)
    0.5
    """
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(f"{len(schedules)} schedules need {len(schedules) - 1} boundaries")
    knots = [knot for part in map(_knots, schedules, (0, *boundaries)) for knot in part]
    return Curve(_joined, (tuple(schedules), tuple(boundaries)), tuple(knots))


def _ahead(t: Tensor, schedule: Schedule) -> Tensor:
    return _at(schedule, t + 1)


def one_step_ahead(schedule: Schedule) -> Schedule:
    return Curve(_ahead, (schedule,), tuple(_knots(schedule, -1)))
