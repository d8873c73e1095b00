"""Recipes: how to make a Python value again, from constants and a graph's tensors.

What a compiled function makes exists only inside Dynamo, and a graph takes nothing but tensors and
constants. So Dynamo traces `described`, and `rebuilt` runs as plain Python behind it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import Curve
from gradtx.core.state import State
from gradtx.dynamo.tracer import at_compile_time, attributes_of, closure_of, is_new
from gradtx.internals import untraced

Recipe = Any  # A constant, or a tuple that starts with one of these:
_TENSOR, _KEPT, _CALL, _CALL_ONCE = range(4)
_made: dict[str, Any] = {}  # Programs are cached by the identity of a user's function.


class _Kept:
    """Holds, as attributes, the objects that graphs refer to by name.

    It is not a dict, as Dynamo would miss a key that is added while it traces.
    """


kept = _Kept()


def keep(value: Any) -> str:
    setattr(kept, name := f"_{id(value)}", value)
    return name


def described(value: Any, tensors: list[tuple[Tensor, bool]], hidden: bool = False) -> Recipe:
    """The recipe for `value`.

    Its tensors are added to `tensors`, each with whether it lies inside a function or an object.
    """
    if isinstance(value, Tensor):
        tensors.append((value, hidden))
        return _TENSOR, len(tensors) - 1
    if value is None or type(value) in (bool, int, float, str):
        return value
    parts = _in_view(value)
    if parts is None:
        parts, hidden = _out_of_view(value), True
    if parts is None:
        return _KEPT, at_compile_time(keep, value)
    before = len(tensors)
    parts = [described(part, tensors, hidden) for part in parts]
    return _CALL if len(tensors) > before else _CALL_ONCE, *parts


def rebuilt(recipe: Recipe, tensors: Sequence[Any]) -> Any:
    """The value that a recipe describes, made from these tensors."""
    if type(recipe) is not tuple:
        return recipe
    if recipe[0] == _CALL_ONCE:
        if (name := repr(recipe)) not in _made:
            with untraced():
                _made[name] = rebuilt((_CALL, *recipe[1:]), ())
        return _made[name]
    if recipe[0] == _CALL:
        function, *args = (rebuilt(part, tensors) for part in recipe[1:])
        return function(*args)
    return tensors[recipe[1]] if recipe[0] == _TENSOR else getattr(kept, recipe[1])


def _in_view(value: Any) -> Sequence[Any] | None:
    """For a container: a function that makes it, and that function's arguments."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return _collection, kind, *value
    if kind in (dict, OrderedDict):
        return _collection, kind, *value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind, *value
    if kind is Curve:
        return Curve, value.formula, value.args, value.knots
    # Dynamo in torch 2.11 cannot call `hasattr` on the type of functions.
    return value._recipe() if kind is not FunctionType and hasattr(kind, "_recipe") else None


def _out_of_view(value: Any) -> Sequence[Any] | None:
    """Like `_in_view`, for a function or object. None if the existing one can be used as is."""
    if isinstance(value, partial):
        return called, partial, (value.func, *value.args), dict(value.keywords)
    if isinstance(value, MethodType):
        return MethodType, value.__func__, value.__self__
    if isinstance(value, FunctionType) and is_new(value):
        return _function, *closure_of(value)
    if isinstance(value, State):
        return State, value._chain, value._plan, value._tensors, value._position
    if is_new(value):
        return _object, type(value), {name: getattr(value, name) for name in attributes_of(value)}
    return None


def called(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


def _collection(kind: type, *items: Any) -> Any:
    return kind(items)


def _function(like: Any, cells: Any, defaults: Any, keywords: Any) -> FunctionType:
    closure = tuple(map(CellType, cells))
    function = FunctionType(like.__code__, like.__globals__, None, defaults, closure)
    function.__kwdefaults__ = keywords
    return function


def _object(kind: Any, attributes: dict[str, Any]) -> Any:
    vars(value := object.__new__(kind)).update(attributes)
    return value
