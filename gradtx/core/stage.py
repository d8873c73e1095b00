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
KEPT = "kept summaries"  # In a new state: by the node of each old one, its new one.


class Role(enum.Enum):
    """What the order rules have to know of a stage."""

    SCALE = "scale_loss"
    WINDOW = "accumulate"
    REDUCE = "shard_reduce"
    UNSCALE = "unscale"
    CHECK = "check_finite"
    SPIKE = "skip_spikes"
    CLIP = "clip"
    OPTIMIZER = "optimizer"  # Needs true gradients.
    WATCH = "track_norms"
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
    """A slot that counts updates: for the tree, or for each leaf where leaves can miss one."""


class PerElement(NamedTuple):
    """A slot with a value for each element that reaches the stage, such as a moment."""

    start: float = 0.0
    least_bits: int = 8  # 16 for a slow signed average or a difference, and 32 for a sum.


class CopyOfParams(NamedTuple):
    """A slot for a wide copy of those parameters of these groups that this rank updates."""

    groups: Sequence[int]
    extra_bits: int | None = None  # To keep only these, as a word to add to bfloat16's pattern.


class Row(NamedTuple):
    """One leaf's part of a moment that its owner keeps in a batch with other leaves'."""

    leaf: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: int | None  # Among the ranks of this pipeline stage. None if each has its own.
    batch: str | None  # The key of that tensor, if this rank has it.
    place: int


class Tensors(NamedTuple):
    """A slot for a pytree of tensors that only the stage itself looks into."""

    tree: Any
    whole: bool = False  # Each is about a whole leaf, even where this rank holds a piece of that.
    rows: Mapping[str, Row] | None = None  # If they are batches: where each leaf's part lies.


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
    groups: dict[int, Group]  # Those that its masks select.
    params: list[Tensor]  # This rank's piece of each of their leaves.
    skips_missing: bool


def refuse_pieces(setup: Setup) -> None:
    """For a stage that gathers DTensors by itself, and knows nothing of declared pieces."""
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
    """It knows nothing of kernels, ranks, donation, masks or other stages."""

    factory: ClassVar[str]
    role: ClassVar[Role] = Role.OTHER
    linear: ClassVar[bool] = False  # So it may run before partial sums are added up.
    measures: ClassVar[bool] = False  # It takes the norm of the whole gradient.
    needs_value: ClassVar[bool] = False  # It reads `Grads.mean_value()`.
    has_moments: ClassVar[bool] = False
    holds_back: ClassVar[bool] = False  # It adds up the gradients of several calls.
    every_leaf: ClassVar[bool] = False  # Its state moves even for a leaf without a gradient.
    rate_factor: ClassVar[str | None] = None  # The slot or hyperparameter that it multiplies by.
    before_rate: ClassVar[bool] = False  # It needs an update that points along the gradient.
    hides: ClassVar[tuple[Role, ...]] = ()  # The guards that could not see a fault after it.

    masks: tuple[Selector, ...] = field(default=(), kw_only=True)
    storage: tuple[Storage, ...] = field(default=(), kw_only=True)  # The first that fits holds.

    def __post_init__(self) -> None:
        for name, (value, limit) in self.hyperparams.items():
            check_hyperparam(f"{self.factory}: {name}", value, limit, not self.whole)
        values = {name: value for name, (value, _) in self.hyperparams.items()}
        if any(map(is_tree, values.values())):
            vars(self).update(vars(self.bound(as_it_is_now(values))))

    @property
    def whole(self) -> bool:
        """Whether it acts on all its leaves as one, and so cannot take a value for each."""
        return self.measures or self.role is Role.UNSCALE

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        """The stage's state."""
        return {}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g, state

    def takes(self, keyword: str) -> bool:
        return self.needs_value and keyword == "value"

    @property
    def hyperparams(self) -> dict[str, tuple[Hyperparam, Limit]]:
        pairs = ((f, getattr(self, f.name)) for f in fields(self) if f.metadata)
        return {f.name: (value, f.metadata["limit"]) for f, value in pairs if value is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """The other arguments, which are compiled in."""
        return {f.name: getattr(self, f.name) for f in fields(self)[2:] if not f.metadata}

    def bound(self, values: Mapping[str, Any]) -> Stage:
        """With these values for its hyperparameters."""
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
    """Where partial sums are added up: as late as can be, so that held calls send nothing."""
    return next((i for i, stage in enumerate(stages) if not stage.linear), len(stages))
