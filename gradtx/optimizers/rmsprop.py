"""RMSProp and AdaGrad: dividing by the size of past gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import BELOW_ONE, EPS, FRACTION, NON_NEGATIVE, Hyperparam, check_number
from gradtx.core.stage import PerElement
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.momentum import average, debiased, quotient, trace
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import scale_by_learning_rate


def _over_root(g: Tensor, square: Tensor, eps: Tensor, eps_in_sqrt: bool) -> Tensor:
    return quotient(g, (square + eps).sqrt() if eps_in_sqrt else square.sqrt() + eps)


def _rms(
    g: Tensor, nu: Tensor, *,
    decay: Tensor, eps: Tensor, count: Tensor, eps_in_sqrt: bool, bias_correction: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    nu = average(nu, g.abs().square(), decay)
    return _over_root(
        g, debiased(nu, decay, count) if bias_correction else nu, eps, eps_in_sqrt
    ), nu


def _stddev(
    g: Tensor, mu: Tensor, nu: Tensor, *,
    decay: Tensor, eps: Tensor, count: Tensor, eps_in_sqrt: bool, bias_correction: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mu, nu = average(mu, g, decay), average(nu, g.abs().square(), decay)
    mean, square = (debiased(m, decay, count) if bias_correction else m for m in (mu, nu))
    # Rounding can take the variance of a steady gradient below zero.
    return _over_root(g, (square - mean.square()).clamp(min=0), eps, eps_in_sqrt), mu, nu


def _root_stage(
    name: str,
    rule: Callable[..., Any],
    moments: dict[str, float],
    decay: Hyperparam,
    eps: Hyperparam,
    **flags: Any,
) -> GradientTransformation:
    check_number(f"{name}: initial_scale", moments["nu"], NON_NEGATIVE)
    limit = BELOW_ONE if flags["bias_correction"] else FRACTION
    # A variance is the difference of two moments, which rounding them would wipe out.
    slots = {key: PerElement(float(x), 32 if "mu" in moments else 8) for key, x in moments.items()}
    return rule_stage(
        name,
        rule,
        limit.answering("alpha").on(decay=decay) | EPS.on(eps=eps),
        slots,
        power=2,
        **flags,
    )


@factory
def scale_by_rms(
    decay: Hyperparam = 0.9,
    eps: Hyperparam = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`g / sqrt(nu + eps)`, where `nu` is a moving average of the square of `g`.

    >>> tx, w = gx.scale_by_rms(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3.1623, -3.1623])
    """
    flags = {"eps_in_sqrt": eps_in_sqrt, "bias_correction": bias_correction}
    return _root_stage("scale_by_rms", _rms, {"nu": initial_scale}, decay, eps, **flags)


@factory
def scale_by_stddev(
    decay: Hyperparam = 0.9,
    eps: Hyperparam = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`g / sqrt(variance + eps)`, from moving averages of `g` and its square.

    >>> tx, w = gx.scale_by_stddev(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3.3333, -3.3333])
    """
    flags = {"eps_in_sqrt": eps_in_sqrt, "bias_correction": bias_correction}
    return _root_stage(
        "scale_by_stddev", _stddev, {"mu": 0.0, "nu": initial_scale}, decay, eps, **flags
    )


@factory
def rmsprop(
    learning_rate: Hyperparam,
    decay: Hyperparam = 0.9,
    eps: Hyperparam = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyperparam | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`scale_by_rms`, or `scale_by_stddev` if `centered`; the learning rate; then any momentum.

    `u = -learning_rate * g / sqrt(v + eps)`, where `v` is a moving average of `g**2`.

    Args:
        centered: Divide by the standard deviation, and not by the RMS.

    >>> tx, w = gx.rmsprop(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.6838, 1.3162])
    """
    scale_by = scale_by_stddev if centered else scale_by_rms
    return chain(
        scale_by(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        chain() if momentum is None else trace(momentum, nesterov),
    )


def _rss(g: Tensor, total: Tensor, *, eps: Tensor) -> tuple[Tensor, Tensor]:
    total = total + g.abs().square()
    return _over_root(g, total, eps, True).where(total != 0, 0), total


@factory
def scale_by_rss(
    initial_accumulator_value: float = 0.1, eps: Hyperparam = 1e-7
) -> GradientTransformation:
    """`g / sqrt(sum + eps)`, where `sum` adds up the squares of all gradients so far.

    >>> tx, w = gx.scale_by_rss(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.9945, -0.9969])
    """
    start = check_number("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
    return rule_stage("scale_by_rss", _rss, EPS.on(eps=eps), {"sum_of_squares": start}, power=2)


@factory
def adagrad(
    learning_rate: Hyperparam, initial_accumulator_value: float = 0.1, eps: Hyperparam = 1e-7
) -> GradientTransformation:
    """`scale_by_rss`, then the learning rate.

    `u = -learning_rate * g / sqrt(s + eps)`, where `s` adds up all `g**2` so far.

    >>> tx, w = gx.adagrad(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9006, 1.0997])
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)
    )
