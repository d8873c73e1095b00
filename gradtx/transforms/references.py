"""What a user's rule refers to outside itself, where that can be known and watched.

A rule that uses only its arguments, torch, `math`, constants and more such functions gives the same
trace for as long as its variables hold the same objects.
"""

import dis
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

# A function that reads a variable, and the value that it held.
Reference = tuple[Callable[[], Any], Any]
_LIBRARIES = {"torch", "math", "operator", "_operator", "_functools"}
_BUILTINS = {"abs", "min", "max", "pow", "round", "sum", "len", "range", "zip", "enumerate"}
_BUILTINS |= {"bool", "int", "float", "tuple", "list", "dict", "isinstance", "reversed"}
_BUILTINS |= {"sorted", "any", "all", "map", "set"}
CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
# torch's functions that draw numbers or read its settings.
_IMPURE = re.compile("rand|normal|uniform|bernoulli|multinomial|poisson|seed|rng|^get_|_enabled")


class _Unknown(Exception):
    pass


def references(rule: Any) -> list[Reference] | None:
    """The variables that a rule depends on, or None if some of them cannot be watched."""
    found: list[Reference] = []
    try:
        _follow(rule, found, set())
    except (_Unknown, ValueError):  # ValueError means that a variable has no value yet.
        return None
    return found


def tests_types(rule: Any) -> bool:
    """Whether the rule, or a function that it names, may tell a traced value from a tensor."""
    found: list[Reference] = []
    with suppress(_Unknown, ValueError):
        _follow(rule, found, set())
    codes = [value for _, value in found if isinstance(value, CodeType)]
    names = (
        op.argval for code in codes for op in instructions(code) if op.opname.startswith("LOAD")
    )
    return any(name in ("isinstance", "is_tensor", "type") for name in names if type(name) is str)


def unchanged(found: list[Reference]) -> bool:
    for read, value in found:  # noqa: SIM110  # `all` would slow a small step.
        if read() is not value:
            return False
    return True


def _follow(value: Any, found: list[Reference], seen: set[int]) -> None:
    if type(value) is tuple:
        for item in value:
            _follow(item, found, seen)
    elif isinstance(value, CONSTANTS) or id(value) in seen or _is_librarys(value):
        return
    elif type(value) is FunctionType and not vars(value):
        seen.add(id(value))
        # Reloading a module can swap a function's code.
        found.append((partial(getattr, value, "__code__"), value.__code__))
        for read in _variables(value):
            found.append((read, read()))
            _follow(read(), found, seen)
    else:
        raise _Unknown


def _is_librarys(value: Any) -> bool:
    if not isinstance(value, ModuleType | BuiltinFunctionType | FunctionType | type):
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return (module or "").partition(".")[0] in _LIBRARIES and not _IMPURE.search(value.__name__)


def _variables(function: FunctionType) -> Iterator[Callable[[], Any]]:
    yield partial(getattr, function, "__defaults__")
    defaults = function.__kwdefaults__ or {}
    yield from (partial(defaults.get, name) for name in defaults)
    yield from (partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ())
    names = set()
    for op in instructions(function.__code__):
        outer = op.opname == "STORE_DEREF" and op.argval in function.__code__.co_freevars
        if outer or op.opname in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME"):
            raise _Unknown
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and _IMPURE.search(op.argval):
            raise _Unknown
        names |= {op.argval} if op.opname == "LOAD_GLOBAL" else set()
    if not names - function.__globals__.keys() <= _BUILTINS:
        raise _Unknown
    yield from (partial(function.__globals__.get, name) for name in names)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and of the functions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        yield from instructions(constant) if isinstance(constant, CodeType) else ()
