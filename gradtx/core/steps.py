"""The step as a user's function gets it: a tensor that computes as Python's numbers do.

A Python int would make the host wait for the device, and could not be batched by `vmap`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.internals import untraced
from gradtx_kernels.internals import observed
from gradtx_kernels.norms import widest

_CASTS = ("to", "float", "double", "half", "bfloat16", "type")
_COUNTING = ("add", "radd", "sub", "rsub", "neg", "floordiv", "rfloordiv", "mod", "remainder")


class Hashed(Tensor):
    """A tensor that hashes by value, not by identity, so that sets and dicts can look it up."""

    def __hash__(self) -> int:
        return hash(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def _out_of_place(self, _: Any) -> Any:
        return NotImplemented  # So `step /= 2` makes a new number, as it does of an int.

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _out_of_place  # type: ignore[assignment]
    __ifloordiv__ = __imod__ = _out_of_place


def hashed(x: Tensor) -> Tensor:
    """The tensor as a `Hashed`, unless it is being traced and so has no value to hash."""
    return x if observed() else x.as_subclass(Hashed)


def unhashed(x: Any) -> Any:
    return x.as_subclass(Tensor) if isinstance(x, Hashed) else x


class _AsPython(TorchFunctionMode):
    """Makes integer tensors compute as Python's ints do.

    True is 1, and a fraction or a power of integers is a float64. torch would add bools as `or`,
    give the default dtype, and overflow or give 0 for a power.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        tensors = [x for x in args if isinstance(x, Tensor)]
        # torch takes no Python int beyond int64.
        args = [float(x) if type(x) is int and abs(x) >= 2**63 else x for x in args]
        if name in _COUNTING:
            args = [x.long() if getattr(x, "dtype", None) is torch.bool else x for x in args]
        if not tensors or any(x.dtype not in (torch.int64, torch.bool) for x in tensors):
            return func(*args, **kwargs)
        if name not in ("pow", "rpow"):
            result = func(*args, **kwargs)
            if not (isinstance(result, Tensor) and result.is_floating_point()) or name in _CASTS:
                return result
        device, kept = tensors[0].device, int(name == "where")  # `where` needs a bool first.
        wide = [x.to(widest(x.device)) if isinstance(x, Tensor) else x for x in args[kept:]]
        if kept and wide and not isinstance(wide[0], Tensor):
            wide[0] = torch.full((), wide[0], dtype=widest(device), device=device)
        return func(*args[:kept], *wide, **kwargs)


def at_step(function: Callable[..., Any], step: Tensor, /, **keywords: Any) -> Any:
    """Call `function` on `step`, a whole number in a float tensor, as an integer tensor."""
    count = step.detach().long()
    if not observed():
        with _AsPython():
            value = function(hashed(count), **keywords)
        return unhashed(value)
    _refuse_lookups(function, keywords)
    with _AsPython():
        # Indexing a table with a 0-d tensor reads it, which a trace cannot do.
        value = function(count if step.ndim else count[None], **keywords)
    return value.reshape(()) if isinstance(value, Tensor) and not step.ndim else value


def _refuse_lookups(function: Callable[..., Any], keywords: dict[str, Any]) -> None:
    """Refuse a function that looks the step up in a set or a dict.

    A traced step has no value to hash, so the lookup would never find it.
    """
    lookups = []

    class Watched(Tensor):
        def __hash__(self) -> int:
            lookups.append(self)
            return 0

    with suppress(Exception), untraced():  # A real bug raises again on the traced step.
        function(torch.zeros((), dtype=torch.int64).as_subclass(Watched), **keywords)
    if lookups:
        raise TypeError(
            "a function of the step looks it up in a set or a dict, which cannot be traced; "
            "use torch.where, or index a tensor with the step"
        )
