"""Clipping: by the global norm, by value, and relative to the parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.core.hyperparams import BOUND, NON_NEGATIVE, Hyperparam
from gradtx.core.measure import measure
from gradtx.core.norm import check_ord
from gradtx.core.run import Turn
from gradtx.core.stage import Stage, Trait
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx.transforms.elementwise import rule_stage
from gradtx.transforms.leafwise import leafwise, norm_over


class ClipByGlobalNorm(Stage):
    def apply(self, turn: Turn) -> None:
        ord, limit = self.settings["ord"], turn.hyper["max_norm"]
        norm = measure(turn.run, turn.lanes, ord, reported=not self.masks).norm
        # Both sides are selected before dividing, to keep 0/0 out of the derivative. After a
        # rejection the factor is not used, and must not carry NaN into the derivative either.
        clips = ~(norm <= limit)
        if turn.run.ok is not None:
            clips = clips & turn.run.ok
        turn.run.multiply(turn.lanes, torch.where(clips, limit, 1) / torch.where(clips, norm, 1))


def clip_by_global_norm(max_norm: Hyperparam, *, ord: float = 2) -> GradientTransformation:
    """Multiply by `max_norm / norm` where the norm of the whole gradient is larger.

    `ord` is any p of at least 1, or `math.inf`. There is no epsilon: a gradient within the limit
    keeps its bits. Inside a mask it measures that subset, and is not reported.

    >>> tx = gx.clip_by_global_norm(1.0)
    >>> tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))[0]
    tensor([0.6000, 0.8000])
    """
    hyper = {"max_norm": (max_norm, BOUND)}
    return of_stages(
        ClipByGlobalNorm("clip_by_global_norm", hyper, traits=Trait.CLIP, ord=check_ord(ord))
    )


def _clip(g: Tensor, *, max_delta: Tensor) -> Tensor:
    return g.clamp(-max_delta, max_delta)


def clip(max_delta: Hyperparam) -> GradientTransformation:
    """Clamp each element to `[-max_delta, max_delta]`. It hides inf from a later check."""
    return rule_stage("clip", _clip, {"max_delta": (max_delta, BOUND)}, traits=Trait.CLIP)


def _unit_axes(shape: Sequence[int], axis: int | Sequence[int] | None) -> Sequence[int]:
    if axis is not None:
        axes = [axis] if isinstance(axis, int) else axis
        if not all(-len(shape) <= a < len(shape) for a in axes):
            raise ValueError(f"it has no axis {axis}; mask it out")
        return axes
    if sum(n != 1 for n in shape) <= 1:
        return range(len(shape))
    if len(shape) > 5:
        raise ValueError(f"it has {len(shape)} dims; pass axis=")
    return [0] if len(shape) <= 3 else range(len(shape) - 1)


def _clip_units(
    g: Tensor, *, param: Tensor, clipping: Tensor, eps: Tensor, axis: int | Sequence[int] | None
) -> Tensor:
    axes = _unit_axes(g.shape, axis)
    norm, limit = norm_over(g, axes), clipping * norm_over(param, axes).maximum(eps)
    return g * torch.where(norm < limit, 1, limit / norm.clamp(min=1e-6)).to(g.dtype)


def adaptive_grad_clip(
    clipping: Hyperparam, eps: Hyperparam = 1e-3, axis: int | Sequence[int] | None = None
) -> GradientTransformation:
    """Clip each unit's gradient to `clipping` times the norm of its weights, or of `eps`.

    By default a unit is what it is in optax, whose weights are (in, out). For torch's (out, in)
    matrices pass `axis=1`, under a mask that selects them.
    """
    hyper = {"clipping": (clipping, NON_NEGATIVE), "eps": (eps, NON_NEGATIVE)}
    return leafwise(
        "adaptive_grad_clip", _clip_units, hyper, traits=Trait.CLIP, admit=_unit_axes, axis=axis
    )
