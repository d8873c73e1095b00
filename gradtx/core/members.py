"""A batch of states, as `vmap` returns it: every tensor has the same dims in front."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradtx.core.plan import NUMBERS, Plan
from gradtx.display.numbers import number


def batch_shape(plan: Plan, tensors: Mapping[str, Any]) -> tuple[int, ...]:
    """The leading dims of a batch of states, or () for a single state or a damaged one."""
    dims = tuple(getattr(tensors[NUMBERS], "shape", ())[:-1])
    shapes = ((getattr(tensors[key], "shape", None), x[0]) for key, x in plan.tensors.items())
    return dims if dims and all(found == (*dims, *own) for found, own in shapes) else ()


def members(tensors: Mapping[str, Tensor], shape: Sequence[int]) -> Iterator[dict[str, Tensor]]:
    """Views of each member's tensors, in row-major order."""
    return ({key: x[index] for key, x in tensors.items()} for index in np.ndindex(*shape))


def member_names(shape: Sequence[int]) -> list[str]:
    return [", ".join(map(str, index)) for index in np.ndindex(*shape)]


def settings(declared: Sequence[str], overrides: Tensor) -> dict[str, list[str]]:
    """Each member's value, as text, of the hyperparameters that `set_hyperparams` has set."""
    short = [key.partition(".")[2] for key in declared]
    rows, uses = overrides.flatten(end_dim=-2).tolist(), Counter(short)
    return {
        key if uses[name] > 1 else name: [number(x[2 * i + 1]) if x[2 * i] else "" for x in rows]
        for i, (key, name) in enumerate(zip(declared, short, strict=True))
        if any(row[2 * i] for row in rows)
    }
