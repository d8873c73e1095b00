"""Calling a user's schedule on a Python number, when the host can read the step at no cost.

Arithmetic on a tensor would cost as much as the rest of a small step.
"""

import math
import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

_need_tensors: WeakSet[Any] = WeakSet()  # The code of schedules that use torch's functions.


def at_count(schedule: Callable[[Any], Any], count: int) -> float | None:
    """The schedule's value at `count`, or None if it has to be given a tensor."""
    if (code := getattr(schedule, "__code__", type(schedule))) in _need_tensors:
        return None
    try:
        value = schedule(_Number(count))
    except ArithmeticError:  # Python raises where a tensor would give inf.
        return None
    except Exception:  # A real bug raises again when the schedule is given a tensor.
        value = None
    value = value.value if type(value) is _Number else value
    if isinstance(value, (int, float)):
        return float(value)
    _need_tensors.add(code)
    return None


class _Number:
    """A Python number, except that `~` of a bool is its logical opposite, as in torch."""

    __slots__ = ("value",)
    __array_ufunc__ = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def __invert__(self) -> "_Number":
        return _Number(not self.value if type(self.value) is bool else ~self.value)


def _converting(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: convert(self.value, *args)


def _unary(op: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: _Number(op(self.value))


def _binary(op: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: _Number, other: Any) -> Any:
        other = other.value if type(other) is _Number else other
        return _Number(op(other, self.value) if reflected else op(self.value, other))

    return method


for _convert in (bool, int, float, hash, round, format, operator.index, math.floor, math.ceil):
    setattr(_Number, f"__{_convert.__name__}__", _converting(_convert))
for _name in ("neg", "pos", "abs"):
    setattr(_Number, f"__{_name}__", _unary(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(_Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
