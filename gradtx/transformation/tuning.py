"""Reading and changing the hyperparameters of a state."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.hyperparams import (
    NUMBER,
    Limit,
    as_scalar,
    check_value,
    entries_of,
    follows_schedule,
    join,
    scheduled,
    split,
)
from gradtx.core.kinds import Injecting
from gradtx.core.plan import OVERRIDES
from gradtx.core.state import State, optimizer_of, usable
from gradtx.layout.aliasing import visible
from gradtx.layout.paths import listed
from gradtx_kernels.internals import observed, transformed


def set_hyperparams(state: Any, **values: float | Tensor) -> Any:
    """A state in which these hyperparameters have new values.

    They are reported and saved, and cause no recompiling. Where several stages share a name,
    say which: `**{"scale_by_learning_rate_1.learning_rate": 0.1}`. The new state shares its
    buffers with the old one. A `gx.Optimizer` is changed in place, and returned.

    For a batch of states, a tensor in the batch's shape gives each member its own value.

    Args:
        **values: Numbers or 0-d tensors, by name. Those that `inject_hyperparams` was given count
            too.

    >>> state = gx.adamw(1e-3).init({"w": torch.zeros(2)})
    >>> gx.report(gx.set_hyperparams(state, learning_rate=5e-4)).learning_rate
    0.0005
    """
    if (optimizer := optimizer_of(state)) is not None:
        optimizer._set_hyperparams(values)
        return state
    state, values = with_injected(usable(state), values)
    declared, home = state._chain.declared, state._plan.layout.home
    overrides = state._tensors[OVERRIDES]
    for name, value in values.items():
        key = settable(state._chain, name, value, tuple(overrides.shape[:-1]))
        place = torch.arange(2 * len(declared), device=home) - 2 * list(declared).index(key)
        to = as_scalar(value, home)[..., None]
        overrides = torch.where(place == 1, to, overrides.where(place != 0, 1))
    return state._with({OVERRIDES: overrides})


def with_injected(state: State, values: dict[str, Any]) -> tuple[State, dict[str, Any]]:
    """Set the values whose names only `inject_hyperparams` knows; return the state and the rest."""
    stages, rest = list(enumerate(zip(state._plan.names, state._stages, strict=True))), {}
    for name, value in values.items():
        found = {
            f"{own}.{key}": (stage, place, key)
            for place, (own, stage) in stages
            for key in (stage.given if isinstance(stage, Injecting) else ())
            if name in (key, f"{own}.{key}")
        }
        declared = _named(state._chain, name)
        # An injected factory that is fused into the chain (`linear`) also declares its arguments.
        # One that is rebuilt on each step does not, so a declared match is another stage's.
        if len(found) > 1 or (declared and any(not x.linear for x, *_ in found.values())):
            raise ValueError(f"{name!r} is ambiguous; use one of {listed([*declared, *found])}")
        if found and len(declared) != 1:
            ((stage, place, key),) = found.values()
            state = stage.write(state, place, key, value)  # type: ignore[attr-defined]
        else:
            rest[name] = value
    return state, rest


def _named(chain: Chain, name: str) -> list[str]:
    return [key for key in chain.declared if name in (key, key.partition(".")[2])]


def settable(chain: Chain, name: str, value: Any, batch: tuple[int, ...] = ()) -> str:
    """The full name of a hyperparameter that can be set to this value."""
    found = _named(chain, name)
    if not found:
        raise ValueError(
            f"the chain has no hyperparameter {name!r}, only {listed(chain.declared, 20)}"
        )
    if len(found) > 1:
        raise ValueError(f"{name!r} is ambiguous; use one of {listed(found)}")
    if follows_schedule(chain.declared[found[0]][0]):
        raise ValueError(f"{name!r} follows a schedule; give the chain a number to set it by hand")
    check_setting(name, value, chain.declared[found[0]][1], batch)
    return found[0]


def check_setting(name: str, value: Any, limit: Limit, batch: tuple[int, ...]) -> None:
    if batch and isinstance(value, Tensor) and value.ndim:
        _check_members(name, value, limit, batch)
    elif isinstance(value, Tensor) and value.ndim:
        raise TypeError(
            f"{name} must be a number or a 0-d tensor, not Tensor of shape {tuple(value.shape)}; "
            "for a sweep, first make a batch of states with vmap(tx.init)(stacked_params)"
        )
    else:
        check_value(name, value, limit)


def _check_members(name: str, values: Tensor, limit: Limit, batch: tuple[int, ...]) -> None:
    """Check a value for each member of a batch of states. A dim of length 1 is broadcast."""
    shape = tuple(values.shape)
    if len(shape) != len(batch) or any(n not in (1, m) for n, m in zip(shape, batch, strict=True)):
        raise ValueError(
            f"{name} has the shape {shape}, and the batch of states {batch}; give a value for each "
            "member, or one number for all"
        )
    at_hand = not observed() and values.is_cpu and visible(values)
    for i, value in enumerate(values.flatten()[: None if at_hand else 1]):
        check_value(f"{name} of member {i}", value, limit)


def current(state: State, name: str, latest: bool = False) -> dict[str, Tensor]:
    """By stage, the value that each hyperparameter of this name has for the next update.

    With `latest`, a schedule gives its value for the previous update instead. A hyperparameter
    that differs by leaf gives the first entry of its tree.
    """
    return {
        key.partition(".")[0]: evaluated(state, key, [*entries_of(given), math.nan][0], latest)
        for key, (given, _) in state._chain.declared.items()
        if key.partition(".")[2] == name
    }


def evaluated(state: State, key: str, value: Any, latest: bool = False) -> Tensor:
    """The current value of a hyperparameter, or of one entry of its tree, in this state."""
    home, overrides = state._plan.layout.home, state._tensors[OVERRIDES]
    if overrides.ndim > 1:
        value = _after_vmap(value, overrides.shape[:-1])
    if callable(value):
        step = (state._chain.step_for(key, state._read) - int(latest)).clamp(min=0)
        if torch.compiler.is_dynamo_compiling():
            from gradtx.dynamo.chains import scheduled_in_graph

            return scheduled_in_graph(key, value, step).detach()
        return as_scalar(scheduled(key, value, NUMBER, step), home).detach()
    at = 2 * list(state._chain.declared).index(key)
    is_set, to = overrides[..., at], overrides[..., at + 1]
    return torch.where(is_set != 0, to, as_scalar(value, home)).detach()


def _after_vmap(value: Any, batch: torch.Size) -> Any:
    """The value with its tensors unwrapped, as those made under `vmap` are unusable outside it."""
    if torch.compiler.is_dynamo_compiling() or transformed():
        return value

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor) or (x := torch.func.debug_unwrap(x)).ndim == 0:
            return x
        # NaN where it is unknown which of the tensor's dims are the batch's.
        return x if len(batch) == 1 and x.shape == batch else math.nan

    inputs: list[Any] = []
    return join(split(value, inputs), map(plain, inputs))
