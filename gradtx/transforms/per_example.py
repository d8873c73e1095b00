"""Clipping gradients that have a leading axis of examples."""

from typing import Any

import torch
from torch import Tensor

from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled
from gradtx_kernels.norms import combine, widest


def _by_example(grads: Tree) -> dict[str, Tensor]:
    leaves = {path: leaf for path, leaf in by_path(grads).items() if leaf is not None}
    lengths = {path: leaf.shape[:1] for path, leaf in leaves.items()}
    for path, length in lengths.items():
        if not length or length != next(iter(lengths.values())):
            raise ValueError(
                f"the gradient {path!r} has the shape {tuple(leaves[path].shape)}; give all leaves "
                "a leading axis of examples, of one length, as vmap(grad(loss)) does"
            )
    return leaves


def _norms(leaf: Tensor) -> Tensor:
    rows = leaf[..., None].flatten(1).abs()
    return combine(rows.to(torch.promote_types(rows.dtype, torch.float32)), 2.0)


def _clipped_sum(leaves: dict[str, Tensor], limit: Any) -> tuple[dict[str, Tensor], Tensor]:
    """The leaves' sums over clipped examples, in at least float32, and the number clipped."""
    if not leaves:
        return {}, torch.tensor(0)
    wide = widest(next(iter(leaves.values())).device)
    norms = combine(torch.stack([_norms(leaf).to(wide) for leaf in leaves.values()], -1), 2.0)
    clips = norms > limit
    factors = torch.where(clips, limit / torch.where(clips, norms, 1), 1)

    def total(leaf: Tensor) -> Tensor:
        dtype = torch.promote_types(leaf.dtype, torch.float32)
        return (leaf * factors.to(dtype).view(-1, *[1] * (leaf.ndim - 1))).sum(0)

    return {path: total(leaf) for path, leaf in leaves.items()}, clips.sum()


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Any) -> tuple[Tree, Tensor]:
    """Clip each example's gradient to this norm. Returns their sum, and how many were clipped.

    Args:
        grads: A tree whose leaves have a leading axis of examples.

    >>> gx.per_example_global_norm_clip([torch.tensor([[3.0, 4.0], [0.5, 0.0]])], 1.0)
    ([tensor([1.1000, 0.8000])], tensor(1))
    """
    sums, count = _clipped_sum(_by_example(grads), l2_norm_clip)
    return filled(grads, sums), count


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Any, uniform: bool = True
) -> tuple[Tree, Tree]:
    """Clip each example's gradient leaf by leaf. Returns their sums, and a tree of counts.

    The leaves' squared limits add up to the square of the global one: in equal parts if `uniform`,
    and otherwise in proportion to their sizes.

    Args:
        grads: A tree whose leaves have a leading axis of examples.
        global_l2_norm_clip: The largest norm of one example's whole gradient.
        uniform: Give all leaves the same limit.

    >>> gx.per_example_layer_norm_clip([torch.tensor([[3.0, 4.0], [0.0, 0.5]])], 1.0)[0]
    [tensor([0.6000, 1.3000])]
    """
    leaves = _by_example(grads)
    sizes = {path: 1 if uniform else leaf.shape[1:].numel() for path, leaf in leaves.items()}
    sums, counts, total = {}, {}, max(sum(sizes.values()), 1)
    for path, leaf in leaves.items():
        limit = global_l2_norm_clip * (sizes[path] / total) ** 0.5
        own, counts[path] = _clipped_sum({path: leaf}, limit)
        sums[path] = own[path]
    return filled(grads, sums), filled(grads, counts)
