"""Hyperparameters: a float, a 0-d tensor or a schedule, unless the state overrides it."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradtx.layout.aliasing import visible
from gradtx_kernels import observed, upload, widest

Schedule = Callable[[Any], Any]
Hyperparam = float | Tensor | Schedule

VALUES, IS_SET = "hyperparams/values", "hyperparams/is_set"


class Limit(NamedTuple):
    words: str
    holds: Callable[[float], bool]

    def __reduce__(self) -> Any:
        return _limit, (self.words,)


_limits: dict[str, Limit] = {}


def _limit(words: str, holds: Any = None) -> Limit:
    return _limits.setdefault(words, Limit(words, holds))


NUMBER = _limit("a number", lambda x: not math.isnan(x))
FINITE = _limit("finite", math.isfinite)
BOUND = _limit("at least 0", lambda x: x >= 0)
NON_NEGATIVE = _limit("finite and at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = _limit("finite and above 0", lambda x: 0 < x < math.inf)
FRACTION = _limit("from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = _limit("at least 0 and below 1", lambda x: 0 <= x < 1)


def check_value(what: str, value: Any, limit: Limit) -> None:
    """Refuse anything but a number or a 0-d tensor, and a wrong value where it is at hand."""
    if isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
        if observed() or not value.is_cpu or not visible(value):
            return
        value = value.item()
    elif not isinstance(value, Real):
        shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
        raise TypeError(
            f"{what} must be a number or a 0-d tensor, not {type(value).__name__}{shape}"
        )
    if not limit.holds(value):
        raise ValueError(f"{what} must be {limit.words}, not {value}")


def check_number(what: str, value: Any, limit: Limit) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    check_value(what, value, limit)
    return float(value)


def check_count(what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def as_scalar(value: Any, device: torch.device) -> Tensor:
    """A wide 0-d tensor. Filling one on the device, unlike copying it there, does not wait."""
    if isinstance(value, Tensor):
        return value.to(device, widest(device), non_blocking=device.type != "cpu")
    return torch.full((), float(value), dtype=widest(device), device=device)


def resolve(
    declared: Mapping[str, Hyperparam],
    tensors: Mapping[str, Tensor],
    step: Tensor,
    wanted: Mapping[str, Limit],
) -> dict[str, Tensor]:
    """The current values of the `wanted` hyperparameters, with schedules held to their limits."""
    if not wanted:
        return {}
    device, is_set = step.device, tensors[IS_SET]
    numbers = [value if isinstance(value, Real) else 0 for value in declared.values()]
    defaults = upload(np.array(numbers, dtype=f"f{widest(device).itemsize}"), device)
    values = torch.where(is_set, tensors[VALUES], defaults).unbind(-1)
    result = {}
    for i, (name, value) in enumerate(declared.items()):
        if name not in wanted:
            continue
        if isinstance(value, Tensor):
            result[name] = torch.where(is_set[..., i], values[i], as_scalar(value, device))
        elif callable(value):
            # Indexing a table with a 0-d tensor reads it, which a trace cannot do.
            traced = observed() and step.ndim == 0
            scheduled = value(step[None] if traced else step)
            if traced and isinstance(scheduled, Tensor):
                scheduled = scheduled.reshape(())
            if step.ndim == 0:  # Not so in the metrics of a batch of states.
                check_value(f"the schedule of {name}", scheduled, wanted[name])
            result[name] = as_scalar(scheduled, device)
        else:
            result[name] = values[i]
    return result
