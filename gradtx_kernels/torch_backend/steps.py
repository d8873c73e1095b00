"""A kernel's steps, run one by one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels.kernel import Step
from gradtx_kernels.norms import combine
from gradtx_kernels.torch_backend import integers
from gradtx_kernels.torch_backend.shortcuts import root


def _rounding(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).to(x.dtype)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq")},
    **{op: getattr(torch, op) for op in ("exp", "log", "pow", "tanh", "sigmoid", "cos", "floor")},
    **{f"round_{n}": _rounding(getattr(torch, n)) for n in ("float16", "bfloat16", "float32")},
    "div": operator.truediv,
    "sqrt": root,
    "detach": Tensor.detach,
    "sum": Tensor.sum,
}


def evaluate(
    steps: Sequence[Step],
    wanted: Sequence[int],
    load: Callable[[Step], Tensor],
    real: torch.dtype,
    device: torch.device,
    lengths: Sequence[int] = (),
) -> list[Tensor]:
    """The values of the `wanted` steps. `load` gives those that have no operands.

    `lengths` are those of the leaves that lie end to end in each value, if there are several.
    """
    last_use = {arg: i for i, step in enumerate(steps) for arg in step.args}
    last_use |= dict.fromkeys(wanted, len(steps))
    values: dict[int, Tensor] = {}

    def number(i: int) -> Tensor:  # Comparisons stay bool until they meet arithmetic.
        return values[i].to(real) if values[i].dtype is torch.bool else values[i]

    for i, step in enumerate(steps):
        op, args = step.op, step.args
        value: Any
        if op == "constant":
            value = torch.full((), float(step.attr), dtype=real, device=device)
        elif not args:
            value = load(step)
        elif op == "where":
            value = torch.where(values[args[0]].bool(), number(args[1]), number(args[2]))
        elif op == "norm":
            value = combine(number(args[0]), step.attr)
        elif op == "call":  # One of torch's functions that no kernel has.
            value = step.attr(*map(number, args))
        elif op == "span_max":
            value = integers.span_max(values[args[0]], lengths)
        elif op in integers.FUNCTIONS:
            value = integers.FUNCTIONS[op](
                *map(number, args), *[step.attr] * (step.attr is not None)
            )
            value = value.to(real) if op in ("from_bits", "number") else value
        else:
            value = _FUNCTIONS[op](*map(number, args))
        values[i] = value
        for arg in args:
            if last_use[arg] == i:
                values.pop(arg, None)
    return [number(i) for i in wanted]
