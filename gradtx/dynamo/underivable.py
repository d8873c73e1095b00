"""Refusing to differentiate a step inside a `scan` that Inductor compiles.

Inductor keeps the strides of the carry's first gradient for the whole backward loop. The gradient
of a sum has strides of 0, so all its elements would share one value. That happens outside the
loop's body, where a step can neither see it nor mend it.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("gradtx::refuse_derivative", mutates_args=())
def _refuse(grad: Tensor) -> Tensor:
    """An operator, so that it raises when backward runs, and not when it is only compiled."""
    raise RuntimeError(
        "Inductor can get derivatives through scan wrong; step in a Python loop, or compile with "
        'backend="aot_eager"'
    )


_refuse.register_fake(torch.empty_like)


class _Underivable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _refuse(grad)


def underivable_copy(x: Tensor) -> Tensor:
    return _Underivable.apply(x) if x.requires_grad else x.clone()
