"""Schedules that are multiplied by a scale at each of some boundaries."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gradtx.core.hyperparams import NON_NEGATIVE, POSITIVE, Curve, Schedule
from gradtx.schedules.arguments import Scalar, check

Pairs = Sequence[tuple[Tensor, Tensor]]  # Each a boundary and its scale.
Scales = Mapping[Any, Scalar] | None


def _curve(formula: Callable[..., Tensor], start: Scalar, scales: Scales, *more: str) -> Schedule:
    """Boundaries that are tensors cannot be sorted, and are taken in the order given."""
    pairs = list((scales or {}).items())
    check(init_value=start)
    for boundary, scale in pairs:
        check(boundary=boundary)
        check(NON_NEGATIVE, scale=scale)
    if not any(isinstance(boundary, Tensor) for boundary, _ in pairs):
        pairs.sort()
    knots = tuple(step for boundary, _ in pairs for step in (boundary - 1, boundary))
    return Curve(formula, (start, tuple(pairs), *more), knots)


def _piecewise_constant(t: Tensor, start: Tensor, pairs: Pairs) -> Tensor:
    value = t * 0 + start
    for boundary, scale in pairs:
        value = torch.where(t < boundary, value, value * scale)
    return value


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Scales = None
) -> Schedule:
    """`init_value` times the scales of all the boundaries that the step has reached.

    >>> [gx.piecewise_constant_schedule(1.0, {2: 0.5, 4: 0.1})(step) for step in (1, 2, 4)]
    [1.0, 0.5, 0.05]
    """
    return _curve(_piecewise_constant, init_value, boundaries_and_scales)


def _piecewise_interpolate(t: Tensor, start: Tensor, pairs: Pairs, kind: str) -> Tensor:
    value, begin = t * 0 + start, t * 0
    for boundary, scale in pairs:
        done = torch.where(t < boundary, (t - begin) / (boundary - begin).clamp(min=1), 1)
        left = 1 - done if kind == "linear" else (1 + torch.cos(math.pi * done)) / 2
        end = start * scale
        value = torch.where(t < begin, value, end + (start - end) * left)
        start, begin = end, boundary
    return value


def piecewise_interpolate_schedule(
    interpolate_type: Literal["linear", "cosine"],
    init_value: Scalar,
    boundaries_and_scales: Scales = None,
) -> Schedule:
    """The values of `piecewise_constant_schedule`, joined in a `"linear"` or `"cosine"` way.

    Args:
        interpolate_type: The shape of each stretch.

    >>> schedule = gx.piecewise_interpolate_schedule("linear", 1.0, {2: 0.5})
    >>> [round(schedule(step), 3) for step in range(5)]
    [1.0, 0.75, 0.5, 0.5, 0.5]
    """
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(f'interpolate_type must be "linear" or "cosine", not {interpolate_type!r}')
    return _curve(_piecewise_interpolate, init_value, boundaries_and_scales, interpolate_type)


def _whole(steps: Scalar) -> Scalar:
    return steps.floor() if isinstance(steps, Tensor) else int(steps)


def _cycle(
    kind: Literal["linear", "cosine"], start: Scalar, *pairs: tuple[Scalar, Scalar]
) -> Schedule:
    """Phases that end on one step keep both their scales."""
    scales: dict[Any, Scalar] = {}
    for boundary, scale in ((_whole(steps), scale) for steps, scale in pairs):
        scales[boundary] = scales.get(boundary, 1) * scale
    return piecewise_interpolate_schedule(kind, start, scales)


def linear_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    pct_final: Scalar = 0.85,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """Straight lines from `peak_value / div_factor` up to the peak, back, and further down.

    They end at the fractions `pct_start`, `pct_final` and 1 of the steps. The last value is the
    first over `final_div_factor`.

    Args:
        pct_final: The share of the steps after which it is back at its first value.

    >>> schedule = gx.linear_onecycle_schedule(4, 1.0, 0.25, 0.75)
    >>> [round(schedule(step), 3) for step in range(5)]
    [0.04, 1.0, 0.52, 0.04, 0.0]
    """
    check(
        POSITIVE,
        transition_steps=transition_steps,
        div_factor=div_factor,
        final_div_factor=final_div_factor,
    )
    return _cycle(
        "linear",
        peak_value / div_factor,
        (pct_start * transition_steps, div_factor),
        (pct_final * transition_steps, 1 / div_factor),
        (transition_steps, 1 / final_div_factor),
    )


def cosine_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """A cosine rise from `peak_value / div_factor` to the peak, then a cosine fall.

    The peak is at the fraction `pct_start` of the steps. The last value is the first over
    `final_div_factor`.

    >>> schedule = gx.cosine_onecycle_schedule(4, 1.0, 0.5)
    >>> [round(schedule(step), 3) for step in range(5)]
    [0.04, 0.52, 1.0, 0.5, 0.0]
    """
    check(
        POSITIVE,
        transition_steps=transition_steps,
        div_factor=div_factor,
        final_div_factor=final_div_factor,
    )
    return _cycle(
        "cosine",
        peak_value / div_factor,
        (pct_start * transition_steps, div_factor),
        (transition_steps, 1 / (div_factor * final_div_factor)),
    )
