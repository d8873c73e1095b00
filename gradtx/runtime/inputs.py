"""Checking a caller's gradients and parameters, and making them fit for kernels."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.distributed.dtensors import form_of, is_dtensor, local
from gradtx.layout.aliasing import first_overlap, visible
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.layout.match import Given, firsts
from gradtx.layout.ties import distinct_gradients
from gradtx_kernels.internals import any_requires_grad, lookalike_test, observed, transformed
from gradtx_kernels.tensors import PLAIN, arranged

PARAMETER, GRADIENT = "parameter", "gradient"
_REMEMBERED = 4


class Leaves(NamedTuple):
    """This rank's piece of each of `Layout.leaves`, lying in that leaf's order."""

    tensors: Sequence[Any]  # None for a missing gradient.
    dtypes: tuple[torch.dtype, ...]  # By group.
    plain: bool  # None is of a subclass, whose memory may mean anything.
    requires_grad: bool
    others: Sequence[int]  # Those that are not the very tensors of the tree.


class _Guard(NamedTuple):
    """Passes trees like one that was checked, in one native call. Only `others` need a look."""

    pick: Callable[[Sequence[Any]], Sequence[Any]]
    fits: Callable[..., bool]
    seen: Leaves


def read(layout: Layout, given: Given, what: str, params: Given | None = None) -> Leaves:
    """Tied names' gradients are summed. `params` tells which of them are a `.grad`."""
    match, eager = given.match, not (observed() or transformed())
    guards = match.guards.setdefault(what, [])
    for pick, fits, seen in guards if eager else ():
        if fits(*(tensors := pick(given.leaves))):
            if not seen.others and not match.strangers:
                return Leaves(tensors, seen.dtypes, True, seen.requires_grad, ())
            if found := _completed(layout, given, what, params, seen):
                return found
    values = firsts(layout, given, f"{what}s")
    pieces = [piece_of(layout, i, given, what, params) for i in range(len(values))]
    dtypes = tuple(
        reduce(
            torch.promote_types, {x.dtype for x in pieces[span] if x is not None} or {group.dtype}
        )
        for group, span in zip(layout.groups, layout.spans, strict=True)
    )
    for i, (piece, leaf) in enumerate(zip(pieces, layout.leaves, strict=True)):
        if piece is not None:
            piece = piece.to(dtypes[layout.group_of[i]])
            pieces[i] = arranged(piece, leaf.order) if eager else piece
    summed = set(match.shared if what != PARAMETER else ())
    others = [i for i, x in enumerate(pieces) if x is None or x is not values[i] or i in summed]
    plain = PLAIN.issuperset(type(x) for x in pieces if x is not None)
    found = Leaves(pieces, dtypes, plain, any_requires_grad(given.leaves), others)
    if eager and plain:
        odd = set(others)
        pick = picker([place for i, place in enumerate(match.first) if i not in odd])
        same = pick(given.leaves)
        fits = lookalike_test(same) if same else lambda: True
        guards[:] = [_Guard(pick, fits, found._replace(tensors=())), *guards[: _REMEMBERED - 1]]
    return found


def picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else lambda x: [x[place] for place in places]


def _completed(
    layout: Layout, given: Given, what: str, params: Given | None, seen: Leaves
) -> Leaves | None:
    """The leaves, if those that a guard leaves out are like the ones that it saw."""
    pieces, others = firsts(layout, given, f"{what}s"), []
    for i in seen.others:
        value, piece = pieces[i], piece_of(layout, i, given, what, params)
        if piece is not None:
            dtype = seen.dtypes[layout.group_of[i]]
            if type(piece) not in PLAIN or torch.promote_types(piece.dtype, dtype) != dtype:
                return None
            piece = arranged(piece.to(dtype), layout.leaves[i].order)
        pieces[i] = piece
        others += [i] if piece is None or piece is not value or i in given.match.shared else []
    if len(others) < len(seen.others):  # A guard for this tree will be quicker.
        return None
    return Leaves(pieces, seen.dtypes, True, any_requires_grad(given.leaves), others)


def piece_of(layout: Layout, i: int, given: Given, what: str, params: Given | None = None) -> Any:
    """This rank's piece of what a tree holds for the leaf `i`."""
    group, leaf = layout.groups[layout.group_of[i]], layout.leaves[i]
    leaf = replace(leaf, form=None) if given.match.local and leaf.form else leaf
    found = [given.leaves[place] for place in given.match.places[i]]
    if what == PARAMETER:
        return _parameter(group, leaf, found[0] if found else None)
    owners = [params.leaves[place] for place in params.match.places[i]] if params else []
    return _gradient(layout, group, leaf, found, owners, what)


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
    layout: Layout, group: Group, leaf: Leaf, found: list[Any], owners: list[Any], what: str
) -> Tensor | None:
    found = [value for value in found if value is not None]
    for value in found:
        _check(group, leaf, value, what)
        if _kind(value.dtype) != _kind(group.dtype):
            raise TypeError(
                f"the {what} {leaf.names[0]!r} is {value.dtype}, and its parameter is "
                f"{group.dtype}; cast it"
            )
    held = (p.grad for p in owners if isinstance(p, Tensor) and p.is_leaf)
    found = distinct_gradients(layout, leaf.names[0], found, held)
    parts = []
    for value in found:
        if value.layout != torch.strided or (leaf.form and form_of(value) != leaf.form):
            value = value.to(group.compute)  # What follows adds, and must not round.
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
    """For a held call, which need not have sent anything."""
    for leaf, grad in zip(layout.leaves, firsts(layout, grads, "gradients"), strict=True):
        if leaf.form and grad is not None and not leaf.partial:
            pairs = zip(grad.placements, leaf.form.placements, strict=False)
            if any(given.is_partial() and own.is_replicate() for given, own in pairs):
                warnings.warn(
                    f"the Partial gradient of {leaf.names[0]!r} is summed over ranks on every "
                    "call; to sum it once a window, declare it: init(mesh=..., placements="
                    "{path: {dim: Partial()}})",
                    stacklevel=5,
                )
                return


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
