"""From the pieces that a call has made to the leaves of the caller's tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.places import update_dtype
from gradtx.distributed.dtensors import DTensorForm
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given, firsts
from gradtx.runtime.request import Pieces


def new_params(layout: Layout, params: Given, pieces: Pieces) -> Sequence[Any]:
    """The leaves of the new parameter tree. No `pieces` means written in place or left alone."""
    match = params.match
    if not pieces and not match.shared:
        return params.leaves
    values = _wrapped(layout, pieces) if pieces else firsts(layout, params, "parameters")
    if match.in_order:
        return values
    pairs = zip(match.leaf_of, params.leaves, strict=True)
    return [leaf if i is None else values[i] for i, leaf in pairs]


def updates(layout: Layout, like: Given, pieces: Pieces) -> list[Any]:
    """The update for each position of the tree `like`. Tied names get the same tensor."""
    values = (
        _wrapped(layout, pieces)
        if pieces
        else [
            _zero(leaf.shape, group.dtype, group.device, leaf.form)
            for group in layout.groups
            for leaf in group.leaves
        ]
    )
    return [
        values[i] if i is not None else (f := layout.frozen.get(path)) and _zero(*f)
        for i, path in zip(like.match.leaf_of, like.match.paths, strict=True)
    ]


def _wrapped(layout: Layout, pieces: Pieces) -> Pieces:
    if not layout.has_dtensors:
        return pieces
    return [leaf.wrap(piece) for leaf, piece in zip(layout.leaves, pieces, strict=True)]


def _zero(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, form: DTensorForm | None
) -> Tensor:
    """Zeros of this shape, expanded from one element so that they take no memory."""
    zero = torch.zeros((), dtype=update_dtype(dtype), device=device).expand(shape)
    return form.wrap(zero) if form else zero
