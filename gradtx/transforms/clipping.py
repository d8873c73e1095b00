"""Clipping: by the global norm, by value, and relative to the parameters."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import (
    BOUND,
    NON_NEGATIVE,
    Hyperparam,
)
from gradtx.core.stage import (
    Role,
    Stage,
    Values,
    hyperparam,
)
from gradtx.core.value import where
from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.selectors import as_it_is_now
from gradtx.transformation.factory import factory
from gradtx.transformation.norm import check_ord
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.axes import Reading, check_layout, torch_axes
from gradtx.transforms.leafwise import leaf_rule
from gradtx.transforms.rules import rule_stage


@dataclass(frozen=True, eq=False, repr=False)
class ClipByGlobalNorm(Stage):
    factory, role, measures = "clip_by_global_norm", Role.CLIP, True
    hides = (Role.SPIKE,)

    max_norm: Any = hyperparam(BOUND)
    ord: float = 2.0

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        norm = g.norm(self.ord)
        # Both sides are selected before dividing, to keep 0/0 out of the derivative. After a
        # rejection the factor is not used, and must not carry NaN into the derivative either.
        clips = ~(norm <= self.max_norm) & g.ok
        g = replace(g, clipped=g.clipped | clips)
        return g * (where(clips, self.max_norm, 1) / where(clips, norm, 1)), state


@factory
def clip_by_global_norm(max_norm: Hyperparam, *, ord: float = 2) -> GradientTransformation:
    """Multiply by `max_norm / norm` where the norm of the whole gradient is larger.

    `ord` is any p of at least 1, or `math.inf`. There is no epsilon: a gradient within the limit
    keeps its bits. Inside a mask it measures that subset, and is not reported.

    Args:
        max_norm: The largest norm.

    >>> tx = gx.clip_by_global_norm(1.0)
    >>> tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))[0]
    tensor([0.6000, 0.8000])
    """
    return of_stages(ClipByGlobalNorm(max_norm, check_ord(ord)))


def _clip(g: Tensor, *, max_delta: Tensor) -> Tensor:
    return g.clamp(-max_delta, max_delta)


@factory
def clip(max_delta: Hyperparam) -> GradientTransformation:
    """Clamp each element to `[-max_delta, max_delta]`.

    Args:
        max_delta: The largest magnitude.

    >>> tx, w = gx.clip(3.5), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3.0000, -3.5000])
    """
    hyper, hides = BOUND.on(max_delta=max_delta), (Role.CHECK, Role.SPIKE)
    return rule_stage("clip", _clip, hyper, role=Role.CLIP, hides=hides)


def _units(trees: Layout, leaf: Leaf, axis: Any, layout: str | None) -> dict[str, Hashable]:
    """The axes along which a leaf's elements make up one unit."""
    shape, axes = leaf.whole, range(len(leaf.whole))
    if axis is not None:
        chosen = [axis] if isinstance(axis, int) else axis
        if not all(-len(shape) <= a < len(shape) for a in chosen):
            raise ValueError(
                f"adaptive_grad_clip cannot take {leaf.path!r}: it has no axis {axis}; mask it out"
            )
        return {"axes": tuple(chosen)}
    if sum(n != 1 for n in shape) <= 1:
        return {"axes": tuple(axes)}
    if found := torch_axes(trees, leaf, layout):
        return {"axes": tuple(found[0])}
    if len(shape) > 5:
        raise ValueError(
            f"adaptive_grad_clip cannot take {leaf.path!r}: it has {len(shape)} dims; pass axis="
        )
    return {"axes": (0,) if len(shape) <= 3 else tuple(axes[:-1])}


def _clip_units(
    g: Tensor, *, param: Tensor, clipping: Tensor, eps: Tensor, axes: Sequence[int], **_: Any
) -> Tensor:
    size, weights = (torch.linalg.vector_norm(x, dim=axes, keepdim=True) for x in (g, param))
    limit = clipping * weights.clamp(min=eps)
    return g * torch.where(size < limit, 1, limit / size.clamp(min=1e-6))


@factory
def adaptive_grad_clip(
    clipping: Hyperparam,
    eps: Hyperparam = 1e-3,
    axis: int | Sequence[int] | None = None,
    *,
    layout: Reading = None,
) -> GradientTransformation:
    """Clip each unit's gradient to `clipping` times the norm of its weights, or of `eps`.

    A unit is the weights of one output, or those along `axis`; a vector is one unit. With
    `layout="torch"` outputs are the first axis, as in `nn.Linear` and convolutions. With `"optax"`
    they are the last. By default the parameters of a `gx.Optimizer` and leaves named `weight` are
    torch's, and others optax's.

    Args:
        clipping: The largest ratio of a unit's gradient to its weights.
        eps: A smaller norm of weights counts as this.
        axis: The axes along which a unit lies, for all leaves.

    >>> tx, w = gx.adaptive_grad_clip(0.1), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.0849, -0.1131])
    """
    options = {"axis": as_it_is_now(axis), "layout": check_layout("adaptive_grad_clip", layout)}
    hyper, traits = NON_NEGATIVE.on(clipping=clipping, eps=eps), {"hides": (Role.SPIKE,)}
    return leaf_rule(
        "adaptive_grad_clip", _clip_units, hyper, options, Role.CLIP, reading=_units, **traits
    )
