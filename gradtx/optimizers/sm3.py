"""SM3."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.hyperparams import EPS, FRACTION, Hyperparam, betas
from gradtx.core.stage import Role, Setup, Slot
from gradtx.core.value import Value
from gradtx.transformation.chain import GradientTransformation, chain, factory, of_stages
from gradtx.transforms.leafwise import Leafwise
from gradtx.transforms.momentum import average
from gradtx.transforms.rules import refuse_complex
from gradtx.transforms.scaling import scale_by_learning_rate


def _shapes(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return {"mu": (sum(shape or (1,)),)}  # The vectors of all axes, end to end.


def _sm3(g: Tensor, mu: Tensor, *, b2: Tensor, eps: Tensor, b1: Tensor) -> tuple[Tensor, Tensor]:
    shape = g.shape or (1,)
    bounds = (x.reshape(-1, *[1] * (len(shape) - 1 - i)) for i, x in enumerate(mu.split(shape)))
    total = b2 * reduce(torch.minimum, bounds) + torch.where(b2 == 1, 1, 1 - b2) * g.square()
    peaks = [total.movedim(i, 0).reshape(n, -1).amax(1) for i, n in enumerate(shape)]
    update = g * torch.where(total == 0, torch.inf, total + eps).rsqrt()
    return update.reshape(g.shape), torch.cat(peaks).to(mu.dtype)


class SM3(Leafwise):
    """The maxima along axes run on whole leaves. The momentum `nu` is fused."""

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        refuse_complex(setup)
        return super().init(setup)

    def results(
        self, elements: list[Value], numbers: dict[str, Any], ctx: Context
    ) -> Sequence[Any]:
        (update,) = super().results(elements[:1], numbers, ctx)
        nu = average(elements[1], update, numbers["b1"])
        return nu, nu


@factory
def scale_by_sm3(
    b1: Hyperparam = 0.9, b2: Hyperparam = 1.0, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """AdaGrad that keeps only the largest sum of squares in each row and column, then momentum.

    An element's sum is the least of those that cover it. With `b2` below 1 it is a moving average.
    """
    hyper = betas(b1, b2, FRACTION) | EPS.on(eps=eps)
    return of_stages(
        SM3("scale_by_sm3", Role.OPTIMIZER, _sm3, hyper, {}, {"nu": 0.0}, _shapes, power=2)
    )


@factory
def sm3(
    learning_rate: Hyperparam, momentum: Hyperparam = 0.9, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """`scale_by_sm3`, then the learning rate."""
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
