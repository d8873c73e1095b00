"""Rewriting steps to use fewer torch operations, each of which is a pass over memory."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx_kernels.internals import differentiated, observed, readable
from gradtx_kernels.kernel import Step
from gradtx_kernels.source import needed

Steps = tuple[tuple[Step, ...], list[int]]  # The steps, and the indices of the wanted ones.


def pruned(steps: Sequence[Step], wanted: Sequence[int]) -> Steps:
    """The steps that `wanted` depends on, renumbered."""
    places = {old: new for new, old in enumerate(needed(steps, wanted, lambda _: True))}
    kept = (steps[i] for i in places)
    renumbered = (Step(op, tuple(places[i] for i in args), *rest) for op, args, *rest in kept)
    return tuple(renumbered), [places[i] for i in wanted]


def shortened(steps: tuple[Step, ...], wanted: tuple[int, ...]) -> Steps:
    """The steps with common patterns fused into "shortcut" steps. Not for complex elements.

    A "factor" step is a scalar that may be loaded as a Python number.
    """
    done: list[Step] = []
    places: list[int] = []
    for step in steps:
        shorter = _shorter(step._replace(args=tuple(places[i] for i in step.args)), done)
        places.append(len(done))
        done.append(shorter)
    return pruned(done, [places[i] for i in wanted])


def _shorter(step: Step, done: list[Step]) -> Step:
    """A cheaper equivalent of `step`, or `step` itself. It may add operands to `done`."""

    def constant(i: int) -> float:
        return float(done[i].attr if done[i].op == "constant" else "nan")

    def factor(i: int) -> int:
        done.append(done[i]._replace(op="factor"))
        return len(done) - 1

    op, args = step.op, step.args
    for a, b in permutations(args) if op in ("add", "mul") else ():
        match op, done[a], done[b]:
            case "mul", Step("abs", (x,)), _ if a == b:
                return Step("mul", (x, x))
            case "mul", Step("neg", (x,)), Step("scalar") if (
                done[x].op == "div" and (above := done[done[x].args[0]]).attr is torch.mul
            ):
                return Step("shortcut", (*above.args, done[x].args[1], factor(b)), _scaled_ratio)
            case "mul", Step("neg", (x,)), Step("scalar"):
                return Step("shortcut", (x, factor(b)), _times_minus)
            case "mul", Step(kind), Step("scalar") if kind not in ("scalar", "constant"):
                return Step("shortcut", (a, factor(b)), torch.mul)
            case "add", Step(kind), Step("scalar") if kind not in ("scalar", "constant"):
                return Step("shortcut", (a, factor(b)), _plus)
            case "add", Step("shortcut", (x,), _Clamp() as clamp), Step("mul", (y, zero)) if (
                x == y and constant(zero) == 0
            ):
                return Step("shortcut", (x,), clamp._replace(spoils=True))
            case "add", Step("shortcut", (x, scale), torch.mul), _ if done[x].op == "mul":
                return Step("shortcut", (b, *done[x].args, scale), _plus_product)
            case "add", Step("shortcut", (x, scale), torch.mul), _:
                return Step("shortcut", (b, x, scale), _plus_times)
    match [done[i] for i in args] if op == "where" else ():
        case [Step("eq", (x, zero)), Step("constant"), _] if constant(zero) == 0 and x == args[2]:
            sums = done[x].attr is _plus and done[done[x].args[0]].op == "sqrt"
            operands = (x, done[x].args[1]) if sums else (x,)
            return Step("shortcut", operands, partial(_unless_zero, other=constant(args[1])))
        case [Step("lt", (high, raised)), _, Step("where", (below, low, x))] if (
            (high, raised) == args[1:]
            and done[below][:2] == ("lt", (x, low))
            and constant(low) <= constant(high)
        ):
            return Step("shortcut", (x,), _Clamp(constant(low), constant(high)))
    return step


def held(value: float, dtype: torch.dtype) -> float:
    """`value`, or inf if it is too large for the dtype: torch would raise rather than overflow."""
    return value * math.inf if abs(value) > torch.finfo(dtype).max else value


def _plus(x: Tensor, y: Tensor | float) -> Tensor:
    return x + y if isinstance(y, Tensor) or y else x


def _times_minus(x: Tensor, scale: Tensor | float) -> Tensor:
    return x * -scale


def _scaled_ratio(x: Tensor, first: Tensor | float, y: Tensor, scale: Tensor | float) -> Tensor:
    """`-(x * first / y) * scale`.

    A modest `first`, such as a bias correction, can join `scale` without leaving the dtype's range.
    """
    modest = isinstance(first, float) and 1 <= first <= 1e6
    return x / y * (scale * -first) if modest else x * first / y * -scale


def _plus_times(x: Tensor, y: Tensor, scale: Tensor | float) -> Tensor:
    return (
        x + y * scale if isinstance(scale, Tensor) else torch.add(x, y, alpha=held(scale, x.dtype))
    )


def _plus_product(x: Tensor, y: Tensor, z: Tensor, scale: Tensor | float) -> Tensor:
    if isinstance(scale, Tensor):
        return x + y * z * scale
    return torch.addcmul(x, y, z, value=held(scale, x.dtype))


# The functions below guard against rare values, and skip the guard if `_range` shows none: on the
# CPU a comparison and a selection cost as much as ten products, and again in backward.


def _range(x: Tensor) -> tuple[float, float]:
    """The least and greatest of `x`, or NaNs if the host cannot read it without waiting."""
    values = readable(x)
    if values is None or not values.numel() or values.is_complex():
        return math.nan, math.nan
    low, high = torch.aminmax(values.detach())
    return low.item(), high.item()


def root(x: Tensor) -> Tensor:
    """`sqrt` with the slope 0 at 0, or Adam's derivative would be NaN at a zero gradient."""
    if not (torch.is_grad_enabled() and (observed() or differentiated(x))) or _range(x)[0] > 0:
        return x.sqrt()
    nonzero = x.bool()
    return x.where(nonzero, 1).sqrt().where(nonzero, 0)


def _unless_zero(x: Tensor, least: Tensor | float = 0.0, *, other: float) -> Tensor:
    """`x` with `other` in place of its zeros. `least` is a known lower bound of `x`."""
    known = isinstance(least, float) and least >= torch.finfo(x.dtype).tiny
    return x if known or _range(x)[0] > 0 else x.where(x.bool(), held(other, x.dtype))


class _Clamp(NamedTuple):
    low: float
    high: float
    spoils: bool = False  # An inf gives NaN.

    def __call__(self, x: Tensor) -> Tensor:
        least, most = _range(x)
        if self.low <= least and most <= self.high:
            return x
        cut = x.clamp(*(held(bound, x.dtype) for bound in (self.low, self.high)))
        return cut + x * 0 if self.spoils else cut
