"""What a user's rule is traced on: values that follow torch's rules for dtypes.

A `Value` has one type, so it cannot tell `(g > 0) + (g > 1)`, an `or`, from a sum of numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.value import FUSED, Value, apply, function_name, lift, maximum, minimum, where

UNFUSED = "unfused"  # The operation of a node that no kernel has. Its `attr` is torch's name.
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "invert", "isnan", "isfinite"}
_TESTS |= {"logical_not", "logical_and", "logical_or"}
_KEEP_BOOLS = {"add", "mul", "and", "or", "max", "min", "maximum", "minimum", "clone", "detach"}
_KEEP_BOOLS |= {"zeros_like", "ones_like"}
# For functions that choose between operands, the position of the condition.
_CONDITIONS = {"where": 0, "method_where": 1, "masked_fill": 1}
_CASTS = {"float": torch.float32, "double": torch.float64, "bool": torch.bool}
_CASTS |= {"half": torch.float16, "bfloat16": torch.bfloat16, "long": torch.int64, "int": torch.int}
_FUNCTIONS: dict[str, Callable[..., Value]] = FUSED | {
    "sign": lambda input: where(lift(input) > 0, 1, where(lift(input) < 0, -1, 0)),  # NaN gives 0.
    "invert": operator.invert,
    "max": maximum,
    "min": minimum,
}


class AnyReal:
    """The dtype of elements, in a trace that serves float32 and float64 alike."""

    def __eq__(self, _: object) -> bool:
        raise TypeError("the rule depends on the dtype")

    __hash__ = None  # type: ignore[assignment]


def _operator(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    return lambda *operands: _call(name, *(operands[::-1] if reflected else operands))


class Symbol:
    """A `Value` that stands for a tensor while a rule is traced, and knows if it is a bool."""

    __slots__ = ("is_bool", "real", "value")
    __array_ufunc__ = None  # NumPy's numbers leave the arithmetic to this class.

    def __init__(self, value: Value, real: torch.dtype | AnyReal, is_bool: bool = False) -> None:
        self.value, self.real, self.is_bool = value, real, is_bool

    @property
    def dtype(self) -> Any:
        wide = self.real if self.value.node.per_element else torch.float64
        return torch.bool if self.is_bool else wide

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function_name(func), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return partial(self.to, _CASTS[name])
        return partial(_call, _admitted("method_where" if name == "where" else name), self)

    def __bool__(self) -> bool:
        return bool(self.value)

    def to(self, dtype: Any) -> Symbol:
        value, dtype, kind = self.value, getattr(dtype, "dtype", dtype), type(self)
        if dtype is torch.bool:
            return kind(value if self.is_bool else value != 0, self.real, True)
        if dtype is self.real or (dtype is torch.float64 and not value.node.per_element):
            return kind(value, self.real)
        if dtype is torch.float32:
            return kind(value if self.is_bool else value.rounded(dtype), self.real)
        return kind(apply(UNFUSED, value, attr=f"{dtype} arithmetic"), self.real)

    type = type_as = to

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __pow__, __mod__, __floordiv__ = map(_operator, ("pow", "remainder", "floor_divide"))
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "bitwise_xor"))
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "invert"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]
    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__
    __rsub__, __rtruediv__, __rpow__ = (_operator(name, True) for name in ("sub", "div", "pow"))


def unwrapped(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) else x


def _is_bool(x: Any) -> bool:
    return type(x) is bool or getattr(x, "dtype", None) is torch.bool


def _call(name: str, *args: Any, **named: Any) -> Symbol:
    operands = [*args, *named.values()]
    kind, real = next((type(x), x.real) for x in operands if isinstance(x, Symbol))
    if name in ("max", "min") and not (len(operands) == 2 and _is_tensor(operands[1])):
        raise _not_elementwise(name)
    if name == "where" and len(operands) != 3:
        raise _not_elementwise(name)
    if _admitted(name) not in _FUNCTIONS or named.pop("rounding_mode", None) or "dtype" in named:
        values = [unwrapped(x) for x in operands if _is_tensor(x)]
        return kind(apply(UNFUSED, *values, attr=name), real)
    if name in _CONDITIONS:
        del operands[_CONDITIONS[name]]
    bools = (name in _KEEP_BOOLS or name in _CONDITIONS) and all(map(_is_bool, operands))
    function = _FUNCTIONS["or" if bools and name == "add" else name]
    value = function(*map(unwrapped, args), **{key: unwrapped(x) for key, x in named.items()})
    return kind(value, real, bools or name in _TESTS)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Symbol | Tensor)


def _admitted(name: str) -> str:
    if name not in _FUNCTIONS and name != "floor_divide":
        packet: Any = getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, one) for one in packet.overloads()] if packet else []
        if name.endswith("_") or not any(torch.Tag.pointwise in x.tags for x in overloads):
            raise _not_elementwise(name)
    return name


def _not_elementwise(name: str) -> TypeError:
    return TypeError(
        f"`{name}` is not an elementwise function without side effects; write a rule that "
        "needs shapes, reductions or random numbers with gx.leafwise"
    )
