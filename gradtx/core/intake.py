"""Checking a caller's gradients and parameters, and turning them into columns."""

import warnings
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradtx.layout.aliasing import first_overlap, identity, visible
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.layout.match import Given, firsts
from gradtx.ranks.dtensors import form_of, is_dtensor, local
from gradtx_kernels import Leaves, observed


def parameters(layout: Layout, given: Given) -> list[Leaves]:
    """A column for each group."""
    values, columns = firsts(layout, given, "parameters"), []
    for group, span in zip(layout.groups, layout.spans, strict=True):
        column = _ready(group, values[span], "parameter")
        if column is None or column.dtype != group.dtype:
            pairs = zip(group.leaves, values[span], strict=True)
            column = Leaves([_parameter(group, leaf, value) for leaf, value in pairs])
        columns.append(column)
    return columns


def gradients(
    layout: Layout,
    given: Given,
    params: Given | None = None,
    groups: Iterable[int] | None = None,
    what: str = "gradient",
) -> list[Leaves]:
    """A column for each group. Missing gradients are zeros, and tied names are summed."""
    values, columns = firsts(layout, given, f"{what}s"), []
    for i in range(len(layout.groups)) if groups is None else groups:
        group, span = layout.groups[i], layout.spans[i]
        column = None if len(group.leaves[0].names) > 1 else _ready(group, values[span], what)
        if column is None or _kind(column.dtype) != _kind(group.dtype):
            dense = []
            for n, leaf in enumerate(group.leaves, span.start):
                found = [given.leaves[place] for place in given.match.places[n]]
                owners = [params.leaves[p] for p in params.match.places[n]] if params else []
                dense.append(_gradient(layout, group, leaf, found, owners, what))
            column = _uniform(group, dense)
        columns.append(column)
    return columns


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _ready(group: Group, values: Sequence[Any], what: str) -> Leaves | None:
    """The column, if the values need no work."""

    def fits(column: Leaves) -> bool:
        shapes = list(map(attrgetter("shape"), values))
        return shapes == group.shapes and column.device == group.device

    return None if group.has_dtensors else group.recognisers[what].column(values, fits)


def _check(group: Group, leaf: Leaf, value: Any, what: str) -> None:
    subject = f"the {what} {leaf.names[0]!r}"
    if not isinstance(value, Tensor):
        raise TypeError(f"{subject} is a {type(value).__name__}, not a tensor")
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
    _check(group, leaf, value, "parameter")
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
    if len(found) > 1 and layout.tied_grads != "sum":
        found = _distinct(layout, leaf, found, owners)
    parts = []
    for value in found:
        if value.layout != torch.strided or (leaf.form and form_of(value) != leaf.form):
            value = value.to(group.compute)  # What follows adds, and must not round.
        value = value if value.layout == torch.strided else value.to_dense()
        parts.append(leaf.form.piece_of(value) if leaf.form else value)
    if len(parts) < 2:
        return parts[0] if parts else None
    total = reduce(torch.add, parts[1:], parts[0].to(group.compute))
    if layout.tied_grads == "once":  # Copies of one gradient, as `.grad.clone()` makes.
        copies = torch.stack([(part == parts[0]).all() for part in parts[1:]]).all()
        return torch.where(copies, parts[0], total)
    return total


def _distinct(layout: Layout, leaf: Leaf, found: list[Tensor], owners: list[Any]) -> list[Tensor]:
    distinct = {identity(value): value for value in found}
    if len(distinct) < len(found) and layout.tied_grads == "auto" and not observed():
        held = [p.grad for p in owners if isinstance(p, Tensor) and p.is_leaf]
        if not any(grad is not None and identity(grad) in distinct for grad in held):
            warnings.warn(
                f"the tied names {leaf.names} hold the very same gradient, which counts once. "
                "That is right for .grad, but torch.func.grad of a tied a + b needs the sum: say "
                'which with tx.init(params, tied_grads="once") or tied_grads="sum"',
                stacklevel=2,
            )
    return list(distinct.values())


def _uniform(group: Group, values: Sequence[Tensor | None]) -> Leaves:
    dtypes = {value.dtype for value in values if value is not None} or {group.dtype}
    dtype, sizes = reduce(torch.promote_types, dtypes), group.packing.sizes
    longest = max((n for n, v in zip(sizes, values, strict=True) if v is None), default=0)
    zeros = torch.zeros(longest, dtype=dtype, device=group.device)
    pairs = zip(sizes, values, strict=True)
    return Leaves([zeros[:n] if v is None else v.to(dtype) for n, v in pairs], sizes)


def check_writable(layout: Layout, params: list[Leaves], grads: list[Leaves]) -> None:
    """Refuse a donation that would write to an element twice, or to a gradient."""
    if observed() or not all(visible(column.tensors[0]) for column in (*params, *grads)):
        return
    for group, column in zip(layout.groups, params, strict=True):
        for i in column.irregular:
            tensor = column.tensors[i]
            if any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)):
                raise ValueError(
                    f"cannot donate {group.leaves[i].names[0]!r}, an expanded view; clone it"
                )
    if pair := first_overlap(params, grads):
        count = len(layout.leaves)
        a, b = (layout.leaves[i % count].names[0] for i in pair)
        kind = "parameter" if pair[1] < count else "gradient"
        raise ValueError(
            f"cannot donate: the parameter {a!r} shares memory with the {kind} {b!r}; clone one"
        )
