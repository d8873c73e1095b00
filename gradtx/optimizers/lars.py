"""LARS and Fromage: each leaf's step is relative to the norm of its weights."""

from torch import Tensor

from gradtx.core.hyperparams import RATE, Hyperparam
from gradtx.layout.selectors import Selector
from gradtx.optimizers.lamb import scale_by_trust_ratio
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.masking import masked
from gradtx.transforms.momentum import trace
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


@factory
def lars(
    learning_rate: Hyperparam,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector = True,
    trust_coefficient: Hyperparam = 0.001,
    eps: Hyperparam = 0.0,
    trust_ratio_mask: Selector = True,
    momentum: Hyperparam = 0.9,
    nesterov: bool = False,
) -> GradientTransformation:
    """Weight decay, `scale_by_trust_ratio`, the learning rate, then momentum.

    `x = g + weight_decay * w`, and the momentum adds up `-learning_rate * trust_coefficient * x *
    |w| / (|x| + eps)`.

    Args:
        trust_ratio_mask: Selects the leaves whose steps follow their norms.

    >>> tx, w = gx.lars(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9999, 1.0001])
    """
    trust = scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)
    return chain(
        add_decayed_weights(weight_decay, None if weight_decay_mask is True else weight_decay_mask),
        trust if trust_ratio_mask is True else masked(trust, trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    )


def _fromage(g: Tensor, *, param: Tensor, learning_rate: Tensor) -> Tensor:
    shrink = (1 + learning_rate.square()).rsqrt()
    return (shrink - 1) * param - shrink * learning_rate * g


@factory
def fromage(learning_rate: Hyperparam, min_norm: Hyperparam = 1e-6) -> GradientTransformation:
    """Move each leaf by `learning_rate` times its norm, and divide it by `sqrt(1 + rate ** 2)`.

    >>> tx, w = gx.fromage(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9106, 1.1076])
    """
    return chain(
        scale_by_trust_ratio(min_norm),
        rule_stage("fromage", _fromage, RATE.on(learning_rate=learning_rate)),
    )
