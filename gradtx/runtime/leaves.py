"""Checking a caller's gradients and parameters, and making them fit for kernels."""

import warnings
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.distributed.dtensors import form_of, is_dtensor, local
from gradtx.internals import local_pieces
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.layout.match import Given, firsts
from gradtx.layout.ties import distinct_gradients
from gradtx_kernels.internals import observed, transformed
from gradtx_kernels.tensors import arranged

PARAMETER, GRADIENT = "parameter", "gradient"


class Checked(NamedTuple):
    """A tree that has been checked in full."""

    # This rank's piece of each leaf, in that leaf's memory order. None if missing.
    pieces: list[Any]
    dtypes: tuple[torch.dtype, ...]  # By group.
    odd: list[int]  # The leaves that had to be converted, added up or redistributed.


def read(layout: Layout, given: Given, what: str, params: Given | None = None) -> Checked:
    """Check a tree in full, and convert its leaves for kernels.

    Tied names' gradients are summed. `params` tells which of them are a `.grad`.
    """
    values = local_pieces(firsts(layout, given, f"{what}s"))
    pieces = [piece_of(layout, i, given, what, params) for i in range(len(values))]
    dtypes = tuple(
        reduce(
            torch.promote_types, {x.dtype for x in pieces[span] if x is not None} or {group.dtype}
        )
        for group, span in zip(layout.groups, layout.spans, strict=True)
    )
    eager = not (observed() or transformed())  # A traced tensor has no memory to arrange.
    for i, (piece, leaf) in enumerate(zip(pieces, layout.leaves, strict=True)):
        if piece is not None:
            piece = piece.to(dtypes[layout.group_of[i]])
            pieces[i] = arranged(piece, leaf.order) if eager else piece
    summed = set(given.match.shared if what != PARAMETER else ())
    odd = [i for i, x in enumerate(pieces) if x is not values[i] or i in summed]
    return Checked(pieces, dtypes, odd)


def piece_of(layout: Layout, i: int, given: Given, what: str, params: Given | None = None) -> Any:
    """This rank's piece of what a tree holds for the leaf `i`."""
    group, leaf = layout.groups[layout.group_of[i]], layout.leaves[i]
    leaf = replace(leaf, form=None) if given.match.local and leaf.form else leaf
    found = [given.leaves[place] for place in given.match.places[i]]
    if what == PARAMETER:
        return _parameter(group, leaf, found[0] if found else None)
    weights = [params.leaves[place] for place in params.match.places[i]] if params else []
    return _gradient(layout, group, leaf, found, weights, what)


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _check(group: Group, leaf: Leaf, value: Any, what: str) -> None:
    subject = f"the {what} {leaf.names[0]!r}"
    if not isinstance(value, Tensor):
        raise TypeError(f"{subject} is a {type(value).__name__}, not a tensor")
    if value.is_nested:
        raise TypeError(f"{subject} is a nested tensor; pass its parts as leaves of their own")
    if is_dtensor(value) != bool(leaf.form):
        raise TypeError(
            f"{subject} must be a {'DTensor' if leaf.form else 'plain tensor'}, as at init"
        )
    shape = leaf.whole if leaf.form else leaf.shape
    if value.shape != shape:
        raise ValueError(
            f"{subject} has the shape {tuple(value.shape)}, but init saw {shape}; nothing is "
            "broadcast, so pass that shape"
        )
    if value.device != group.device:
        raise ValueError(
            f"{subject} is on {value.device}, but init saw {group.device}; move it, or init again"
        )


def _parameter(group: Group, leaf: Leaf, value: Any) -> Tensor:
    _check(group, leaf, value, PARAMETER)
    if value.dtype != group.dtype or value.layout != torch.strided or form_of(value) != leaf.form:
        raise ValueError(
            f"the parameter {leaf.names[0]!r} is {value.dtype} and was {group.dtype} at init, or "
            "its layout or placements have changed; call init again"
        )
    return local(value)


def _gradient(
    layout: Layout, group: Group, leaf: Leaf, found: list[Any], weights: list[Any], what: str
) -> Tensor | None:
    found = [value for value in found if value is not None]
    for value in found:
        _check(group, leaf, value, what)
        if _kind(value.dtype) != _kind(group.dtype):
            raise TypeError(
                f"the {what} {leaf.names[0]!r} is {value.dtype}, and its parameter is "
                f"{group.dtype}; cast it"
            )
    held = (p.grad for p in weights if isinstance(p, Tensor) and p.is_leaf)
    found = distinct_gradients(layout, leaf.names[0], found, held)
    parts = []
    for value in found:
        if value.layout != torch.strided or (leaf.form and form_of(value) != leaf.form):
            # Densifying and redistributing add values up, which must not round to half precision.
            value = value.to(group.compute)
        value = value if value.layout == torch.strided else value.to_dense()
        if leaf.form and leaf.partial and what == GRADIENT:
            parts.append(leaf.form.part_of(value, leaf.partial))
        else:
            parts.append(leaf.form.piece_of(value) if leaf.form else value)
    if len(parts) < 2:
        return parts[0] if parts else None
    total = reduce(torch.add, parts[1:], parts[0].to(group.compute))
    if layout.tied_grads == "once":  # Copies of one gradient, as `.grad.clone()` makes.
        copies = torch.stack([(part == parts[0]).all() for part in parts[1:]]).all()
        return torch.where(copies, parts[0], total)
    return total


def warn_of_partial(layout: Layout, grads: Given) -> None:
    """Warn if a held call sums a `Partial` gradient over ranks, which once a window would do."""
    for leaf, grad in zip(layout.leaves, firsts(layout, grads, "gradients"), strict=True):
        if leaf.form and grad is not None and not leaf.partial:
            pairs = zip(grad.placements, leaf.form.placements, strict=False)
            if any(given.is_partial() and own.is_replicate() for given, own in pairs):
                warnings.warn(
                    f"the Partial gradient of {leaf.names[0]!r} is summed over ranks on every "
                    "call; to sum it once a window, declare it: init(mesh=..., placements="
                    "{path: {dim: Partial()}})",
                    stacklevel=7,
                )
                return
