"""A stage: one link of a chain, as pure functions of symbolic values."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import Hyperparam, Limit, check_hyperparam, is_tree
from gradtx.core.printing import call_of
from gradtx.layout.layout import Group, Layout
from gradtx.layout.selectors import Selector, as_it_is_now

Values = Mapping[str, Any]  # A stage's state, by the names of its slots.
# The key under which a stage's new state maps the node of each old summary to its new one.
KEPT = "kept summaries"


class Role(enum.Enum):
    """What the order rules have to know of a stage."""

    SCALE = "scale_loss"
    WINDOW = "accumulate"
    REDUCE = "shard_reduce"
    UNSCALE = "unscale"
    CHECK = "check_finite"
    SPIKE = "skip_spikes"
    CLIP = "clip"
    OPTIMIZER = "optimizer"  # Needs unscaled gradients.
    WATCH = "watch"
    OTHER = "other"


class Number(NamedTuple):
    """A slot for one number. It is kept in float64, and saved with this dtype and shape."""

    start: float = 0.0
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()


class PerLeaf(NamedTuple):
    """A slot with one number for each leaf that reaches the stage. It is saved by path."""

    start: float = 0.0
    dtype: torch.dtype | None = None


class Count(NamedTuple):
    """A slot that counts updates: one count, or one for each leaf if gradients can be missing."""


class PerElement(NamedTuple):
    """A slot with a value for each element that reaches the stage, such as a moment."""

    start: float = 0.0
    # The narrowest storage that will do: 16 for a slow signed average or a difference, 32 for a
    # sum.
    least_bits: int = 8


class CopyOfParams(NamedTuple):
    """A slot for a full-precision copy of the parameters in `groups` that this rank updates."""

    groups: Sequence[int]
    # If set, keep only this many bits, as an integer to add to the bfloat16 weight's bit pattern.
    extra_bits: int | None = None


class Row(NamedTuple):
    """One leaf's part of a moment that its owner keeps in a batch with other leaves'."""

    leaf: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: int | None  # Among the ranks of this pipeline stage. None if each has its own.
    batch: str | None  # The key of the batch's tensor, if this rank has it.
    place: int
    start: float | None  # None unless all its elements start at one number.


class Tensors(NamedTuple):
    """A slot for a pytree of tensors that only the stage itself looks into."""

    tree: Any
    whole: bool = False  # Each tensor is about a whole leaf, even if this rank holds only a piece.
    # If the tensors are batches: where each leaf's part lies.
    rows: Mapping[str, Row] | None = None


Slot = Number | PerLeaf | Count | PerElement | CopyOfParams | Tensors


class Storage(NamedTuple):
    """A narrow format for one of a stage's moments, or for all of them."""

    bits: int
    seed: int = 0
    slot: str | None = None

    def __repr__(self) -> str:
        return f"{self.slot or 'moments'} in {self.bits} bits" + f" (seed {self.seed})" * bool(
            self.seed
        )


class Setup(NamedTuple):
    """What a stage sees at `init`."""

    name: str
    layout: Layout
    groups: dict[int, Group]  # The leaf groups that the stage's masks select.
    params: list[Tensor]  # This rank's piece of each leaf in those groups.
    skips_missing: bool


def refuse_pieces(setup: Setup) -> None:
    """Refuse leaves declared as pieces, for a stage that can gather only DTensors."""
    for leaf in (leaf for group in setup.groups.values() for leaf in group.leaves if leaf.cuts):
        raise ValueError(
            f"{setup.name} needs whole leaves, and {leaf.path!r} is declared as a piece of one; "
            "make it a DTensor, or give it another transform"
        )


def hyperparam(limit: Limit, default: Any = MISSING) -> Any:
    """A field that is given as a number, a tensor or a schedule, and traced as a `Value`."""
    return field(default=default, metadata={"limit": limit})


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """One link of a chain: `init` names its state's slots, and `update` maps symbolic values.

    A stage knows nothing of kernels, ranks, donation, masks or other stages.
    """

    factory: ClassVar[str]
    role: ClassVar[Role] = Role.OTHER
    linear: ClassVar[bool] = False  # A linear stage may run before partial sums are added up.
    measures: ClassVar[bool] = False  # It takes the norm of the whole gradient.
    needs_value: ClassVar[bool] = False  # It reads `Grads.mean_value()`.
    has_moments: ClassVar[bool] = False
    holds_back: ClassVar[bool] = False  # It adds up the gradients of several calls.
    every_leaf: ClassVar[bool] = False  # Its state moves even for a leaf without a gradient.
    rate_factor: ClassVar[str | None] = None  # The slot or hyperparameter that it multiplies by.
    before_rate: ClassVar[bool] = False  # It needs an update that points along the gradient.
    hides: ClassVar[tuple[Role, ...]] = ()  # The checks that would miss a fault if they came later.

    masks: tuple[Selector, ...] = field(default=(), kw_only=True)
    # A slot takes the first format that matches it.
    storage: tuple[Storage, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for name, (value, limit) in self.hyperparams.items():
            check_hyperparam(f"{self.factory}: {name}", value, limit, not self.whole)
        values = {name: value for name, (value, _) in self.hyperparams.items()}
        if any(map(is_tree, values.values())):
            vars(self).update(vars(self.bound(as_it_is_now(values))))

    @property
    def whole(self) -> bool:
        """Whether the stage acts on all its leaves as one, and so cannot take a value for each."""
        return self.measures or self.role is Role.UNSCALE

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        """The slots of the stage's state, by name."""
        return {}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g, state

    def takes(self, keyword: str) -> bool:
        """Whether the stage uses this extra keyword of a call."""
        return self.needs_value and keyword == "value"

    @property
    def hyperparams(self) -> dict[str, tuple[Hyperparam, Limit]]:
        pairs = ((f, getattr(self, f.name)) for f in fields(self) if f.metadata)
        return {f.name: (value, f.metadata["limit"]) for f, value in pairs if value is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are not hyperparameters, and so are compiled in."""
        return {f.name: getattr(self, f.name) for f in fields(self)[2:] if not f.metadata}

    def bound(self, values: Mapping[str, Any]) -> Stage:
        """A copy of the stage with these values for its hyperparameters."""
        stage = copy.copy(self)
        vars(stage).update(values)
        return stage

    def structure(self) -> Any:
        """What must be equal for another stage to use this one's state."""
        return self.factory, self.role.value, tuple(self.hyperparams), len(self.masks), self.storage

    def key(self) -> Any:
        """What must be equal for another stage to use this one's programs."""
        settings = (id(value) if callable(value) else value for value in self.settings.values())
        return id(type(self)), self.structure(), *settings

    def __repr__(self) -> str:
        return call_of(self)


def first_with(role: Role, stages: Sequence[Stage]) -> Any:
    return next((stage for stage in stages if stage.role is role), None)


def summing_place(stages: Sequence[Stage]) -> int:
    """The place where partial sums are added up: the latest one, so held calls send nothing."""
    return next((i for i, stage in enumerate(stages) if not stage.linear), len(stages))
