"""A kernel's steps, run one by one."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels.kernel import Step
from gradtx_kernels.norms import combine
from gradtx_kernels.torch_backend import integers
from gradtx_kernels.torch_backend.shortcuts import root


def _rounding(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).to(x.dtype)


_TESTS = ("lt", "le", "eq")
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *_TESTS)},
    **{op: getattr(torch, op) for op in ("exp", "log", "pow", "tanh", "sigmoid", "cos", "floor")},
    **{f"round_{n}": _rounding(getattr(torch, n)) for n in ("float16", "bfloat16", "float32")},
    "div": operator.truediv,
    "sqrt": root,
    "detach": Tensor.detach,
    "sum": Tensor.sum,
}


class Evaluator:
    """Computes the `wanted` steps. What depends only on the steps is looked up once."""

    def __init__(
        self, steps: Sequence[Step], wanted: Sequence[int], real: torch.dtype, device: torch.device
    ) -> None:
        self.wanted, self.real, self.device = wanted, real, device
        last_use = {arg: i for i, step in enumerate(steps) for arg in step.args}
        last_use |= dict.fromkeys(wanted, len(steps))
        self.code = [
            (step, self._taking_numbers(step, steps), step.args, dead)
            for i, step in enumerate(steps)
            for dead in [[arg for arg in step.args if last_use[arg] == i]]
        ]

    def __call__(self, load: Callable[[Step], Any], lengths: Sequence[int] = ()) -> list[Tensor]:
        """The `wanted` values. `load` gives the value of a step that has no operands.

        `lengths` are those of the leaves that lie end to end in each value, if there are several.
        """
        values: list[Any] = []
        operand = values.__getitem__
        for step, function, args, dead in self.code:
            if function:
                values.append(function(*map(operand, args)))
            else:
                values.append(integers.span_max(values[args[0]], lengths) if args else load(step))
            for arg in dead:
                values[arg] = None
        return [self._number(values[i]) for i in self.wanted]

    def _number(self, x: Tensor) -> Tensor:
        """`x` as a real tensor. Comparisons stay bool until a number is needed."""
        return x.to(self.real) if x.dtype is torch.bool else x

    def _taking_numbers(self, step: Step, steps: Sequence[Step]) -> Callable[..., Tensor] | None:
        number, function = self._number, self._function(step)
        if step.op == "where":
            return lambda test, a, b: torch.where(test.bool(), number(a), number(b))
        if function and any(steps[arg].op in _TESTS for arg in step.args):
            return lambda *args: function(*map(number, args))
        return function

    def _function(self, step: Step) -> Callable[..., Tensor] | None:
        op, attr = step.op, step.attr
        if op == "constant":
            return partial(torch.full, (), float(attr), dtype=self.real, device=self.device)
        if op == "norm":
            return lambda x: combine(x, attr)
        if op == "shortcut":
            return attr
        if function := integers.FUNCTIONS.get(op):
            if op in ("from_bits", "number"):
                return lambda x: function(x).to(self.real)
            return function if attr is None else lambda *args: function(*args, attr)
        return _FUNCTIONS.get(op) if step.args else None
