"""All that a caller brings to one step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.state import State
from gradtx.layout.match import Given

Pieces = Sequence[Tensor]  # This rank's piece of each of `Layout.leaves`.
Keywords = Mapping[str, Any]


class Request(NamedTuple):
    chain: Chain
    state: State
    grads: Given | None  # None if backward is still to make them.
    params: Given | None
    steps: bool  # The results are new parameters, not updates.
    donates: bool
    extra: Keywords
    held: bool  # The window stays open.
    flushed: bool  # It closes its window early.
    position: int  # In the window, after the call.
    numbers: Sequence[Any] | None = None  # In place of the chain's own inputs,
    tensors: Mapping[int, Tensor] | None = None  # and of those among them that are tensors.
    scaler: tuple[Tensor | float, Tensor] | None = None  # GradScaler's scale and `found_inf`.
    then: Callable[[State], None] | None = None  # Gets the new state before Ctrl-C can strike.
    # Whether it must keep a graph, and so run as plain torch. None leaves that to its tensors.
    tracked: bool | None = None
    # If gradients arrive one by one: when each is expected, and the intake once it has taken them.
    turns: Sequence[int | None] | None = None
    intake: Any = None


def weighting_of(extra: Keywords) -> str | None:
    """The keyword that gives the number of items."""
    if extra.get("weight") is not None:
        return "weight"
    return None if extra.get("count") is None else "count"


def without(keywords: Keywords, ignored: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in ignored}
