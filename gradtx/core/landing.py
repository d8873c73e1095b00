"""The last pass: from the gradient in flight to updates, or to new parameters."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core.lane import Lane
from gradtx.core.run import Run
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given
from gradtx.ranks import slices
from gradtx.ranks.dtensors import DTensorForm, local
from gradtx_kernels import Blank, Column, Expr, Packed, evaluate, read, where


def _update_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def _store(run: Run, lane: Lane, value: Expr, target: Column | Blank) -> list[Tensor]:
    """Write whole leaves. Under ZeRO each rank computes its slice, and the slices are gathered."""
    group = lane.group
    team = run.plan.layout.topology.along(group.spread.reduce)
    if not (lane.sliced and team):
        return run.flush(lane, (value, target))[0].tensors
    leaves = target.allocate(group.device) if isinstance(target, Blank) else target
    if team.spells_out(
        group.device, sum(leaves.sizes) * leaves.dtype.itemsize // len(leaves.sizes)
    ):
        # Large leaves on gloo: sending each piece where it lies saves two passes.
        pieces = lane.param_pieces if leaves is lane.params else slices.Pieces(group, leaves)
        run.flush(lane, (value, pieces.mine))
        pieces.share(team)
        return leaves.tensors
    (mine,) = run.flush(lane, (value, Blank(group.slice, target.dtype, team.buffers.take)))
    for wave in group.waves:
        chunks = Packed(team.all_gather(mine.tensors[wave.chunks]), wave.packing)
        evaluate([(read(chunks), wave.of(leaves))], group.compute, group.device)
    return leaves.tensors


def new_params(run: Run, lane: Lane) -> list[Tensor]:
    assert lane.params is not None and lane.updated is not None
    value = where(run.gate, lane.updated, run.raw_param(lane))
    target = lane.params if run.in_place else Blank(lane.params, lane.group.dtype)
    return _store(run, lane, value, target)


def updates(run: Run, lane: Lane) -> list[Tensor]:
    group, value = lane.group, run.value(lane)
    if lane.master is not None and lane.updated is not None:
        value = lane.updated.rounded(group.dtype) - run.raw_param(lane)
    target = Blank(lane.params or group.shapes, _update_dtype(group.dtype))
    return _store(run, lane, where(run.gate, value, 0), target)


def wrapped(layout: Layout, pieces: list[Tensor]) -> list[Tensor]:
    """Local pieces as what their parameters are."""
    if not any(group.has_dtensors for group in layout.groups):
        return pieces
    pairs = zip(layout.leaves, pieces, strict=True)
    return [leaf.wrap(piece) for leaf, piece in pairs]


def _zero(shape: Any, dtype: torch.dtype, device: torch.device, form: DTensorForm | None) -> Tensor:
    """One element seen in every place, so that it takes no memory."""
    zero = torch.zeros((), dtype=_update_dtype(dtype), device=device).expand(shape)
    return form.wrap(zero) if form else zero


def zero_updates(layout: Layout) -> list[Tensor]:
    return [
        _zero(leaf.shape, group.dtype, group.device, leaf.form)
        for group in layout.groups
        for leaf in group.leaves
    ]


def place_updates(layout: Layout, like: Given, values: list[Tensor]) -> list[Any]:
    """One update for each position of a tree. Tied names get the same tensor."""
    return [
        values[owner] if owner is not None else (f := layout.frozen.get(path)) and _zero(*f)
        for owner, path in zip(like.match.owners, like.match.paths, strict=True)
    ]


def place_params(params: Given, values: list[Tensor]) -> list[Any]:
    pairs = zip(params.match.owners, params.leaves, strict=True)
    return [given if owner is None else values[owner] for owner, given in pairs]


def finish_donation(layout: Layout, params: Given) -> None:
    """Reach what kernels cannot: tied names with their own memory, and DTensors' versions."""
    match, leaves = params.match, params.leaves
    for i in match.shared:
        for place in match.places[i][1:] if layout.leaves[i].apart else ():
            if leaves[place] is not leaves[match.first[i]]:
                local(leaves[place]).copy_(local(leaves[match.first[i]]))
    for group, span in zip(layout.groups, layout.spans, strict=True):
        if group.has_dtensors:
            torch.autograd.graph.increment_version([leaves[place] for place in match.first[span]])
