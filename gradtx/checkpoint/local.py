"""This rank's own state, by parameter, as `torch.optim` saves it: with no communication."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.checkpoint.schema import (
    check_entries,
    outline,
    own_tensors,
    small_entries,
    small_tensors,
)
from gradtx.core.state import State
from gradtx.distributed.dtensors import copy_like, local

RANK = "rank"


def views(state: State, tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """By leaf name, views of its part of each moment. ZeRO slices are flat."""
    plan = state._plan
    result: dict[str, dict[str, Tensor]] = {leaf.names[0]: {} for leaf in plan.layout.leaves}
    for chunks in plan.chunks:
        flats = chunks.packing.unpack([tensors[key] for key in chunks.keys])
        for leaf, flat in zip(plan.layout.groups[chunks.group].leaves, flats, strict=True):
            result[leaf.names[0]][chunks.name] = (
                flat if chunks.sliced else leaf.wrap(leaf.shaped(flat))
            )
    return result


def shared_entries(state: State) -> dict[str, Tensor]:
    """All that belongs to no one parameter."""
    entries, topology = small_entries(state), state._plan.layout.topology
    if topology.process_group and topology.data and (topology.scatter or state._plan.windowed):
        entries[RANK] = torch.tensor([topology.process_group.rank, topology.process_group.size])
    return entries


@torch.no_grad()
def save_local(state: State) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    by_leaf = {name: _copies(entries) for name, entries in views(state, state._tensors).items()}
    return _copies(shared_entries(state)), by_leaf


@torch.no_grad()
def load_local(
    state: State, shared: Mapping[str, Tensor], by_leaf: Mapping[str, Mapping[str, Tensor]]
) -> State:
    tensors = {
        key: torch.zeros_like(state._tensors[key]) for c in state._plan.chunks for key in c.keys
    }
    mine, targets, saved = shared_entries(state), _flat(views(state, tensors)), _flat(by_leaf)
    if RANK in mine and RANK in shared and mine[RANK].tolist() != shared[RANK].tolist():
        raise ValueError(
            "this optimizer state is that of rank {} of {}, and holds only that rank's share; "
            "save and load one file on each rank".format(*shared[RANK].tolist())
        )
    check_entries({**shared, **saved}, outline(mine | targets))
    small, position = small_tensors(state, shared)
    for key, target in targets.items():
        local(target).copy_(local(copy_like(saved[key], target)))
    tensors |= small
    tensors |= {
        key: local(copy_like(shared[key], like)) for key, like in own_tensors(state).items()
    }
    return State(state._chain, state._plan, {k: tensors[k] for k in state._plan.tensors}, position)


def _copies(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: entry.clone() for key, entry in entries.items()}


def _flat(by_leaf: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{key}/{name}": v for name, entries in by_leaf.items() for key, v in entries.items()}
