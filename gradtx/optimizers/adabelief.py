"""AdaBelief."""

from torch import Tensor

from gradtx.core.hyperparams import EPS, NON_NEGATIVE, Hyperparam, betas
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, look_ahead, quotient
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def _belief(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    b1: Tensor, b2: Tensor, eps: Tensor, eps_root: Tensor, count: Tensor, nesterov: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mu = average(mu, g, b1)
    nu = average(nu, (g - mu).abs().square(), b2) + eps_root
    size = debiased(nu, b2, count).sqrt() + eps
    return quotient(look_ahead(g, mu, b1, count, nesterov), size), mu, nu


@factory
def scale_by_belief(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-16,
    eps_root: Hyperparam = 1e-16,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`mu / (sqrt(nu) + eps)`, where `nu` averages `(g - mu) ** 2` and gains `eps_root` a step.

    >>> tx, w = gx.scale_by_belief(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1.1111, -1.1111])
    """
    hyper = betas(b1, b2) | EPS.on(eps=eps) | NON_NEGATIVE.on(eps_root=eps_root)
    return rule_stage(
        "scale_by_belief", _belief, hyper, {"mu": 0.0, "nu": 0.0}, power=2, nesterov=nesterov
    )


@factory
def adabelief(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-16,
    eps_root: Hyperparam = 1e-16,
    weight_decay: Hyperparam | None = None,
    weight_decay_mask: Selector | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`scale_by_belief`, any weight decay, then the learning rate.

    `u = -learning_rate * (m / (sqrt(v) + eps) + weight_decay * w)`, where `v` averages `(g -
    m)**2`.

    >>> tx, w = gx.adabelief(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8889, 1.1111])
    """
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        chain() if weight_decay is None else add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
