"""A stage: one link of a chain. Transforms are subclasses of this."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradtx.core.hyperparams import Hyperparam, Limit, check_value
from gradtx.layout.selectors import Selector

if TYPE_CHECKING:
    from gradtx.core.run import Turn
    from gradtx.core.setup import Setup


class Trait(enum.Flag):
    """What the order rules and the run need to know about a stage."""

    NONE = 0
    SCALE = enum.auto()  # Owns the loss scale.
    DYNAMIC = enum.auto()  # Moves it.
    UNSCALE = enum.auto()
    GIVEN = enum.auto()  # Says by itself that gradients are scaled.
    WINDOW = enum.auto()
    REDUCE = enum.auto()
    CHECK = enum.auto()
    SPIKE = enum.auto()
    CLIP = enum.auto()
    RULE = enum.auto()  # Is part of an optimizer, and so needs true gradients.
    MOMENTS = enum.auto()  # Remembers gradients.
    PARAMS = enum.auto()  # Needs the parameters.
    OPAQUE = enum.auto()  # Runs a user's code, which may fail.
    PATIENT = enum.auto()  # Can work on a gradient whose partial sums are still apart.


class Stage:
    """Immutable: all that changes lives in the `State`."""

    masks: tuple[Selector, ...] = ()

    def __init__(
        self,
        factory: str,
        hyper: Mapping[str, tuple[Hyperparam, Limit]] | None = None,
        *,
        traits: Trait = Trait.NONE,
        **settings: Any,
    ) -> None:
        self.factory, self.traits, self.settings = factory, traits, settings
        self.hyper = {name: value for name, (value, _) in (hyper or {}).items()}
        self.limits = {name: limit for name, (_, limit) in (hyper or {}).items()}
        for name, value in self.hyper.items():
            if not callable(value):
                check_value(f"{factory}: {name}", value, self.limits[name])

    def setup(self, setup: Setup) -> None:
        """Make the stage's state."""

    def begin(self, turn: Turn) -> None:
        """Act before any stage has seen the gradient."""

    def apply(self, turn: Turn) -> None:
        """Transform the gradient in flight."""

    def land(self, turn: Turn) -> None:
        """Act on the new parameters. Not called when the gradient is held back."""

    def end(self, turn: Turn) -> None:
        """Act on the call's verdict."""

    def takes(self, keyword: str) -> bool:
        return False

    def structure(self) -> Any:
        """What must be equal for another stage to use this one's state."""
        return self.factory, self.traits.value, tuple(self.hyper), len(self.masks)

    def within(self, mask: Selector) -> Stage:
        stage = copy.copy(self)
        stage.masks = (mask, *self.masks)
        return stage

    def arguments(self) -> list[str]:
        shown = {name: _show(value) for name, value in self.hyper.items()}
        shown |= {name: _show_setting(value) for name, value in self.settings.items()}
        return [f"{name}={text}" for name, text in shown.items()]

    def selections(self) -> list[str]:
        return [_show_mask(mask) for mask in self.masks]

    def __repr__(self) -> str:
        call = f"{self.factory}({', '.join(self.arguments())})"
        for mask in reversed(self.selections()):
            call = f"masked({call}, {mask})"
        return call


def settling_place(stages: Sequence[Stage]) -> int:
    """Where partial sums are added up: as late as can be, so that held calls send nothing."""
    return next((i for i, s in enumerate(stages) if not s.traits & Trait.PATIENT), len(stages))


def _show(value: Hyperparam) -> str:
    return (
        "<tensor>"
        if isinstance(value, Tensor)
        else "<schedule>"
        if callable(value)
        else f"{value:.10g}"
    )


def _show_setting(value: Any) -> str:
    """Ranks compare this text, so it must hold no address."""
    return "<function>" if callable(value) else repr(value)


def _show_mask(mask: Selector) -> str:
    if hasattr(mask, "label"):
        return f"<label {mask.label!r}>"
    globs = isinstance(mask, list | tuple) and len(mask) < 5 and all(type(m) is str for m in mask)
    return repr(mask) if globs or isinstance(mask, str) else "<mask>"
