"""Lazy elementwise arithmetic. Calling a rule on `Expr`s records it instead of running it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels.columns import Column


class Expr:
    """One value for every element of every leaf.

    Operands are other expressions, Python numbers (printed into the kernel) and 0-d tensors
    (passed to it). Comparisons give 1 or 0, so that all values have one type.
    """

    __slots__ = ("args", "op")

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args = op, args

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Expr:
        return _function(func.__name__.strip("_"))(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Expr]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_function(name), self)

    def __bool__(self) -> bool:
        raise TypeError("an elementwise rule cannot branch on an element; use torch.where")

    def __add__(self, other: Operand) -> Expr:
        return Expr("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return Expr("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return Expr("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return Expr("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return Expr("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return Expr("div", other, self)

    def __pow__(self, exponent: Operand) -> Expr:
        return _power(self, exponent)

    def __rpow__(self, base: Operand) -> Expr:
        return _power(base, self)

    def __neg__(self) -> Expr:
        return Expr("neg", self)

    def __abs__(self) -> Expr:
        return Expr("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return Expr("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return Expr("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return Expr("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return Expr("le", other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return Expr("eq", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return ~Expr("eq", self, other)

    def __invert__(self) -> Expr:
        return Expr("eq", self, 0)

    def __or__(self, other: Operand) -> Expr:
        return where(self, 1, other)

    __radd__, __ror__ = __add__, __or__
    __rmul__ = __and__ = __rand__ = __mul__

    def where(self, condition: Operand, other: Operand) -> Expr:
        return where(condition, self, other)

    def rounded(self, dtype: torch.dtype) -> Expr:
        """The value that a leaf of `dtype` would hold."""
        half = {torch.float16: "round_float16", torch.bfloat16: "round_bfloat16"}
        return Expr(half[dtype], self) if dtype in half else self


Operand = Expr | Tensor | float


def read(column: Column) -> Expr:
    return Expr("read", column)


def where(condition: Operand | None, then: Operand, otherwise: Operand) -> Expr:
    """Select, so that a NaN in the other branch stays out. No condition means true."""
    if condition is None:
        return then if isinstance(then, Expr) else Expr("add", then, 0)
    return Expr("where", condition, then, otherwise)


def _power(base: Any, exponent: Operand) -> Expr:
    if isinstance(exponent, int | float) and exponent != 0:
        if exponent < 0:
            return 1 / _power(base, -exponent)
        if exponent == 0.5:
            return Expr("sqrt", base)
        if exponent in (1, 2, 3, 4):
            return base if exponent == 1 else base * _power(base, exponent - 1)
    return Expr("aten.pow", base, exponent)


# As in torch, a NaN on either side comes through.
def _maximum(a: Operand, b: Operand) -> Expr:
    return where(Expr("le", b, a), a, where(Expr("lt", a, b), b, Expr("add", a, b)))


def _minimum(a: Operand, b: Operand) -> Expr:
    return where(Expr("le", a, b), a, where(Expr("lt", b, a), b, Expr("add", a, b)))


def _clamp(x: Any, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda *args: Expr(op, *args)


_FUSED: dict[str, Callable[..., Expr]] = {
    **{op: _primitive(op) for op in ("add", "sub", "mul", "div", "neg", "abs", "sqrt")},
    **{op: _primitive(op) for op in ("lt", "le", "eq", "where")},
    "truediv": _primitive("div"),
    "and": _primitive("mul"),
    "or": lambda a, b: where(a, 1, b),
    "gt": lambda a, b: Expr("lt", b, a),
    "ge": lambda a, b: Expr("le", b, a),
    "ne": lambda a, b: ~Expr("eq", a, b),
    "pow": _power,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / Expr("sqrt", x),
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x * 0)),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clip": _clamp,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "zeros_like": lambda x: where(None, 0, 0),
    "ones_like": lambda x: where(None, 1, 0),
}


def _function(name: str) -> Callable[..., Expr]:
    if name in _FUSED:
        return _FUSED[name]
    packet = getattr(torch.ops.aten, name, None)
    tags = (
        [tag for one in packet.overloads() for tag in getattr(packet, one).tags] if packet else []
    )
    if torch.Tag.pointwise not in tags or name.endswith("_"):
        raise TypeError(
            f"`{name}` is not an elementwise function without side effects; write a rule that "
            "needs shapes, reductions or random numbers as a GradientTransformation"
        )
    return _primitive(f"aten.{name}")
