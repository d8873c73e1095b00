"""SM3."""

from functools import reduce

import torch
from torch import Tensor

from gradtx.core.hyperparams import EPS, FRACTION, Hyperparam, betas
from gradtx.transformation.chain import GradientTransformation, chain, factory
from gradtx.transforms.leafwise import leaf_rule
from gradtx.transforms.momentum import average
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.starts import Moment


def _moments(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Moment]:
    """`mu` holds a vector for each axis, end to end."""
    if dtype.is_complex:
        raise TypeError(
            "scale_by_sm3 compares elements, and a leaf is complex; mask it out, or train "
            "torch.view_as_real of it"
        )
    dims = range(len(shape))
    vectors = tuple(tuple(shape[d] if d == axis else 1 for d in dims) for axis in dims) or ((),)
    return {"nu": Moment(shape), "mu": Moment((sum(shape or (1,)),), parts=vectors, whole=True)}


def _sm3(
    g: Tensor, nu: Tensor, *bounds: Tensor, b1: Tensor, b2: Tensor, eps: Tensor
) -> tuple[Tensor, ...]:
    total = b2 * reduce(torch.minimum, bounds) + torch.where(b2 == 1, 1, 1 - b2) * g.square()
    nu = average(nu, g * torch.where(total == 0, torch.inf, total + eps).rsqrt(), b1)
    # The extra dim is there for a vector, which has no other to take a maximum along.
    others = [[d for d in range(g.ndim) if d != axis] + [-1] for axis in range(len(bounds))]
    return nu, nu, *[total[..., None].amax(dims, keepdim=True).squeeze(-1) for dims in others]


@factory
def scale_by_sm3(
    b1: Hyperparam = 0.9, b2: Hyperparam = 1.0, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """AdaGrad that keeps only the largest sum of squares in each row and column, then momentum.

    An element's sum is the least of those that cover it. With `b2` below 1 it is a moving average.
    """
    hyper = betas(b1, b2, FRACTION) | EPS.on(eps=eps)
    return leaf_rule("scale_by_sm3", _sm3, hyper, describe=_moments, power=2)


@factory
def sm3(
    learning_rate: Hyperparam, momentum: Hyperparam = 0.9, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """`scale_by_sm3`, then the learning rate."""
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
