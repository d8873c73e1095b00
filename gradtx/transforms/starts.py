"""Finding out a moment's shape and starting value from the user's function that makes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import TypeAliasType

from gradtx.internals import untraced
from gradtx.layout.paths import flatten

Shape = tuple[int, ...]
Start = Callable[[Tensor], Tensor]
Starts = TypeAliasType("Starts", Mapping[str, Start | float] | Sequence[str])
_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None}


class Moment(NamedTuple):
    """One of a leaf's moments."""

    shape: Shape
    start: Start | float = 0.0
    reads: bool = False  # Its start depends on the leaf's values.
    # The shapes of its parts, end to end, if the rule takes it as several arguments.
    parts: tuple[Shape, ...] = ()
    whole: bool = False  # It stays whole on every rank, even where it has the leaf's shape.

    def is_elementwise(self, shape: Shape) -> bool:
        """Whether it can lie in chunks, as Adam's moments do."""
        return self.shape == shape and not (callable(self.start) or self.whole or self.parts)

    def made(self, leaf: Tensor) -> Tensor:
        if not callable(self.start):
            return leaf.new_full(self.shape, self.start)
        return self.start(leaf).to(leaf.device, copy=True, memory_format=torch.contiguous_format)


def named_starts(what: str, moments: Starts) -> dict[str, Start | float]:
    moments = [moments] if isinstance(moments, str) else moments
    named: Any = dict(moments) if isinstance(moments, Mapping) else dict.fromkeys(moments, 0.0)
    for name, start in named.items():
        if not callable(start) and not isinstance(start, int | float):
            raise TypeError(
                f"{what}: the start of {name} must be a number or a function of the leaf, not "
                f"{type(start).__name__}"
            )
    return named


def moment_of(what: str, start: Start | float, shape: Shape, dtype: torch.dtype) -> Moment:
    """Describe the moment that `start` makes, by trying it on a meta tensor."""
    if not callable(start):
        return Moment(shape, float(start))
    with untraced():
        try:
            with _Watch(torch.empty(shape, dtype=dtype, device="meta")) as watch:
                result = start(watch.leaf)
        except (RuntimeError, NotImplementedError):  # The function needs the leaf's values.
            result, watch.reads = (
                start(torch.ones((), dtype=dtype, device="cpu").expand(shape)),
                True,
            )
    if not isinstance(result, Tensor):
        raise TypeError(f"{what} must return a tensor, not {type(result).__name__}")
    if result is watch.filled and result.dtype == dtype:
        return Moment(tuple(result.shape), watch.value)
    return Moment(tuple(result.shape), start, watch.reads or result is watch.leaf)


class _Watch(TorchFunctionMode):
    """Notes whether a start function reads the leaf, and whether it returns a constant fill."""

    def __init__(self, leaf: Tensor) -> None:
        super().__init__()
        self.leaf, self.reads, self.value = leaf, False, 0.0
        self.filled: Tensor | None = None  # The last result, if that holds one number throughout.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = func.__name__.removeprefix("new_").removesuffix("_like")
        if name in _FILLS:
            value = kwargs.get("fill_value", args[-1]) if name == "full" else _FILLS[name]
            if isinstance(value, int | float):
                self.filled, self.value = result, float(value)
                return result
        if name != "__get__" or isinstance(result, Tensor):
            changes = isinstance(result, Tensor) or name == "__setitem__"
            self.filled = None if changes else self.filled
            blank = name != func.__name__ and name not in ("tensor", "full")
            self.reads |= (
                changes and not blank and any(x is self.leaf for x in flatten((args, kwargs))[0])
            )
        return result
