"""How a leaf's units, such as its rows, lie in its memory."""

from collections.abc import Sequence

from gradtx.layout.layout import Leaf


def geometry(leaf: Leaf, axes: Sequence[int]) -> list[list[int]] | None:
    """Two (length, stride) pairs that count the units, and two that count a unit's members.

    Neighbouring dims of one kind merge. None if that leaves more than two of a kind.
    """
    dims = range(len(leaf.shape))
    within = {axis % len(dims) for axis in axes}
    runs: list[list[int]] = [[], []]
    stride, last = 1, None
    for dim in reversed(leaf.order or dims):
        if (length := leaf.shape[dim]) != 1:
            run = runs[dim in within]
            run[:] = [run[0] * length, *run[1:]] if run is last else [length, stride, *run]
            stride, last = stride * length, run
    return None if max(map(len, runs)) > 4 else [[1, 0, 1, 0, *run][-4:] for run in runs]
