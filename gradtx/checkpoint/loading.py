"""Loading entries into a state's own memory, once they are known to fit."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint import schema
from gradtx.checkpoint.counts import restored_counts
from gradtx.checkpoint.local import check_slices, leaf_views, without_rank
from gradtx.checkpoint.matching import match
from gradtx.checkpoint.migration import migrate
from gradtx.checkpoint.narrow import converted, joined, values_of
from gradtx.checkpoint.pieces import piece_of, users_pieces
from gradtx.checkpoint.window import Window
from gradtx.core.plan import POSITION, Plan
from gradtx.core.state import Lineage, State, check_tensors
from gradtx.distributed.agreement import together
from gradtx.distributed.dtensors import copy_like, local, whole


@torch.no_grad()
def load(
    state: State,
    saved: Any,
    *,
    strict: bool = True,
    in_place: bool = False,
    collective: bool = True,
    new: Collection[str] = (),
    quiet: bool = False,
    unset: set[str] | None = None,
    optional: Collection[str] = (),
) -> State:
    """A state like this one, with the values of a portable checkpoint or of this rank's own.

    Args:
        strict: Refuse what does not fit, except that the `new` leaves may be missing. Otherwise
            it is left out, and logged unless `quiet`.
        in_place: Take over the memory of `state`, which is used up.
        collective: All ranks make this call, so they can fail together.
        unset: Keys of the state's entries. Those that get a value are taken out of it.
        optional: Names of moments that may be missing, and then start in mid-run. A leaf that
            lacks any other moment of a stage starts its count again.
    """
    topology = state._plan.layout.topology
    ranks = topology.process_group if collective else None
    with together(ranks) as stages:
        check_tensors(state._plan, state._tensors)
        saved, own = without_rank(state._plan, migrate(saved))
        small = schema.small_entries(state)
        expected = _outline(state, small, own)
        stages.share(list(expected) if topology.pipeline else [])
    with together(ranks):
        matched = match(state, joined(saved), expected, others=set().union(*stages.shared))
        found = matched.found
        if own:
            check_slices(state, matched.misfits)
        spare = {key for key in expected if _slot(key) in optional}
        if strict:
            matched.require(new, spare)
        fresh = expected.keys() - found.keys() - spare
        plan, counts = restored_counts(state._plan, found, fresh)
        entries = small | schema.leaf_starts(plan) | found | counts
        tensors, position = schema.small_tensors(state, plan, entries)
    if not strict and not quiet:
        matched.log()

    tensors |= _callbacks_tensors(state, found, own) | _memory(state, in_place)
    _fill_chunks(plan, tensors, found, own)
    _fill_batches(plan, tensors, found)
    if unset:
        unset.difference_update(found)
    loaded = State(
        state._chain, plan, {key: tensors[key] for key in plan.tensors}, position, Lineage()
    )
    if POSITION in found and not own:
        Window(loaded).share_out(loaded._tensors)
    return loaded


def _slot(key: str) -> str:
    return key.partition("/")[2].partition("/")[0]


def _outline(state: State, small: Mapping[str, Tensor], own: bool) -> schema.Outline:
    """The shape and dtype that the state expects of each entry.

    A rank's `own` checkpoint holds its slices and declared pieces; any other holds whole leaves.
    """
    outline = {key: (tuple(entry.shape), entry.dtype) for key, entry in small.items()}
    for key, leaf in () if own else users_pieces(state).items():
        outline[schema.spelled(state._plan, key)] = leaf.whole, state._tensors[key].dtype
    for key, row in () if own else state._plan.rows.items():
        outline[schema.spelled(state._plan, key)] = row.shape, row.dtype
    for key, view in leaf_views(state._plan, state._tensors).items():
        outline[key] = view.shape if own else view.leaf.whole, view.group.compute
    return outline


def _callbacks_tensors(state: State, found: Mapping[str, Tensor], own: bool) -> dict[str, Tensor]:
    pieces = {} if own else users_pieces(state)
    plan = state._plan
    tensors = {}
    for key, like in schema.own_tensors(state).items():
        if key in plan.rows:
            continue
        value = found.get(schema.spelled(plan, key), like)
        if key in pieces and value is not like:
            value = piece_of(pieces[key], value, like.device)
        tensors[key] = local(copy_like(value, like))
        tensors[key] = tensors[key].contiguous() if like.is_contiguous() else tensors[key]
    return tensors


def _memory(state: State, in_place: bool) -> dict[str, Tensor]:
    plan = state._plan
    keys = [*(key for chunks in plan.chunks for key in chunks.keys), *plan.batches]
    chunks = {key: state._tensors[key].detach() for key in keys}
    if not in_place:
        return {key: chunk.clone() for key, chunk in chunks.items()}
    state._use_up()  # So that a load that is interrupted leaves no state to use.
    return chunks


def _fill_batches(plan: Plan, tensors: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    for key, row in plan.rows.items():
        value: Any = found.get(schema.spelled(plan, key))
        # `whole` is a collective, so ranks that do not own the row call it too.
        value = row.start if value is None else whole(value).detach()
        if row.batch and value is not None:
            tensors[row.batch][row.place] = value


def _fill_chunks(
    plan: Plan, tensors: Mapping[str, Tensor], found: Mapping[str, Tensor], own: bool
) -> None:
    """Write the loaded moments leaf by leaf, so that no second copy of the state is held."""
    for key, view in leaf_views(plan, tensors).items():
        chunks, device = view.chunks, view.group.device
        if key not in found:
            if chunks.start is not None:
                start = torch.full((), chunks.start, dtype=view.group.compute, device=device)
                view.write(converted(start.expand(len(view.parts[0])), chunks, view.parts))
            continue
        values = values_of(found[key])
        if not (own and chunks.sliced):
            declared = own and view.leaf.cuts
            values = view.cut(values if declared else piece_of(view.leaf, values, device))
        view.write(converted(values.to(device), chunks, view.parts))
