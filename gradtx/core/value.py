"""Symbolic values. Arithmetic on them records a graph, as if they were tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels import ir
from gradtx_kernels.ir import Node
from gradtx_kernels.kernel import name_of


class Value:
    """One number for the tree, one for each leaf, or one for each element.

    It is one node of the graph, or a node for each of some groups of leaves. Operations take the
    groups that their operands have in common. Comparisons give 1 or 0, so all have one type.
    """

    __slots__ = ("nodes",)
    __array_ufunc__ = None  # NumPy's numbers leave the arithmetic to this class.

    def __init__(self, nodes: Node | Mapping[int, Node]) -> None:
        self.nodes = nodes

    @property
    def node(self) -> Node:
        assert isinstance(self.nodes, Node), "this value differs from group to group"
        return self.nodes

    def at(self, group: int) -> Node:
        return self.nodes if isinstance(self.nodes, Node) else self.nodes[group]

    def on(self, groups: Iterable[int]) -> dict[int, Node]:
        return {group: self.at(group) for group in groups}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        return FUSED[function_name(func)](*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in FUSED:
            raise AttributeError(name)
        return partial(FUSED[name], self)

    def __bool__(self) -> bool:
        raise TypeError("an elementwise rule cannot branch on an element; use torch.where")

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __pow__(self, exponent: Operand) -> Value:
        return _power(self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return _power(base, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~apply("eq", self, other)

    def __invert__(self) -> Value:
        return apply("eq", self, 0)

    def __and__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __or__(self, other: Operand) -> Value:
        return where(self, 1, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def where(self, condition: Operand, other: Operand) -> Value:
        return where(condition, self, other)

    def rounded(self, dtype: torch.dtype) -> Value:
        """The value, rounded to what a tensor of `dtype` would hold."""
        op = f"round_{name_of(dtype)}"
        return apply(op, self) if op in ir.POINTWISE else self


Operand = Value | Tensor | float


@dataclass(frozen=True, eq=False)
class Captured:
    """A real tensor that a rule refers to."""

    tensor: Tensor


def lift(operand: Operand) -> Value:
    """The operand as a `Value`."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Real):
        return Value(ir.constant(operand))
    if isinstance(operand, Tensor) and operand.ndim == 0:
        return Value(ir.node("captured", attr=Captured(operand)))
    raise TypeError(
        "an elementwise rule works on its arguments, numbers and 0-d tensors, "
        f"not on {type(operand).__name__} {getattr(operand, 'shape', '')}"
    )


def apply(op: str, *operands: Operand, attr: Any = None) -> Value:
    """Record a pointwise operation, on the groups that all its operands have."""
    values = list(map(lift, operands))
    grouped = [value.nodes for value in values if not isinstance(value.nodes, Node)]
    if not grouped:
        return Value(ir.pointwise(op, *(value.node for value in values), attr=attr))
    shared = [g for g in min(grouped, key=len) if all(g in nodes for nodes in grouped)]
    return Value({g: ir.pointwise(op, *(v.at(g) for v in values), attr=attr) for g in shared})


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """Select, so that a NaN in the other branch stays out."""
    return apply("where", condition, then, otherwise)


def _power(base: Any, exponent: Operand) -> Value:
    if isinstance(exponent, int | float) and abs(exponent) in (0.5, 1, 2, 3, 4):
        if exponent < 0:
            return 1 / _power(base, -exponent)
        if exponent == 0.5:
            return apply("sqrt", base)
        return lift(base) if exponent == 1 else base * _power(base, exponent - 1)
    return apply("pow", base, exponent)


# As in torch, a NaN on either side comes through.
def maximum(input: Operand, other: Operand) -> Value:
    a, b = lift(input), lift(other)
    return where(b <= a, a, where(a < b, b, a + b))


def minimum(input: Operand, other: Operand) -> Value:
    a, b = lift(input), lift(other)
    return where(a <= b, a, where(b < a, b, a + b))


def _clamp(input: Any, min: Operand | None = None, max: Operand | None = None) -> Value:
    input = input if min is None else maximum(input, min)
    return input if max is None else minimum(input, max)


def function_name(function: Any) -> str:
    """A torch function's key in `FUSED`.

    `Tensor.where` has its own, since it takes its condition second.
    """
    return "method_where" if function is Tensor.where else function.__name__.strip("_")


def _primitive(op: str) -> Callable[..., Value]:
    return lambda input, *other, **named: apply(op, input, *other, *named.values())


# The torch functions that kernels can compute, by name.
FUSED: dict[str, Callable[..., Value]] = {
    **{op: _primitive(op) for op in ir.POINTWISE},
    **dict.fromkeys(("div", "truediv", "true_divide"), _primitive("div")),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "clamp_min": lambda input, min: maximum(input, min),
    "clamp_max": lambda input, max: minimum(input, max),
    "isnan": lambda input: lift(input) != input,
    "isfinite": lambda input: lift(input) - input == 0,
    "logical_not": lambda input: ~lift(input),
    "logical_and": lambda input, other: where(input, lift(other) != 0, 0),
    "logical_or": lambda input, other: where(input, 1, lift(other) != 0),
    "clone": lift,
    "add": lambda input, other, *, alpha=1: input + lift(other) * alpha,
    "sub": lambda input, other, *, alpha=1: input - lift(other) * alpha,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + lift(value) * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + lift(value) * tensor1 / tensor2,
    "lerp": lambda input, end, weight: input + weight * (lift(end) - input),
    "where": lambda condition, input, other: where(condition, input, other),
    "method_where": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "and": _primitive("mul"),
    "or": lambda a, b: where(a, 1, b),
    "gt": lambda input, other: lift(input) > other,
    "ge": lambda input, other: lift(input) >= other,
    "ne": lambda input, other: lift(input) != other,
    "pow": lambda input, exponent: _power(input, exponent),
    "square": lambda input: input * input,
    "rsqrt": lambda input: 1 / input.sqrt(),
    "reciprocal": lambda input: 1 / input,
    "sign": lambda input: where(input > 0, 1, where(input < 0, -1, input * 0)),  # NaN stays.
    "relu": lambda input, inplace=False: where(input <= 0, 0, input),
    "maximum": maximum,
    "minimum": minimum,
    "zeros_like": lambda input: lift(0),
    "ones_like": lambda input: lift(1),
}
