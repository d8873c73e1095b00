"""LAMB."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import NON_NEGATIVE, Hyperparam
from gradtx.core.stage import Role
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.leafwise import leaf_rule
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def _trust(
    g: Tensor, *, param: Tensor, min_norm: Tensor, trust_coefficient: Tensor, eps: Tensor
) -> Tensor:
    step, size = g.norm().clamp_min(min_norm), param.norm().clamp_min(min_norm)
    zero = (size == 0) | (step == 0)
    return g * (torch.where(zero, 1, trust_coefficient * size) / torch.where(zero, 1, step + eps))


@factory
def scale_by_trust_ratio(
    min_norm: Hyperparam = 0.0, trust_coefficient: Hyperparam = 1.0, eps: Hyperparam = 0.0
) -> GradientTransformation:
    """Multiply each leaf by `trust_coefficient * |param| / (|g| + eps)`, unless a norm is zero.

    >>> tx, w = gx.scale_by_trust_ratio(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.8485, -1.1314])
    """
    hyper = NON_NEGATIVE.on(min_norm=min_norm, trust_coefficient=trust_coefficient, eps=eps)
    return leaf_rule("scale_by_trust_ratio", _trust, hyper, hides=(Role.SPIKE,))


@factory
def lamb(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-6,
    eps_root: Hyperparam = 0.0,
    weight_decay: Hyperparam = 0.0,
    mask: Selector | None = None,
) -> GradientTransformation:
    """AdamW with each leaf's step scaled to the norm of its weights.

    `u = -learning_rate * x * |w| / |x|`, where `x = m / (sqrt(v) + eps) + weight_decay * w`.

    >>> tx, w = gx.lamb(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
