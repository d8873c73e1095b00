"""Overwriting the caller's parameters: what forbids it, and what kernels leave undone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import local
from gradtx.layout.aliasing import first_overlap, visible
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given
from gradtx.runtime.leaves import GRADIENT, PARAMETER


def check_writable(layout: Layout, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    """Refuse a donation that would write to an element twice, or to a gradient."""
    places = [i for i, grad in enumerate(grads) if grad is not None]
    read = [grads[i] for i in places]
    if not all(map(visible, (*params, *read))):
        return
    for leaf, tensor in zip(layout.leaves, params, strict=True):
        if any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)):
            raise ValueError(f"cannot donate {leaf.names[0]!r}, an expanded view; clone it")
    if pair := first_overlap(params, read):
        count = len(params)
        a, b = (layout.leaves[i if i < count else places[i - count]].names[0] for i in pair)
        raise ValueError(
            f"cannot donate: the parameter {a!r} shares memory with the "
            f"{PARAMETER if pair[1] < count else GRADIENT} {b!r}; clone one"
        )


def finish_donation(layout: Layout, params: Given | None) -> None:
    """Copy new values to tied names with memory of their own, and bump DTensors' versions."""
    assert params
    match, leaves = params.match, params.leaves
    for i in match.shared:
        for place in match.places[i][1:] if layout.leaves[i].apart else ():
            if leaves[place] is not leaves[match.first[i]]:
                local(leaves[place]).detach().copy_(local(leaves[match.first[i]]).detach())
    for group, span in zip(layout.groups, layout.spans, strict=True):
        if group.has_dtensors:
            torch.autograd.graph.increment_version([leaves[place] for place in match.first[span]])
