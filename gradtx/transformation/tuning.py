"""Reading and changing the hyperparameters of a state."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.chain import Chain
from gradtx.core.hyperparams import NUMBER, as_scalar, check_value, is_tree, scheduled
from gradtx.core.plan import OVERRIDES
from gradtx.core.state import State, optimizer_of, usable
from gradtx.layout.paths import listed
from gradtx.layout.walk import by_path


def set_hyperparams(state: Any, **values: float | Tensor) -> Any:
    """A state in which these hyperparameters have new values.

    They are reported and saved, and cause no recompiling. Where several stages share a name,
    say which: `**{"scale_by_learning_rate_1.learning_rate": 0.1}`. The new state shares its
    buffers with the old one. A `gx.Optimizer` is changed in place, and returned.

    >>> state = gx.adamw(1e-3).init({"w": torch.zeros(2)})
    >>> gx.report(gx.set_hyperparams(state, learning_rate=5e-4)).learning_rate
    0.0005
    """
    if (optimizer := optimizer_of(state)) is not None:
        optimizer._set_hyperparams(values)
        return state
    declared, home = usable(state)._chain.declared, state._plan.layout.home
    overrides = state._tensors[OVERRIDES]
    for name, value in values.items():
        key = settable(state._chain, name, value)
        place = torch.arange(2 * len(declared), device=home) - 2 * list(declared).index(key)
        overrides = torch.where(place == 1, as_scalar(value, home), overrides.where(place != 0, 1))
    return state._with({OVERRIDES: overrides})


def settable(chain: Chain, name: str, value: Any) -> str:
    """The full name of a hyperparameter that can be set to this value."""
    found = [key for key in chain.declared if name in (key, key.partition(".")[2])]
    if not found:
        raise ValueError(
            f"the chain has no hyperparameter {name!r}, only {listed(chain.declared, 20)}"
        )
    if len(found) > 1:
        raise ValueError(f"{name!r} is ambiguous; use one of {listed(found)}")
    if callable(chain.declared[found[0]][0]):
        raise ValueError(f"{name!r} follows a schedule; give the chain a number to set it by hand")
    check_value(name, value, chain.declared[found[0]][1])
    return found[0]


def current(state: State, name: str) -> dict[str, Tensor]:
    """By stage, the value that each hyperparameter of this name has for the next update.

    Of one that differs by leaf, it is the first in the tree that was given.
    """
    home, overrides, values = state._plan.layout.home, state._tensors[OVERRIDES], {}
    for i, (key, (value, _)) in enumerate(state._chain.declared.items()):
        stage, _, own = key.partition(".")
        if own == name and callable(value):
            values[stage] = as_scalar(
                scheduled(key, value, NUMBER, state._read(outcomes.STEP)), home
            )
        elif own == name:
            value = _first(value) if is_tree(value) else value
            is_set, to = overrides[..., 2 * i], overrides[..., 2 * i + 1]
            values[stage] = torch.where(is_set != 0, to, as_scalar(value, home))
    return {stage: value.detach() for stage, value in values.items()}


def _first(tree: Any) -> float:
    return [*(x for x in by_path(tree).values() if x is not None), math.nan][0]
