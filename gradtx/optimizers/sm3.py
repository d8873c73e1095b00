"""SM3."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import EPS, FRACTION, Hyperparam, betas
from gradtx.layout.layout import Layout, Leaf
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.leafwise import leaf_rule
from gradtx.transforms.momentum import average
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.starts import Moment


def _moments(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Moment]:
    """`mu` holds a vector for each axis, end to end."""
    dims = range(len(shape))
    vectors = tuple(tuple(shape[d] if d == axis else 1 for d in dims) for axis in dims) or ((),)
    return {"nu": Moment(shape), "mu": Moment((sum(shape or (1,)),), parts=vectors, whole=True)}


def _refuse_complex(layout: Layout, leaf: Leaf) -> dict[str, Any]:
    if layout.groups[layout.group_with(leaf)].dtype.is_complex:
        raise TypeError(
            f"scale_by_sm3 compares elements, and {leaf.path!r} is complex; mask it out, or train "
            "torch.view_as_real of it"
        )
    return {}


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

    >>> tx, w = gx.scale_by_sm3(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.1000, -0.1000])
    """
    hyper = betas(b1, b2, FRACTION) | EPS.on(eps=eps)
    return leaf_rule(
        "scale_by_sm3", _sm3, hyper, describe=_moments, reading=_refuse_complex, power=2
    )


@factory
def sm3(
    learning_rate: Hyperparam, momentum: Hyperparam = 0.9, eps: Hyperparam = 1e-8
) -> GradientTransformation:
    """`scale_by_sm3`, then the learning rate.

    `u = -learning_rate * m`, where `m` averages `g / sqrt(s + eps)`, and `s` is the least of the
    sums of `g**2` that an element's row and column keep.

    >>> tx, w = gx.sm3(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9900, 1.0100])
    """
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
