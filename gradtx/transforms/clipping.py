"""Clipping: by the global norm, by value, and relative to the parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    Setup,
    Slot,
    Stage,
    Values,
    hyperparam,
)
from gradtx.core.value import maximum, where
from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.selectors import as_it_is_now
from gradtx.transformation.chain import GradientTransformation, factory, of_stages
from gradtx.transformation.norm import check_ord
from gradtx.transforms.axes import check_layout, torch_axes
from gradtx.transforms.leafwise import admit_leaves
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
        return g * (where(clips, self.max_norm, 1) / where(clips, norm, 1)), state


@factory
def clip_by_global_norm(max_norm: Hyperparam, *, ord: float = 2) -> GradientTransformation:
    """Multiply by `max_norm / norm` where the norm of the whole gradient is larger.

    `ord` is any p of at least 1, or `math.inf`. There is no epsilon: a gradient within the limit
    keeps its bits. Inside a mask it measures that subset, and is not reported.

    >>> tx = gx.clip_by_global_norm(1.0)
    >>> tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))[0]
    tensor([0.6000, 0.8000])
    """
    return of_stages(ClipByGlobalNorm(max_norm, check_ord(ord)))


def _clip(g: Tensor, *, max_delta: Tensor) -> Tensor:
    return g.clamp(-max_delta, max_delta)


@factory
def clip(max_delta: Hyperparam) -> GradientTransformation:
    """Clamp each element to `[-max_delta, max_delta]`."""
    hyper, hides = BOUND.on(max_delta=max_delta), (Role.CHECK, Role.SPIKE)
    return rule_stage("clip", _clip, hyper, role=Role.CLIP, hides=hides)


@dataclass(frozen=True, eq=False, repr=False)
class AdaptiveGradClip(Stage):
    factory, role = "adaptive_grad_clip", Role.CLIP
    hides = (Role.SPIKE,)

    clipping: Any = hyperparam(NON_NEGATIVE)
    eps: Any = hyperparam(NON_NEGATIVE)
    axis: int | Sequence[int] | None = None
    layout: str | None = None

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        admit_leaves(setup, partial(self._unit_axes, setup.layout))
        return {}

    def _unit_axes(self, layout: Layout, leaf: Leaf) -> Sequence[int]:
        shape = leaf.whole
        if self.axis is not None:
            axes = [self.axis] if isinstance(self.axis, int) else self.axis
            if not all(-len(shape) <= a < len(shape) for a in axes):
                raise ValueError(f"it has no axis {self.axis}; mask it out")
            return axes
        if sum(n != 1 for n in shape) <= 1:
            return range(len(shape))
        if found := torch_axes(layout, leaf, self.layout):
            return found[0]
        if len(shape) > 5:
            raise ValueError(f"it has {len(shape)} dims; pass axis=")
        return [0] if len(shape) <= 3 else range(len(shape) - 1)

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        axes = partial(self._unit_axes, ctx.layout)

        # In units of RMS, which unlike a norm stays in the range of its elements.
        root = ctx.per_leaf(lambda leaf: math.prod(leaf.whole[a] or 1 for a in axes(leaf)) ** 0.5)
        size, weights = (abs(ctx.unit_rms(x, axes)) for x in (g.values, ctx.params))  # As reals.
        limit = self.clipping * maximum(weights, self.eps / root)
        factor = where(size < limit, 1, limit / maximum(size, 1e-6 / root))
        return g.with_values(g.values * factor), state


@factory
def adaptive_grad_clip(
    clipping: Hyperparam,
    eps: Hyperparam = 1e-3,
    axis: int | Sequence[int] | None = None,
    *,
    layout: str | None = None,
) -> GradientTransformation:
    """Clip each unit's gradient to `clipping` times the norm of its weights, or of `eps`.

    A unit is the weights of one output, or those along `axis`; a vector is one unit. With
    `layout="torch"` outputs are the first axis, as in `nn.Linear` and convolutions. With `"optax"`
    they are the last. By default the parameters of a `gx.Optimizer` and leaves named `weight` are
    torch's, and others optax's.
    """
    layout = check_layout("adaptive_grad_clip", layout)
    return of_stages(AdaptiveGradClip(clipping, eps, as_it_is_now(axis), layout))
