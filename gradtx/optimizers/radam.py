"""RAdam."""

from torch import Tensor

from gradtx.core.hyperparams import BOUND, EPS, NON_NEGATIVE, Hyperparam, betas
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, look_ahead, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate


def _radam(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, eps_root: Tensor, threshold: Tensor, count: Tensor,
    nesterov: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mu, nu = average(mu, g, b1), average(nu, g.abs().square(), b2)
    longest = 2 / (1 - b2) - 1
    length = longest - 2 * count * b2**count / (1 - b2**count)
    ratio = quotient((length - 4) * (length - 2) * longest, (longest - 4) * (longest - 2) * length)
    adapts, size = length >= threshold, (debiased(nu, b2, count) + eps_root).sqrt() + eps
    mean = look_ahead(g, mu, b1, count, nesterov) * ratio.clamp(min=0).sqrt().where(adapts, 1)
    return quotient(mean, size.where(adapts, 1)), mu, nu


@factory
def scale_by_radam(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    threshold: Hyperparam = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam times a factor that rises to 1 as `nu` comes to average more gradients.

    While it averages fewer than `threshold`, the update is the debiased `mu` alone.

    >>> tx, w = gx.scale_by_radam(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -4.])
    """
    hyper = betas(b1, b2) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    hyper |= BOUND.on(threshold=threshold)
    return rule_stage(
        "scale_by_radam", _radam, hyper, {"mu": 0.0, "nu": 0.0}, power=2, nesterov=nesterov
    )


@factory
def radam(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    threshold: Hyperparam = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`scale_by_radam`, then the learning rate. Its first steps are those of SGD with momentum.

    Later ones are `u = -learning_rate * r * m / (sqrt(v) + eps)`, where `r` rises to 1.

    >>> tx = gx.radam(0.1)
    >>> tx.update(torch.tensor([3.0]), tx.init(torch.zeros(1)))[0]
    tensor([-0.3000])
    """
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )
