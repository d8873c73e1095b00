"""A schedule's arguments: numbers, or tensors that may be batched and differentiated."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import FINITE, Limit, check_value

Scalar = float | Tensor


def check(limit: Limit = FINITE, **values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, Tensor) and value.ndim):
            check_value(name, value, limit)


def surely(condition: Any) -> bool:
    """What is asked of a tensor is left to the formula, as it may differ within a batch."""
    return not isinstance(condition, Tensor) and bool(condition)


def ratio(a: Tensor, b: Tensor, defined: Tensor) -> Tensor:
    """`a / b` where it is `defined`, and otherwise 0, with no NaN in the derivative."""
    return torch.where(defined, a, 0) / torch.where(defined, b, 1)


def raised(base: Tensor, exponent: Tensor) -> Tensor:
    """A root's slope at 0 is infinite, and would make the derivative NaN once a decay has ended."""
    return torch.where(base == 0, base.detach(), base) ** exponent
