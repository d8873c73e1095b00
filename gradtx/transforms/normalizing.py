"""Giving the gradient a chosen norm or mean."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import FINITE, NON_NEGATIVE, Hyperparam
from gradtx.core.stage import Role, Stage, Values, hyperparam
from gradtx.core.value import where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.axes import Reading, check_layout
from gradtx.transforms.leafwise import leaf_rule


@dataclass(frozen=True, eq=False, repr=False)
class NormalizeByUpdateNorm(Stage):
    factory, role, measures = "normalize_by_update_norm", Role.OPTIMIZER, True
    hides = (Role.SPIKE,)

    scale_factor: Any = hyperparam(FINITE)
    eps: Any = hyperparam(NON_NEGATIVE)

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        unit = g * inverse(where(g.ok, g.norm() + self.eps, 0))
        return g.with_values(unit.values * self.scale_factor), state


@factory
def normalize_by_update_norm(
    scale_factor: Hyperparam = 1.0, eps: Hyperparam = 1e-6
) -> GradientTransformation:
    """Multiply by `scale_factor / (norm + eps)`, with the norm of the whole gradient.

    Args:
        scale_factor: The norm of the result.

    >>> tx = gx.normalize_by_update_norm(10.0)
    >>> tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))[0]
    tensor([6.0000, 8.0000])
    """
    return of_stages(NormalizeByUpdateNorm(scale_factor, eps))


def _by_param_norm(g: Tensor, *, param: Tensor, min_scale: Tensor) -> Tensor:
    return g * param.norm().clamp_min(min_scale)


@factory
def scale_by_param_block_norm(min_scale: Hyperparam = 1e-3) -> GradientTransformation:
    """Multiply each leaf by the norm of its parameter, or by `min_scale` if that is more.

    >>> tx, w = gx.scale_by_param_block_norm(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 4.2426, -5.6569])
    """
    return leaf_rule(
        "scale_by_param_block_norm", _by_param_norm, NON_NEGATIVE.on(min_scale=min_scale)
    )


def _centralize(g: Tensor) -> Tensor:
    return g - g.mean(tuple(range(1, g.ndim)), keepdim=True) if g.ndim > 1 else g


@factory
def centralize(*, layout: Reading = None) -> GradientTransformation:
    """Subtract from each leaf of two or more dims its mean over all dims but the first.

    That is optax's formula. On torch's (out, in, ...) weights it centers each output unit, as the
    method intends, so `layout="torch"` gives the same.

    >>> tx = gx.centralize()
    >>> tx.update(torch.tensor([[1.0, 3.0]]), tx.init(torch.zeros(1, 2)))[0]
    tensor([[-1.,  1.]])
    """
    check_layout("centralize", layout)
    return leaf_rule("centralize", _centralize, {})
