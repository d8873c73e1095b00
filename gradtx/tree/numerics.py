"""Small functions whose derivatives stay finite, or are chosen, and counts that do not wrap."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.layout.paths import Tree
from gradtx.layout.walk import mapped


def safe_norm(
    x: Tensor,
    min_norm: float | Tensor,
    ord: float | str | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """`max(torch.linalg.norm(x), min_norm)`, whose derivative is 0 where `min_norm` holds.

    Args:
        ord: As in `torch.linalg.norm`.
        axis: The dims to take it along. By default all.
        keepdims: Keep those dims, with a length of 1.

    >>> torch.func.grad(gx.safe_norm)(torch.zeros(2), 0.1)
    tensor([0., 0.])
    """
    small = torch.linalg.norm(x.detach(), ord, axis, keepdim=True) <= min_norm
    norm = torch.linalg.norm(torch.where(small, 1, x), ord, axis, keepdim=keepdims)
    return torch.where(small.reshape(norm.shape), min_norm, norm)


def safe_root_mean_squares(x: Tensor, min_rms: float | Tensor) -> Tensor:
    """`max(sqrt(mean(|x| ** 2)), min_rms)`, whose derivative is 0 where `min_rms` holds.

    Args:
        min_rms: A smaller RMS counts as this.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.safe_root_mean_squares(x["w"], 1.0)
    tensor(3.5355)
    """
    return safe_norm(x / math.sqrt(x.numel() or 1), min_rms)


def safe_increment(count: Tensor | int) -> Tensor:
    """`count + 1`, or `count` where its dtype holds nothing larger.

    Args:
        count: An integer or a tensor.

    >>> gx.safe_increment(torch.tensor(127, dtype=torch.int8))
    tensor(127, dtype=torch.int8)
    """
    count = torch.as_tensor(count)
    largest = (torch.finfo if count.is_floating_point() else torch.iinfo)(count.dtype).max
    return torch.where(count < largest, count + 1, largest)


safe_int32_increment = safe_increment


class _ScaleGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (scale,) = ctx.saved_tensors
        return torch.where(scale == 0, 0, grad * scale).to(grad.dtype), None


def scale_gradient(inputs: Tree, scale: float | Tensor) -> Tree:
    """The same values, whose gradients are multiplied by `scale` on their way back.

    Args:
        inputs: A tree of tensors.
        scale: The factor for their gradients.

    >>> torch.func.grad(lambda x: gx.scale_gradient(x, -0.5).sum())(torch.ones(1))
    tensor([-0.5000])
    """
    factor = scale if isinstance(scale, Tensor) else torch.tensor(scale, dtype=torch.float64)
    return mapped(
        lambda _, x: _ScaleGradient.apply(x, factor) if isinstance(x, Tensor) else x, inputs
    )
