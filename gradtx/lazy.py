"""Waiting for Dynamo, whose import takes seconds and which eager code never needs."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch

_DYNAMO = "torch._dynamo"
_waiting: list[Callable[[], Any]] = []
F = TypeVar("F", bound=Callable[..., Any])


def with_dynamo(action: Callable[[], Any]) -> None:
    """Run this now if Dynamo has been imported, and otherwise as soon as it is."""
    if _DYNAMO in sys.modules:
        action()
    else:
        _waiting.append(action)


def allow_in_graph(function: F) -> F:
    """`torch.compiler.allow_in_graph`, without the import."""
    with_dynamo(lambda: torch.compiler.allow_in_graph(function))
    return function


class _Finder:
    """Leaves the finding to the other finders, and adds to what their loader does."""

    searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _DYNAMO or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            while _waiting:
                _waiting.pop()()

        spec.loader = copy.copy(spec.loader)  # It may serve other modules too.
        spec.loader.exec_module = exec_module
        return spec


if _DYNAMO not in sys.modules:
    sys.meta_path.insert(0, _Finder())
