"""A scalar kernel's steps: in NumPy where the host has the operands, and otherwise in torch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.internals import observed, values_at_hand
from gradtx_kernels.kernel import Step
from gradtx_kernels.torch_backend.shortcuts import held, pruned
from gradtx_kernels.torch_backend.steps import Evaluator

Numbers = Any  # A number or a vector: NumPy's float64 if the host has it, or else a tensor.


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


class Source:
    """A tensor of numbers whose entries are read as NumPy values where that loses nothing.

    It must be on the CPU, and neither traced nor differentiated. Under `vmap`, the members must
    also agree on the entries.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.members = tensor, values_at_hand(tensor)
        self.batched = self.members is not None and self.members.ndim > tensor.ndim
        if self.batched:
            rows = self.members.reshape(-1, *tensor.shape)
            self.first, self.agreed = rows[0], (rows == rows[0]).all(0)

    def __getitem__(self, place: Any) -> Numbers:
        if self.members is None:
            return self.tensor[place]
        if not self.batched:
            return self.members[place]
        return self.first[place] if self.agreed[place].all() else self.tensor[place]

    @property
    def own(self) -> Numbers:
        """All the numbers, as the tensor if `vmap`'s members each have their own."""
        return self.tensor if self.members is None or self.batched else self.members


def as_tensor(value: Numbers, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value if (value.dtype, value.device) == (dtype, device) else value.to(device, dtype)
    if value.ndim and not observed():
        return torch.from_numpy(value).to(device, dtype, copy=True)
    if value.ndim:
        return torch.tensor(value.tolist(), dtype=dtype, device=device)
    return torch.full((), held(float(value), dtype), dtype=dtype, device=device)


class Calculator:
    """Computes the `wanted` steps: on the host as far as their operands are there."""

    def __init__(
        self, steps: Sequence[Step], wanted: Sequence[int], wide: torch.dtype, device: torch.device
    ) -> None:
        self.steps, self.wanted, self.wide, self.device = steps, wanted, wide, device
        self.start = [np.float64(x.attr) if x.op == "constant" else None for x in steps]
        self.loads = {i: x for i, x in enumerate(steps) if not x.args and x.op != "constant"}
        self.splits: dict[tuple[int, ...], Any] = {}

    def __call__(self, load: Callable[[Step], Numbers]) -> list[Numbers]:
        """The `wanted` values. `load` gives the value of a step that has no operands."""
        values: list[Numbers] = self.start.copy()
        for i, step in self.loads.items():
            values[i] = load(step)
        tensors = tuple([i for i in self.loads if isinstance(values[i], Tensor)])
        if tensors not in self.splits:
            self.splits[tensors] = self._split(tensors)
        on_host, rest, on_torch = self.splits[tensors]
        with np.errstate(all="ignore"):
            for i, function, args, length in on_host:
                x = function(*map(values.__getitem__, args))
                values[i] = x if length is None or x.ndim else np.full(length, x)
        if rest:
            found = on_torch(lambda step: as_tensor(values[step.attr], self.wide, self.device))
            for i, value in zip(rest, found, strict=True):
                values[i] = value
        return [values[i] for i in self.wanted]

    def _split(self, tensors: Sequence[int]) -> tuple[list[Any], list[int], Evaluator]:
        """Divide the steps between the host and torch, given which loads are `tensors`."""
        steps, code = self.steps, []
        on_host = {i for i, step in enumerate(steps) if not step.args}.difference(tensors)
        for i, (op, args, _, length) in enumerate(steps):
            if op in _ON_HOST and on_host.issuperset(args):
                on_host.add(i)
                code.append((i, _ON_HOST[op], args, length))
        known = on_host.union(tensors)
        rest = [i for i in self.wanted if i not in known]
        left = [Step("known", attr=i) if i in known else step for i, step in enumerate(steps)]
        return code, rest, Evaluator(*pruned(left, rest), self.wide, self.device)
