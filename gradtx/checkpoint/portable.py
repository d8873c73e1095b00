"""`state_dict` and `load_state_dict`: checkpoints that do not depend on chunks or on ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.checkpoint.pieces import entry_of, local_leaves, pack_leaves, piece_of
from gradtx.checkpoint.schema import (
    check_entries,
    outline,
    own_tensors,
    small_entries,
    small_tensors,
)
from gradtx.checkpoint.window import Window
from gradtx.core.state import State, check_tensors, usable
from gradtx.distributed.agreement import gather, together
from gradtx.distributed.dtensors import copy_like, local, whole
from gradtx.layout.layout import Leaf


@torch.no_grad()
def state_dict(state: State, *, full: bool = False) -> dict[str, Tensor]:
    """A copy of the state as a flat dict of tensors, keyed by stage name and leaf path.

    On several ranks it is collective, and sharded entries are DTensors for
    `torch.distributed.checkpoint`. `full=True` gathers plain tensors, from all pipeline stages.

    >>> saved = gx.state_dict(gx.adam(1e-3).init({"w": torch.zeros(2)}))
    >>> [key for key in saved if key.startswith("scale_by_adam")]
    ['scale_by_adam/count', 'scale_by_adam/mu/w', 'scale_by_adam/nu/w']
    """
    plan, tensors = usable(state)._plan, state._tensors
    topology = plan.layout.topology
    with together(topology.process_group):
        check_tensors(plan, tensors)
        pieces = _users_pieces(state)
    if plan.windowed:
        state = state._with(Window(state).totalled(tensors))
    saved = {}
    for key, entry in small_entries(state).items():
        if key in pieces:
            saved[key] = entry_of(pieces[key], entry, topology, spread=False, full=full)
        else:
            saved[key] = (whole(entry) if full else entry).clone()
    for chunks in plan.chunks:
        for leaf, piece in local_leaves(plan, chunks, state._tensors):
            entry = entry_of(leaf, piece, topology, spread=chunks.sliced, full=full)
            saved[f"{chunks.name}/{leaf.path}"] = entry
    if full and topology.pipeline:
        mine = {key: entry.cpu() for key, entry in saved.items()}
        for theirs in gather(topology.along([topology.pipeline]), mine):
            saved = theirs | saved
    return saved


@torch.no_grad()
def load_state_dict(state: State, saved: Mapping[str, Tensor]) -> State:
    """A new state like `state`, with a copy of the saved values.

    The checkpoint may come from another number of ranks. On several ranks it is collective. A
    mismatch names the keys and changes nothing.

    >>> tx, w = gx.adam(1e-3), torch.zeros(2)
    >>> _, state = tx.update(torch.ones(2), tx.init(w))
    >>> gx.report(gx.load_state_dict(tx.init(w), gx.state_dict(state))).step
    1
    """
    plan = usable(state)._plan
    layout, topology = plan.layout, plan.layout.topology
    with together(topology.process_group) as step:
        check_tensors(plan, state._tensors)
        pieces, expected = _users_pieces(state), outline(small_entries(state))
        expected |= {key: (leaf.whole, expected[key][1]) for key, leaf in pieces.items()}
        for chunks in plan.chunks:
            group = layout.groups[chunks.group]
            expected |= {f"{chunks.name}/{x.path}": (x.whole, group.compute) for x in group.leaves}
        step.share(list(expected) if topology.pipeline else [])
    with together(topology.process_group):
        check_entries(saved, expected, frozenset().union(*step.shared))
        tensors, position = small_tensors(state, saved)

    for chunks in plan.chunks:
        group = layout.groups[chunks.group]
        leaves = [piece_of(x, saved[f"{chunks.name}/{x.path}"], group.device) for x in group.leaves]
        tensors.update(zip(chunks.keys, pack_leaves(plan, chunks, leaves), strict=True))
    for key, like in own_tensors(state).items():
        if key in pieces:
            tensors[key] = piece_of(pieces[key], saved[key], like.device).clone()
        else:
            tensors[key] = local(copy_like(saved[key], like))
    if plan.windowed:
        Window(state).share_out(tensors)
    return State(state._chain, plan, {key: tensors[key] for key in plan.tensors}, position)


def _users_pieces(state: State) -> dict[str, Leaf]:
    """The entries of users' transforms that follow a declared piece of a leaf."""
    plan, pieces = state._plan, {}
    for name, keys in plan.trees.items():
        for key in (f"{name}/{key}" for key in keys):
            leaf = plan.layout.leaf_named_by(key)
            if leaf and leaf.cuts:
                if state._tensors[key].shape != leaf.shape:
                    raise ValueError(
                        f"cannot save {key!r}: it belongs to this rank's piece of {leaf.path!r} "
                        "and has another shape, so the ranks' values cannot be joined"
                    )
                pieces[key] = leaf
    return pieces
