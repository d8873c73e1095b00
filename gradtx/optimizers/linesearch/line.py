"""A loss along a line through the parameters, and its derivatives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Of two vectors. A complex one counts as its real and imaginary parts."""
    return torch.vdot(a, b).real if a.is_complex() else torch.dot(a, b)


def evaluate(
    function: Callable[[Tree], Any],
    params: Tree,
    leaves: Sequence[Leaf],
    weights: Sequence[Tensor],
    differentiate: bool = True,
) -> tuple[Tensor, Callable[[], list[Tensor]]]:
    """The value where `params` has these weights, and a function that gives their gradients."""
    # Even a bare value may be made of derivatives, as a physics-informed loss is.
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x.clone() if x.is_inference() else x.detach() for x in weights]
        values = by_path(params)
        for leaf, x in zip(leaves, inputs, strict=True):
            values |= dict.fromkeys(leaf.names, x.requires_grad_(differentiate))
        value = function(filled(params, values))
    if not isinstance(value, Tensor) or value.ndim or not value.is_floating_point():
        kind = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
        raise TypeError(f"value_fn must return the loss alone, as a real 0-d tensor, not {kind}")

    def gradients() -> list[Tensor]:
        with torch.inference_mode(False):
            wanted = inputs and value.requires_grad
            grads = torch.autograd.grad(value, inputs, allow_unused=True) if wanted else []
        if inputs and all(grad is None for grad in grads):
            raise ValueError(
                "the value of value_fn does not depend on the parameters that it is given; compute "
                "it from them, with torch.func.functional_call for a module, and detach nothing"
            )
        pairs = zip(grads, inputs, strict=True)
        return [torch.zeros_like(x) if grad is None else grad.to_dense() for grad, x in pairs]

    return value.detach(), gradients


class Point(NamedTuple):
    step: float
    value: float
    slope: float = math.nan
    grads: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Line:
    """`function(origin + step * direction)`, where the rest of `params` stays as it is."""

    layout: Layout
    leaves: Sequence[Leaf]
    function: Callable[[Tree], Any]
    params: Tree
    origin: Sequence[Tensor]
    direction: Sequence[Tensor]

    def point(self, step: float, value: float, grads: Sequence[Tensor]) -> Point:
        grads = [grad.to(d.dtype) for grad, d in zip(grads, self.direction, strict=True)]
        parts = (dot(a.flatten(), b.flatten()) for a, b in zip(grads, self.direction, strict=True))
        return Point(step, value, float(sum(x.to(self.layout.home) for x in parts)), grads)

    def value(self, step: float, differentiate: bool) -> tuple[float, Callable[[], list[Tensor]]]:
        layout, weights = self.layout, []
        for leaf, x, d in zip(self.leaves, self.origin, self.direction, strict=True):
            group = layout.groups[layout.group_with(leaf)]
            weights.append((x + d * step).to(group.dtype))  # Rounded as the step will be.
        value, gradients = evaluate(self.function, self.params, self.leaves, weights, differentiate)
        return float(value), gradients

    def at(self, step: float) -> Point:
        value, gradients = self.value(step, True)
        return self.point(step, value, gradients())


def excess(x: float) -> float:
    """By how much a condition `x <= 0` fails. NaN fails by any amount."""
    return math.inf if math.isnan(x) else max(x, 0.0)
