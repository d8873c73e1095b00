"""The checkpoint of a batch of states: its members' entries, stacked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.loading import load
from gradtx.checkpoint.schema import VERSION_KEY
from gradtx.core.members import batch_shape, members
from gradtx.core.state import State
from gradtx.layout.paths import listed


def stacked(parts: Sequence[Mapping[str, Tensor]], shape: Sequence[int]) -> dict[str, Tensor]:
    return {key: torch.stack([x[key] for x in parts]).unflatten(0, shape) for key in parts[0]}


def saved_shape(saved: Any) -> tuple[int, ...]:
    version = saved.get(VERSION_KEY) if isinstance(saved, Mapping) else None
    return tuple(version.shape) if isinstance(version, Tensor) else ()


def load_batch(state: State, saved: Any, strict: bool) -> State:
    """Load a batch of states: each member its own entries, or all those of a single state."""
    shape, found = batch_shape(state._plan, state._tensors), saved_shape(saved)
    if found not in ((), shape):
        held = f"a batch of {shape}" if shape else "a single one"
        raise ValueError(
            f"the checkpoint holds a batch of {found} states, and this is {held}; load it into "
            "vmap(tx.init)(params), or pick a member with {k: v[i] for k, v in saved.items()}"
        )
    states = [state._with(tensors) for tensors in members(state._tensors, shape)]
    if found and (odd := [k for k, x in saved.items() if _front(x, len(shape)) != shape]):
        raise ValueError(f"the checkpoint's {listed(odd)} must have a value for each member")
    entries = members(saved, shape) if found else [saved] * len(states)
    first, *others = loaded = [
        load(member, own, strict=strict, quiet=i > 0)
        for i, (member, own) in enumerate(zip(states, entries, strict=True))
    ]
    if any(x._position != first._position or x._plan is not first._plan for x in others):
        raise ValueError(
            "the checkpoint's members stand at different places in their windows, or count their "
            "leaves differently, so they cannot be one batch; load them one by one"
        )
    return first._with(stacked([x._tensors for x in loaded], shape))


def _front(entry: Any, dims: int) -> tuple[int, ...]:
    return tuple(entry.shape[:dims]) if isinstance(entry, Tensor) else ()
