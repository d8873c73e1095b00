"""NAdam and NAdamW: Adam with Nesterov's momentum."""

from typing import Any

from gradtx.core.hyperparams import Hyperparam
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import adam, adamw
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation


@factory
def nadam(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adam` with `nesterov=True`. Unlike `torch.optim.NAdam`, it has no schedule of momentum.

    `u = -learning_rate * (b1 * m + (1 - b1) * g) / (sqrt(v) + eps)`, each term debiased.

    >>> tx, w = gx.nadam(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8526, 1.1474])
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@factory
def nadamw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparam = 1e-4,
    mask: Selector | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adamw` with `nesterov=True`.

    `u = -learning_rate * ((b1 * m + (1 - b1) * g) / (sqrt(v) + eps) + weight_decay * w)`.

    >>> tx, w = gx.nadamw(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8526, 1.1474])
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )
