"""`state_dict` and `load_state_dict`: checkpoints that do not depend on chunks or on ranks."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint import schema
from gradtx.checkpoint.batches import load_batch, saved_shape, stacked
from gradtx.checkpoint.counts import leaf_counts
from gradtx.checkpoint.folders import for_folders
from gradtx.checkpoint.loading import load
from gradtx.checkpoint.local import OWNER, mark_of
from gradtx.checkpoint.narrow import pieces_of, ragged_pieces
from gradtx.checkpoint.pieces import (
    entry_of,
    local_parts,
    owned_entries,
    unreduced_trees,
    users_pieces,
)
from gradtx.checkpoint.window import Window
from gradtx.core.members import batch_shape, members
from gradtx.core.plan import OVERRIDES
from gradtx.core.state import State, check_tensors, optimizer_of, usable
from gradtx.distributed.agreement import gather, together
from gradtx.distributed.dtensors import whole


@torch.no_grad()
def state_dict(state: State, *, full: bool = False) -> dict[str, Tensor]:
    """A copy of the state as a flat dict of tensors, keyed by stage name and leaf path.

    On several ranks it is collective, and sharded entries are DTensors for
    `torch.distributed.checkpoint`. `full=True` gathers plain tensors, from all pipeline stages.
    It also takes a `gx.Optimizer`, or a batch of states, whose dims come first in every entry.

    Args:
        full: Gather plain tensors, from all ranks and pipeline stages.

    >>> saved = gx.state_dict(gx.adam(1e-3).init({"w": torch.zeros(2)}))
    >>> [key for key in saved if key.startswith("scale_by_adam")]
    ['scale_by_adam/mu/w', 'scale_by_adam/nu/w', 'scale_by_adam/count']
    """
    groups: dict[str, Tensor] = {}
    if (optimizer := optimizer_of(state)) is not None:
        state, groups = optimizer._for_saving()
    plan, tensors = usable(state)._plan, state._tensors
    if shape := batch_shape(plan, tensors):
        return stacked([state_dict(state._with(x)) for x in members(tensors, shape)], shape)
    topology = plan.layout.topology
    with together(topology.process_group):
        check_tensors(plan, tensors)
        pieces = {schema.spelled(plan, key): leaf for key, leaf in users_pieces(state).items()}
    if plan.windowed:
        state = state._with(Window(state).totalled(tensors))
    saved = _owner_entry(state) | groups
    for key, entry in (schema.small_entries(state) | leaf_counts(state)).items():
        if key in pieces:
            saved[key] = entry_of(pieces[key], entry, topology, spread=False, full=full)
        else:
            saved[key] = (whole(entry) if full else entry).clone()
    saved |= {schema.spelled(plan, key): entry for key, entry in owned_entries(state, full)}
    ragged = ragged_pieces(state)
    for chunks in plan.chunks:
        for leaf, parts in local_parts(plan, chunks, state._tensors):
            for name, piece in pieces_of(chunks, leaf, parts, leaf.number not in ragged).items():
                entry = entry_of(*piece, topology, spread=chunks.sliced, full=full)
                saved[f"{name}/{plan.layout.saved_paths[leaf.number]}"] = entry
    if full and topology.pipeline:
        mine = {key: entry.cpu() for key, entry in saved.items()}
        for theirs in gather(topology.along([topology.pipeline]), mine):
            saved = theirs | saved
    saved = {key: saved[key] for key in sorted(saved, key=_interest)}
    return saved if full else for_folders(saved)


def _interest(key: str) -> tuple[bool, bool]:
    """A sort key for readers: the leaves' moments, the stages' numbers, then gradtx's records."""
    return key.partition("/")[0] in ("report", OVERRIDES, schema.VERSION_KEY), key.count("/") < 2


def load_state_dict(state: Any, saved: Mapping[str, Tensor], *, strict: bool = True) -> Any:
    """A new state like `state`, with a copy of the saved values.

    The checkpoint may come from another number of ranks. On several ranks it is collective. A
    mismatch names the keys and changes nothing. Stages without state may have come or gone. With
    `strict=False`, new leaves and stages keep fresh state, the rest is dropped, and the logger
    `gradtx` says which. A `gx.Optimizer` is changed in place, and returned. A batch of states
    takes the checkpoint of such a batch, or gives that of a single state to all its members.

    Args:
        saved: What `state_dict` has given.

    >>> tx, w = gx.adam(1e-3), torch.zeros(2)
    >>> _, state = tx.update(torch.ones(2), tx.init(w))
    >>> gx.report(gx.load_state_dict(tx.init(w), gx.state_dict(state))).step
    1
    """
    if (optimizer := optimizer_of(state)) is not None:
        optimizer._load(saved, strict)
        return state
    if batch_shape(usable(state)._plan, state._tensors) or saved_shape(saved):
        return load_batch(state, saved, strict)
    return load(state, saved, strict=strict)


def _owner_entry(state: State) -> dict[str, Tensor]:
    """The `OWNER` entry, if a stage's own tensors differ between data ranks. All ranks agree."""
    plan, topology = state._plan, state._plan.layout.topology
    names = unreduced_trees(state)
    if not topology.process_group or not (names or (topology.pipeline and topology.data)):
        return {}
    digest = hashlib.sha256()
    for key in (f"{name}/{key}" for name in names for key in plan.trees[name]):
        values = state._tensors[key].detach().cpu().contiguous()
        digest.update(values.view(-1).view(torch.uint8).numpy().data)
    differs = len(set(gather(topology.along(topology.data), digest.digest()))) > 1
    anywhere = any(gather(topology.process_group, differs))
    return {OWNER: mark_of(topology.process_group)} if anywhere else {}
