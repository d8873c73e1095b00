"""`update` and `step`, from flattened trees to flattened trees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.places import update_dtype
from gradtx.core.chain import PARAMS
from gradtx.distributed.dtensors import DTensorForm, local
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given, firsts
from gradtx.runtime.changes import refuse_parted
from gradtx.runtime.custom_op import through_op
from gradtx.runtime.growth import watch
from gradtx.runtime.inputs import GRADIENT, PARAMETER, read, warn_of_partial
from gradtx.runtime.repeat import remember
from gradtx.runtime.request import Request, without
from gradtx.runtime.run import run
from gradtx_kernels.internals import differentiating, observed


def call(request: Request, like: Given | None) -> tuple[Sequence[Any], dict[str, Tensor]]:
    """The leaves of updates in the form of `like`, or of new parameters; and the new state."""
    layout, given = request.plan.layout, request.params
    if request.extra:
        request = request._replace(extra=without(request.extra, request.chain.ignored))
    pieces, tensors = _checked(request)
    if layout.has_dtensors and request.held:
        warn_of_partial(layout, request.grads)
    if layout.has_dtensors and pieces:
        pieces = [leaf.wrap(piece) for leaf, piece in zip(layout.leaves, pieces, strict=True)]
    if like is not None:
        return _as_updates(layout, like, pieces), tensors
    assert given is not None
    if request.donates and not request.held and (given.match.shared or layout.has_dtensors):
        _finish_donation(layout, given)
    if not pieces and not given.match.shared:
        return given.leaves, tensors
    pieces = pieces or firsts(layout, given, "parameters")
    pairs = zip(given.match.owners, given.leaves, strict=True)
    return [leaf if owner is None else pieces[owner] for owner, leaf in pairs], tensors


def _checked(request: Request) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    layout, given = request.plan.layout, request.params
    request.check()
    params = given and read(layout, given, PARAMETER)
    if given and given.match.shared:
        refuse_parted(layout, given)
    grads = read(layout, request.grads, GRADIENT, given)
    tracked = request.is_tracked(grads, params)
    if request.chain.searches:
        request = request._replace(extra={**request.extra, PARAMS: given})
    if observed() and not tracked:
        return through_op(request, grads, params)
    result = run(request, grads, params, tracked)
    if params and not tracked:
        remember(request, grads, params)
    if tracked and not (observed() or differentiating()):
        watch(request, *result)
    return result


def _zero(shape: Any, dtype: torch.dtype, device: torch.device, form: DTensorForm | None) -> Tensor:
    """One element seen in every place, so that it takes no memory."""
    zero = torch.zeros((), dtype=update_dtype(dtype), device=device).expand(shape)
    return form.wrap(zero) if form else zero


def _as_updates(layout: Layout, like: Given, values: Sequence[Tensor]) -> list[Any]:
    """One update for each position of a tree. Tied names get the same tensor."""
    values = values or [
        _zero(leaf.shape, group.dtype, group.device, leaf.form)
        for group in layout.groups
        for leaf in group.leaves
    ]
    return [
        values[owner] if owner is not None else (f := layout.frozen.get(path)) and _zero(*f)
        for owner, path in zip(like.match.owners, like.match.paths, strict=True)
    ]


@torch.no_grad()
def _finish_donation(layout: Layout, params: Given) -> None:
    """Reach what kernels cannot: tied names with their own memory, and DTensors' versions."""
    match, leaves = params.match, params.leaves
    for i in match.shared:
        for place in match.places[i][1:] if layout.leaves[i].apart else ():
            if leaves[place] is not leaves[match.first[i]]:
                local(leaves[place]).copy_(local(leaves[match.first[i]]))
    for group, span in zip(layout.groups, layout.spans, strict=True):
        if group.has_dtensors:
            torch.autograd.graph.increment_version([leaves[place] for place in match.first[span]])
