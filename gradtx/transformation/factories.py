"""Factories inside a compiled function. Dynamo notes their arguments, and never traces them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradtx.runtime.recipes import keep, kept
from gradtx.transformation.chain import GradientTransformation


def defer_factories(public: Iterable[Any]) -> None:
    """Those among these names that make a transform, or a factory, as their annotations say."""
    for x in {x for x in public if inspect.isfunction(x) or inspect.isclass(x)}:
        result = x.__annotations__.get("return") if inspect.isfunction(x) else None
        if result in (GradientTransformation, GradientTransformation.__name__):
            torch.compiler.substitute_in_graph(x)(_factory(keep(x)))
        elif result == Callable[..., GradientTransformation]:
            torch.compiler.substitute_in_graph(x)(_factory_of_factories(keep(x)))
        elif inspect.isclass(x) and issubclass(x, GradientTransformation):
            x.__init__ = _constructor(x, x.__init__)  # type: ignore[method-assign]


def _deferred(*call: Any) -> GradientTransformation:
    transformation = GradientTransformation.__new__(GradientTransformation)
    transformation._deferred = call
    return transformation


def _factory(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _deferred(getattr(kept, name), args, kwargs)


def _factory_of_factories(name: str) -> Callable[..., Any]:
    def outer(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        call = getattr(kept, name), args, kwargs
        return lambda *args, **kwargs: _deferred(_called_twice, (*call, *args), kwargs)

    return outer


def _called_twice(outer: Any, first: Any, keywords: Any, /, *args: Any, **kwargs: Any) -> Any:
    return outer(*first, **keywords)(*args, **kwargs)


def _constructor(kind: type, init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def constructor(self: GradientTransformation, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._deferred = kind, args, kwargs
        else:
            init(self, *args, **kwargs)

    return constructor
