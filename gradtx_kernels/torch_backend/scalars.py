"""A scalar kernel's steps. What is at hand on the host is computed there, without torch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.internals import values_at_hand
from gradtx_kernels.kernel import Step
from gradtx_kernels.torch_backend.shortcuts import held, pruned
from gradtx_kernels.torch_backend.steps import evaluate

Numbers = Any  # A number or a vector: a tensor, or NumPy's float64 if it is at hand.


def _compared(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: test(a, b).astype(np.float64)


_ON_HOST: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{op: _compared(getattr(operator, op)) for op in ("lt", "le", "eq")},
    **{op: getattr(np, op) for op in ("sqrt", "exp", "log", "cos", "floor")},
    "div": operator.truediv,
    "where": lambda test, a, b: np.where(test, a, b) if test.ndim else a if test else b,
    "detach": operator.pos,
}


def at_hand(tensor: Tensor) -> Numbers:
    """Its values if they are all there is to it, and otherwise the tensor."""
    values = values_at_hand(tensor)
    return tensor if values is None else np.float64(values)


def as_tensor(value: Numbers, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value if (value.dtype, value.device) == (dtype, device) else value.to(device, dtype)
    if value.ndim:
        return torch.tensor(value.tolist(), dtype=dtype, device=device)
    return torch.full((), held(float(value), dtype), dtype=dtype, device=device)


def compute(
    steps: Sequence[Step],
    wanted: Sequence[int],
    load: Callable[[Step], Numbers],
    wide: torch.dtype,
    device: torch.device,
) -> list[Numbers]:
    """The values of the `wanted` steps. `load` gives those that have no operands."""
    known: dict[int, Numbers] = {}
    on_host: set[int] = set()
    with np.errstate(all="ignore"):
        for i, (op, args, attr, length) in enumerate(steps):
            if not args:
                known[i] = np.float64(attr) if op == "constant" else load(steps[i])
            elif op in _ON_HOST and on_host.issuperset(args):
                value = _ON_HOST[op](*map(known.get, args))
                known[i] = value if length is None or value.ndim else np.full(length, value)
            if i in known and not isinstance(known[i], Tensor):
                on_host.add(i)
    if rest := [i for i in wanted if i not in known]:
        left = [Step("known", attr=i) if i in known else step for i, step in enumerate(steps)]
        values = evaluate(
            *pruned(left, rest), lambda x: as_tensor(known[x.attr], wide, device), wide, device
        )
        known.update(zip(rest, values, strict=True))
    return [known[i] for i in wanted]
