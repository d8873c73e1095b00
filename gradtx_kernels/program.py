"""A program: expressions flattened to numbered steps, with no tensor and no name left in them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx_kernels.expression import Expr, Operand

# How the generated kernels spell each operation. Each back end supplies the functions.
_SPELLING = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "{} * constant(-1.0)",
    "div": "divide({}, {})",
    "abs": "absolute({})",
    "sqrt": "root({})",
    "lt": "select({} < {}, constant(1.0), constant(0.0))",
    "le": "select({} <= {}, constant(1.0), constant(0.0))",
    "eq": "select({} == {}, constant(1.0), constant(0.0))",
    "where": "select({} != constant(0.0), {}, {})",
    "round_float16": "from_float16(to_float16({}))",
    "round_bfloat16": "from_bfloat16(to_bfloat16({}))",
    "constant": "constant({})",
    "scalar": "s{}",
}


class Program(NamedTuple):
    """Plain values only: it is the key of the kernel cache, and its `repr` goes into graphs."""

    steps: tuple[tuple[Any, ...], ...]  # (operation, *earlier steps)
    stores: tuple[tuple[int, int], ...]  # (step, column)
    columns: tuple[str, ...]  # The dtype of each.
    dtype: str  # Of the arithmetic.

    @property
    def fusable(self) -> bool:
        return all(op == "read" or op in _SPELLING for op, *_ in self.steps)

    @property
    def scalars(self) -> int:
        return sum(op == "scalar" for op, *_ in self.steps)

    def lines(self, load: str, store: str) -> list[str]:
        """The body of the loop, given a back end's patterns for a load and a store."""
        lines = []
        for i, (op, *args) in enumerate(self.steps):
            if op == "read":
                value = f"cast(from_{self.columns[args[0]]}({load.format(args[0])}))"
            else:
                named = args if op in ("constant", "scalar") else [f"v{arg}" for arg in args]
                value = _SPELLING[op].format(*named).replace("(nan)", "(inf - inf)")
            lines.append(f"v{i} = {value}")
        return lines + [store.format(c, f"to_{self.columns[c]}(v{i})") for i, c in self.stores]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Lowering:
    """Flattens expressions, and collects the columns and scalars that they use."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self.columns: list[Any] = []
        self.scalars: list[Tensor] = []
        self._seen: dict[int, int] = {}

    def column(self, column: Any) -> int:
        """A column that is both read and written gets one number, and so one pointer."""
        for i, known in enumerate(self.columns):
            if known is column:
                return i
        self.columns.append(column)
        return len(self.columns) - 1

    def step(self, value: Operand) -> int:
        if id(value) in self._seen:
            return self._seen[id(value)]
        step: tuple[Any, ...]
        if isinstance(value, Expr):
            lower = self.column if value.op == "read" else self.step
            step = (value.op, *map(lower, value.args))
        elif isinstance(value, Tensor) and value.ndim == 0:
            step = ("scalar", len(self.scalars))
            self.scalars.append(value)
        elif isinstance(value, Real):
            step = ("constant", repr(float(value)))
        else:
            raise TypeError(
                "an elementwise rule works on its arguments, numbers and 0-d tensors, "
                f"not on {type(value).__name__} {getattr(value, 'shape', '')}"
            )
        self.steps.append(step)
        if step[0] != "constant":  # Python shares some numbers and not others.
            self._seen[id(value)] = len(self.steps) - 1
        return len(self.steps) - 1

    def program(self, stores: Sequence[tuple[Operand, Any]], dtype: torch.dtype) -> Program:
        placed = tuple((self.step(value), self.column(target)) for value, target in stores)
        dtypes = tuple(name_of(column.dtype) for column in self.columns)
        return Program(tuple(self.steps), placed, dtypes, name_of(dtype))
