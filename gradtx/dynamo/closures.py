"""What a user's functions close over, for a step that is traced as plain torch.

Dynamo does not trace those functions, so their tensors would become constants of the graph, which
get no gradient and never change. Having Dynamo `read` each closed-over value makes the tensors
inputs of the graph, and guards the other values.
"""

import inspect
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.hyperparams import Curve
from gradtx.runtime.tracking import UNREACHED
from gradtx.transforms.references import instructions
from gradtx_kernels.tensors import PLAIN

# Where a value lives: a function that returns a variable, and the steps from that to the value.
# Each step is (is an attribute, name or key).
Place = tuple[Callable[[], Any], tuple[tuple[bool, Any], ...]]
_LIBRARIES = {"torch", "numpy", "optree", "gradtx", *sys.stdlib_module_names}


def read(place: Place) -> Any:
    value = place[0]()
    for is_attribute, key in place[1]:
        value = getattr(value, key) if is_attribute else value[key]
    return value


def is_real(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and not one of a trace's fake ones."""
    return type(torch.func.debug_unwrap(tensor)) in PLAIN


class Closures:
    """The places of the tensors, constants and functions that some values' code refers to."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.tensors: list[Place] = []
        self.others: list[Place] = []  # Constants and functions.
        self._seen: set[int] = set()
        for value in values:
            self._root(value)
        self.requires_grad = any(read(place).requires_grad for place in self.tensors)

    def _root(self, value: Any) -> None:
        """Search one field of a stage. Stages never change, so only its functions matter."""
        if isinstance(value, dict | list | tuple | Curve):
            items: Any = (
                value.values() if isinstance(value, dict) else getattr(value, "args", value)
            )
            for item in items:
                self._root(item)
        elif callable(value):
            self._open(value, (_reader(CellType(value)), ()))

    def _follow(self, place: Place, names: Sequence[str] = ()) -> None:
        value = read(place)
        if names and not isinstance(value, Tensor):
            if _holds(value, names[0]):
                self._follow(_then(place, True, names[0]), names[1:])
            elif isinstance(method := getattr(type(value), names[0], None), FunctionType):
                self._function(method, place)
            elif isinstance(method, property):
                self._function(method.fget, place)
            elif names[0] in ("get", "items", "values"):
                self._open(value, place)
        elif isinstance(value, Tensor):
            self.tensors += [place] if is_real(value) else []
        else:
            self.others += [place] if _is_guarded(value) else []
            self._open(value, place)

    def _open(self, value: Any, place: Place) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        ways: Any = ()
        if type(value) in (list, tuple, dict, OrderedDict, defaultdict):
            keys = value if isinstance(value, dict) else range(len(value))
            ways = [(False, key) for key in keys]
        elif isinstance(value, torch.nn.Module):
            own = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            ways = [(True, name) for name, _ in (*own, *value.named_children())]
            self._function(type(value).forward, place)
        elif isinstance(value, partial):
            ways = [(True, name) for name in ("func", "args", "keywords")]
        elif isinstance(value, MethodType):
            self._function(value.__func__, _then(place, True, "__self__"))
        elif isinstance(value, FunctionType):
            ways = [(True, name) for name in ("__defaults__", "__kwdefaults__")] * _is_users(value)
            self._function(value)
        elif callable(value) and not isinstance(value, type):
            self._function(type(value).__call__, place)
        elif _is_record(value):  # It is passed on whole, so any attribute may be read.
            ways = [(True, name) for name in dir(value) if name[:2] != "__" and _holds(value, name)]
        for way in ways:
            self._follow(_then(place, *way))

    def _function(self, function: Any, owner: Place | None = None) -> None:
        """Follow the variables that a function reads. `owner` is the place of a method's `self`.

        In a library's function only the closure cells count, as they may hold a wrapped function.
        """
        if not isinstance(function, FunctionType):
            return
        code, users = function.__code__, _is_users(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if owner and (mark := hash((id(code), id(read(owner))))) not in self._seen:
            self._seen.add(mark)
        elif owner:
            return
        for name, *names in _variables(code) if users or cells else ():
            with suppress(ValueError, NameError):  # The variable has no value yet.
                if name in cells:
                    self._follow((_reader(cells[name]), ()), names)
                elif users and owner and code.co_varnames[:1] == (name,):
                    self._follow(owner, names)
                elif users and name in function.__globals__ and name not in code.co_varnames:
                    self._follow((eval(f"lambda: {name}", function.__globals__), ()), names)


def _is_users(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _is_guarded(value: Any) -> bool:
    constant = value is None or type(value) in (bool, int, float, str)
    return constant or (type(value) is FunctionType and _is_users(value))


def _is_record(value: Any) -> bool:
    kind = type(value)
    return kind in (SimpleNamespace, Namespace) or kind.__module__.split(".")[0] not in _LIBRARIES


def _holds(value: Any, name: str) -> bool:
    """Whether the attribute is data, which can be read without running code."""
    if isinstance(value, torch.nn.Module) and not hasattr(type(value), name):
        return hasattr(value, name)
    library = getattr(value, "__package__", None) and value.__package__.split(".")[0] in _LIBRARIES
    if name in (*getattr(value, "__dict__", ()), *getattr(value, "_fields", ())):
        return not library
    on_class = inspect.getattr_static(value, name, _holds)
    is_data = isinstance(on_class, MemberDescriptorType) or not hasattr(on_class, "__get__")
    return is_data and hasattr(value, name)


def _then(place: Place, is_attribute: bool, key: Any) -> Place:
    return place[0], (*place[1], (is_attribute, key))


def _reader(cell: CellType, value: Any = None) -> Callable[[], Any]:
    """A function that returns the contents of `cell`. `value` only makes the lambda a closure."""
    return FunctionType((lambda: value).__code__, globals(), closure=(cell,))


def _variables(code: CodeType) -> list[tuple[str, ...]]:
    """Each `name.attribute.attribute` that the code reads and never assigns to."""
    found: list[list[str]] = []
    stored, goes_on = set(), False
    for op in instructions(code):
        kind, name = (
            op.opname,
            op.argval[-1] if type(op.argval) is tuple and op.argval else op.argval,
        )
        if goes_on and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].append(name)
        elif goes_on := kind.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            found.append([name])
        elif kind in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            stored.add(name)
    return list(dict.fromkeys(tuple(names) for names in found if stored.isdisjoint(names)))


class Substitution(TorchFunctionMode):
    """Gives torch's functions the graph's inputs in place of the tensors that they stand for."""

    def __init__(self, places: Sequence[Place], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = {id(read(place)): x for place, x in zip(places, inputs, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lost = []

        def traced(x: Any) -> Any:
            x = self.inputs.get(id(x), x)
            if isinstance(x, Tensor) and is_real(x) and torch.func.debug_unwrap(x).requires_grad:
                lost.append(x)
            return x

        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(traced, given)
        result = func(*args, **kwargs)
        if lost and any(getattr(x, "requires_grad", False) for x in optree.tree_leaves(result)):
            raise RuntimeError(UNREACHED)
        return result
