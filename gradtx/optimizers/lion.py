"""Lion."""

from typing import Any, Literal

from torch import Tensor

from gradtx.core.hyperparams import FRACTION, Hyperparam, betas
from gradtx.core.stage import Role
from gradtx.layout.selectors import Selector
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.elementwise import RetracedRule
from gradtx.transforms.momentum import average
from gradtx.transforms.rules import Elementwise
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _lion(
    g: Tensor, mu: Tensor, *, b1: Tensor, b2: Tensor, mode: str, smooth_beta: float
) -> tuple[Tensor, Tensor]:
    x = average(mu, g, b1)
    if mode == "smooth":
        return (smooth_beta * x).tanh(), average(mu, g, b2)
    return x.sign() if mode == "hard" else x.clamp(-1, 1), average(mu, g, b2)


@factory
def scale_by_lion(
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.99,
    mu_dtype: Any = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: float = 1.0,
) -> GradientTransformation:
    """The sign of `b1 * mu + (1 - b1) * g`, where `mu` is a moving average with decay `b2`.

    The mode `"refined"` clamps to [-1, 1] instead, and `"smooth"` takes `tanh(smooth_beta * x)`.

    Args:
        b1: The weight of the momentum in the step.
        b2: The decay of the momentum.
        mode: What is taken of the mixture.
        smooth_beta: The slope of the `"smooth"` mode at 0.

    >>> tx, w = gx.scale_by_lion(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1., -1.])
    """
    if mode not in ("hard", "smooth", "refined"):
        raise ValueError(f'scale_by_lion: mode must be "hard", "smooth" or "refined", not {mode!r}')
    hyper = betas(b1, b2, FRACTION)
    # A tensor among the options has to be found again on every call.
    kind = RetracedRule if mode == "smooth" and isinstance(smooth_beta, Tensor) else Elementwise
    options = {"mode": mode, "smooth_beta": smooth_beta}
    return of_stages(
        kind(
            "scale_by_lion",
            Role.OPTIMIZER,
            _lion,
            hyper,
            options,
            {"mu": 0.0},
            storage=stored_as("mu", mu_dtype=mu_dtype),
        )
    )


@factory
def lion(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.99,
    mu_dtype: Any = None,
    weight_decay: Hyperparam = 1e-3,
    mask: Selector | None = None,
) -> GradientTransformation:
    """`scale_by_lion`, weight decay, then the learning rate.

    `u = -learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * w)`, and then `m = b2 * m +
    (1 - b2) * g`.

    Args:
        b1: The weight of the momentum in the step.
        b2: The decay of the momentum.

    >>> tx, w = gx.lion(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.8999, 1.0999])
    """
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
