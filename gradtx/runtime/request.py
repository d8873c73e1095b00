"""All that a caller brings to one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.state import State
from gradtx.layout.match import Given

Pieces = Sequence[Tensor]  # This rank's piece of each of `Layout.leaves`.
Keywords = Mapping[str, Any]


@dataclass(slots=True)  # A step reads its fields often, and a named tuple's are slower to read.
class Request:
    chain: Chain
    state: State
    grads: Given | None  # None if backward is still to make them.
    params: Given | None
    steps: bool  # The results are new parameters, not updates.
    donates: bool
    extra: Keywords
    held: bool  # The window stays open.
    flushed: bool  # The call closes its window early.
    position: int  # The number of calls in the open window after this one.
    tensors: Mapping[int, Tensor]  # `chain.tensors`, or what stands in for them.
    numbers: Sequence[Any] | None = None  # If given, these replace `chain.numbers`.
    scaler: tuple[Tensor | float, Tensor] | None = None  # GradScaler's scale and `found_inf`.
    # Called with the new state, before a Ctrl-C that waited for the writes takes effect.
    then: Callable[[State], None] | None = None
    # Whether the step keeps an autograd graph, and so runs as plain torch. None: its tensors say.
    tracked: bool | None = None
    # Only if gradients arrive one by one: each leaf's place in that order, and the `Intake` once it
    # has taken them.
    turns: Sequence[int | None] | None = None
    intake: Any = None


def weighting_of(extra: Keywords) -> str | None:
    """Which keyword gives the number of items: "weight", "count" or None."""
    if extra.get("weight") is not None:
        return "weight"
    return None if extra.get("count") is None else "count"


def without(keywords: Keywords, ignored: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in ignored}
