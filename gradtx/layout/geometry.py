"""Which entry of a summary each element belongs to."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradtx.distributed.dtensors import whole
from gradtx.layout import slices
from gradtx.layout.layout import Layout, Leaf
from gradtx_kernels.ir import Elements

Shape = tuple[int, ...]
_LARGEST = 2**32  # Triton's kernels count a leaf's positions in 32 bits.


def geometries(layout: Layout, elements: Elements, summary: Elements) -> list[list[int]]:
    """For each leaf, a row of `Operands.geometry`, with as few dims as will do."""
    group, rows = layout.groups[elements.group], []
    for i, (leaf, shape) in enumerate(zip(group.leaves, summary.shapes or (), strict=True)):
        own = leaf.shape if elements.shapes is None else elements.shapes[i]
        if shape is None or own is None:
            rows.append([0, 0, 0, _LARGEST - 1, 0])
            continue
        if math.prod(own) >= _LARGEST:
            raise ValueError(f"{leaf.path!r} has 2**32 elements or more on this rank; split it")
        steps = [math.prod(shape[d + 1 :]) * (n != 1) for d, n in enumerate(shape)]
        order, corner = ((), ()) if elements.shapes else (leaf.order, leaf.corner)
        dims: list[int] = []
        for d in (d for d in reversed(order or range(len(own))) if own[d] > 1):
            if dims and steps[d] == dims[-2] * dims[-1]:
                dims[-2] *= own[d]
            else:
                dims += [own[d], steps[d]]
        first = group.starts[i] if elements.sliced else 0
        entry = sum(at * step for at, step in zip(corner, steps, strict=False))
        rows.append([first, entry, math.prod(shape), *(dims or [1, 0])])
    return rows


def padded(rows: Sequence[Sequence[int]], dims: int) -> np.ndarray:
    return np.array([[*row, *[1, 0] * dims][: 3 + 2 * dims] for row in rows], dtype=np.int64)


def expanded(layout: Layout, elements: Elements, i: int, summary: Tensor) -> Tensor:
    """The summary's entry for each element of leaf `i`, flat. `summary` comes in its own shape."""
    group = layout.groups[elements.group]
    if elements.shapes is not None:
        return summary.expand(elements.shapes[i] or ()).reshape(-1)
    leaf = group.leaves[i]
    flat = leaf.flat(own_piece(leaf, summary.expand(leaf.whole)))
    return slices.cut_one(group, i, flat) if elements.sliced else flat


def reduced(
    layout: Layout, elements: Elements, i: int, flat: Tensor, shape: Shape, how: str
) -> Tensor:
    """This rank's share of leaf `i`'s summary, flat. `how` is as in `Kernel.reduces`."""
    group, identity = layout.groups[elements.group], -math.inf if how == "max" else 0.0
    leaf, flat = group.leaves[i], flat * flat if how == "squares" else flat
    if not len(flat):
        return flat.new_full((math.prod(shape),), identity)
    if elements.sliced:
        after = math.prod(leaf.shape) - group.starts[i] - len(flat)
        flat = torch.nn.functional.pad(flat, (group.starts[i], after), value=identity)
    x = (
        leaf.shaped(flat.contiguous())
        if elements.shapes is None
        else flat.reshape(elements.shapes[i] or ())
    )
    if dims := [d for d, n in enumerate(shape) if n == 1]:
        x = x.amax(dims, keepdim=True) if how == "max" else x.sum(dims, keepdim=True)
    if x.shape != shape:  # The other entries are those of other ranks' pieces.
        ends = zip(leaf.corner, x.shape, shape, strict=True)
        pads = [(at, total - at - n) if total > 1 else (0, 0) for at, n, total in ends]
        x = torch.nn.functional.pad(x, [n for pair in reversed(pads) for n in pair], value=identity)
    return x.reshape(-1)


def window(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    """The index that selects the box of this shape at `corner`."""
    return tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))


def whole_of(layout: Layout, leaf: Leaf, piece: Tensor) -> Tensor:
    """All of a leaf, from the pieces that the ranks hold."""
    if not leaf.cuts:
        return whole(leaf.wrap(piece))
    values = piece.new_zeros(leaf.whole)
    values[window(leaf.corner, leaf.shape)] = piece
    layout.topology.sum_over([dim for dim, _ in leaf.cuts], [values])
    return values


def own_piece(leaf: Leaf, values: Tensor) -> Tensor:
    return values if leaf.shape == leaf.whole else values[window(leaf.corner, leaf.shape)]
