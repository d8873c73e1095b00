"""Rprop."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import BOUND, NON_NEGATIVE, Hyperparam, check_number
from gradtx.core.stage import PerElement
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale


def _rprop(
    g: Tensor, size: Tensor, last: Tensor, *,
    eta_minus: Tensor, eta_plus: Tensor, min_step_size: Tensor, max_step_size: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    agreement = g.sign() * last
    flipped = agreement < 0
    resized = (size * torch.where(flipped, eta_minus, eta_plus)).clamp(min_step_size, max_step_size)
    size = torch.where(agreement == 0, size, resized)
    return torch.where(flipped, 0, last), size, torch.where(flipped, 0, size * g.sign())


@factory
def scale_by_rprop(
    learning_rate: float,
    eta_minus: Hyperparam = 0.5,
    eta_plus: Hyperparam = 1.2,
    min_step_size: Hyperparam = 1e-6,
    max_step_size: Hyperparam = 50.0,
) -> GradientTransformation:
    """The sign of `g` times a size for each element, which starts at `learning_rate`.

    A size grows by `eta_plus` while the sign holds. Where it flips, the size shrinks by `eta_minus`
    and the element rests. As in optax, and unlike torch, each step is taken one call late.

    Args:
        learning_rate: Where each element's size starts.

    >>> tx, w = gx.scale_by_rprop(0.1), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 0.1000, -0.1000])
    """
    start = check_number("scale_by_rprop: learning_rate", learning_rate, NON_NEGATIVE)
    hyper = {
        "eta_minus": (eta_minus, NON_NEGATIVE.answering("etas", 0)),
        "eta_plus": (eta_plus, NON_NEGATIVE.answering("etas", 1)),
        "min_step_size": (min_step_size, NON_NEGATIVE.answering("step_sizes", 0)),
        "max_step_size": (max_step_size, BOUND.answering("step_sizes", 1)),
    }
    moments = {"step_sizes": PerElement(start, 16), "prev_updates": PerElement(0.0, 16)}
    return rule_stage("scale_by_rprop", _rprop, hyper, moments)


@factory
def rprop(
    learning_rate: float,
    eta_minus: Hyperparam = 0.5,
    eta_plus: Hyperparam = 1.2,
    min_step_size: Hyperparam = 1e-6,
    max_step_size: Hyperparam = 50.0,
) -> GradientTransformation:
    """Descent by `scale_by_rprop`, for gradients of the full batch.

    `u = -size * sign(g)`, with a size for each element that grows while the sign holds. As in
    optax, each step is taken a call late.

    Args:
        learning_rate: Where each element's size starts.

    >>> tx, w = gx.rprop(0.1), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     w, state = tx.step(torch.tensor([3.0, -4.0]), state, w)
    >>> w
    tensor([0.9000, 1.1000])
    """
    return chain(
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        scale(-1.0),
    )
