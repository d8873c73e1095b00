"""NovoGrad."""

from typing import Any

from gradtx.core.context import Context
from gradtx.core.grads import inverse
from gradtx.core.hyperparams import EPS, FRACTION, NON_NEGATIVE, WEIGHT_DECAY, Hyperparam, betas
from gradtx.core.stage import PerLeaf
from gradtx.core.value import Value, where
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _novograd(
    g: Value, mu: Value, nu: Value, *,
    b1: Value, b2: Value, eps: Value, eps_root: Value, weight_decay: Value,
    param: Value, count: Value, ctx: Context,
) -> tuple[Value, Value, Value]:  # fmt: skip
    decay = where(count == 1, 0, b2)
    nu = decay * nu + (1 - decay) * ctx.leaf_norms(g).square()
    mu = b1 * mu + g * inverse((nu + eps_root).sqrt() + eps) + weight_decay * param
    return mu, mu, nu


@factory
def scale_by_novograd(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.25,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    weight_decay: Hyperparam = 0.0,
    mu_dtype: Any = None,
) -> GradientTransformation:
    """`mu = b1 * mu + g / (sqrt(nu + eps_root) + eps) + weight_decay * param`.

    `nu` is one number for each leaf: a moving average of the squared norm of its gradient.

    >>> tx, w = gx.scale_by_novograd(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.6000, -0.8000])
    """
    hyper = betas(b1, b2, FRACTION) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    hyper |= WEIGHT_DECAY.on(weight_decay=weight_decay)
    return rule_stage(
        "scale_by_novograd",
        _novograd,
        hyper,
        {"mu": 0.0, "nu": PerLeaf()},
        storage=stored_as("mu", mu_dtype=mu_dtype),
    )


@factory
def novograd(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.25,
    eps: Hyperparam = 1e-6,
    eps_root: Hyperparam = 0.0,
    weight_decay: Hyperparam = 0.0,
) -> GradientTransformation:
    """`scale_by_novograd`, then the learning rate.

    `u = -learning_rate * m`, where `m = b1 * m + g / (sqrt(v) + eps) + weight_decay * w` and `v`
    averages a leaf's `|g|**2`.

    >>> tx, w = gx.novograd(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9400, 1.0800])
    """
    return chain(
        scale_by_novograd(b1, b2, eps, eps_root, weight_decay),
        scale_by_learning_rate(learning_rate),
    )
