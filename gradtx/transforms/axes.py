"""Which of a weight's axes are its inputs: optax holds (in, out), and torch (out, in, ...)."""

from collections.abc import Sequence
from typing import Literal

from gradtx.layout.holders import Holder, is_stack, is_torchs
from gradtx.layout.layout import Layout, Leaf

Reading = Literal["torch", "optax"] | None


def check_layout(factory: str, layout: str | None) -> str | None:
    if layout not in (None, "torch", "optax"):
        raise ValueError(f'{factory}: layout must be "torch" or "optax", not {layout!r}')
    return layout


def torch_axes(layout: Layout, leaf: Leaf, reading: str | None) -> tuple[Sequence[int], int] | None:
    """The axes of a leaf's inputs, and that of its outputs. None if it is read as optax's.

    `reading` is the caller's `layout=`. The leaf has at least two dims.
    """
    path = next((name for name in leaf.names if is_torchs(name, reading, layout.holders)), None)
    if path is None:
        return None
    dims, holder = len(leaf.whole), layout.holders.get(path, Holder.UNKNOWN)
    if holder is Holder.TRANSPOSED:
        return [0, *range(2, dims)], 1
    if holder is Holder.UNKNOWN and dims == 2:
        _refuse_transposed(layout, leaf, path)
    return ([2], 1) if dims == 3 and is_stack(path, layout.holders) else (range(1, dims), 0)


def _refuse_transposed(layout: Layout, leaf: Leaf, path: str) -> None:
    """Raise if a weight's bias, which has an entry for each output, shows it to be (in, out)."""
    rows, columns = leaf.whole
    bias = path.removesuffix("weight") + "bias"
    shape = layout.leaves[layout.leaf_of[bias]].whole if bias in layout.leaf_of else None
    if rows != columns and (shape or (layout.frozen.get(bias) or [()])[0]) == (columns,):
        raise ValueError(
            f"{path!r} has the shape {leaf.whole} and its bias {columns} entries, so it is "
            "(in, out) as in transformers' Conv1D, and not torch's (out, in); pass "
            'layout="optax" for such weights, or give gx.Optimizer the module'
        )
