"""A program run step by step on one leaf at a time."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels.columns import Blank, Column
from gradtx_kernels.program import Program


def _root(x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return x.sqrt()
    # The slope at 0 is infinite, and would make Adam's derivative NaN at a zero gradient.
    zero = x == 0
    return torch.where(zero, 0, torch.where(zero, 1, x).sqrt())


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq")},
    "div": operator.truediv,
    "sqrt": _root,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "round_float16": Tensor.half,
    "round_bfloat16": Tensor.bfloat16,
}


def compute(
    program: Program,
    columns: Sequence[Column | Blank],
    scalars: Sequence[Tensor],
    device: torch.device,
) -> Iterator[list[Tensor]]:
    """For each leaf, the flat values of the program's stores."""
    dtype = getattr(torch, program.dtype)
    real = dtype.to_real()
    fixed: dict[int, Tensor] = {}
    last_use = {step: len(program.steps) for step, _ in program.stores}
    for i, (op, *args) in reversed(list(enumerate(program.steps))):
        if op == "scalar":
            fixed[i] = scalars[args[0]].to(real)
        elif op == "constant":
            fixed[i] = torch.full((), float(args[0]), dtype=real, device=device)
        elif op != "read":
            last_use = dict.fromkeys(args, i) | last_use
    leaves: list[Any] = [None if isinstance(c, Blank) else c.leaves() for c in columns]

    for leaf, size in enumerate(columns[0].sizes):
        values = dict(fixed)
        for i, (op, *args) in enumerate(program.steps):
            if op == "read":
                values[i] = leaves[args[0]][leaf].reshape(size).to(dtype)
            elif i not in fixed:
                function = _FUNCTIONS.get(op) or getattr(torch.ops.aten, op.removeprefix("aten."))
                value = function(*(values[arg] for arg in args))
                values[i] = value if value.dtype in (dtype, real) else value.to(real)
                for done in {arg for arg in args if last_use[arg] == i}:
                    del values[done]
        results = []
        for step, column in program.stores:
            # A value that is only read or broadcast is not yet a tensor of its own.
            borrowed = program.steps[step][0] == "read" or values[step].ndim == 0
            results.append(values[step].expand(size).to(columns[column].dtype, copy=borrowed))
        yield results


def elementwise(program: Program, columns: Sequence[Column], scalars: Tensor) -> None:
    with torch.no_grad():
        targets = [columns[column].leaves() for _, column in program.stores]
        for leaf, values in enumerate(compute(program, columns, scalars.unbind(), scalars.device)):
            for target, value in zip(targets, values, strict=True):
                target[leaf].copy_(value.view(target[leaf].shape))
