"""A stage: one link of a chain, as pure functions of symbolic values."""

from __future__ import annotations

import copy
import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads, Verdict
from gradtx.core.hyperparams import Hyperparam, Limit, check_hyperparam, is_tree
from gradtx.core.value import Operand, Value
from gradtx.layout.layout import Group, Layout
from gradtx.layout.selectors import Selector, as_it_is_now

Values = Mapping[str, Any]  # A stage's state, by the names of its slots.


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


class Tensors(NamedTuple):
    """A slot for a pytree of tensors that only the stage's callback looks into."""

    tree: Any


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


class Outcome(NamedTuple):
    """How a call ends."""

    verdict: Verdict | None
    params: Value | None  # As the next call will see them. None if the gradient is held back.


class How(NamedTuple):
    """What a call asks for, beside its trees."""

    steps: bool  # New parameters, not updates.
    donate: bool
    extra: dict[str, Any]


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
    needs_params: ClassVar[bool] = False
    needs_value: ClassVar[bool] = False  # It reads `Grads.mean_value()`.
    has_moments: ClassVar[bool] = False
    gated: ClassVar[bool] = True  # A skipped step keeps its old state.
    every_leaf: ClassVar[bool] = False  # Its state moves even for a leaf without a gradient.
    searches: ClassVar[bool] = False  # Its callback evaluates the loss, and branches on that.
    adapts: ClassVar[bool] = False  # It has `trained` and `adapt`.
    retraced: ClassVar[bool] = False  # It has a `variant`.
    rate_factor: ClassVar[str | None] = None  # The slot or hyperparameter that it multiplies by.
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

    @property
    def narrow(self) -> bool:
        """Whether it rounds what it keeps, which leaves nothing to differentiate."""
        return bool(self.storage)

    def storage_of(self, name: str, slot: PerElement) -> tuple[int, int]:
        """Its bits and seed. A slot that is asked for by name gets what was asked."""
        for bits, seed, named in self.storage:
            if named in (name, None):
                return bits if named else max(bits, slot.least_bits), seed
        return 32, 0

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        """The stage's state."""
        return {}

    def prepare(self, state: Values, ctx: Context) -> Context:
        """What all stages are to take for the parameters and for the loss scale."""
        return ctx

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g, state

    def rounded(self, params: Value, ctx: Context) -> Value:
        """What the parameters are to hold of their new values, if that is not the nearest."""
        return params

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Mapping[str, Operand]:
        """The state, once all stages have run."""
        return state

    def variant(self) -> tuple[Hashable, Sequence[Tensor]]:
        """On every call: what a user's code in the stage comes to now, and the tensors it reads."""
        raise NotImplementedError

    def check_place(self, before: Sequence[Stage], after: Sequence[Stage]) -> None:
        """Refuse neighbours that the order rules do not know to be wrong."""

    def trained(self, params: Any) -> Any:
        """The part of the caller's parameters that the program steps."""
        return params

    def adapt(self, call: Any, grads: Any, state: Any, params: Any, how: How) -> tuple[Any, Any]:
        """Make `call(grads, state, params, how)`, for a caller whose trees have another form."""
        raise NotImplementedError

    def attribute(self, state: Any, place: int, name: str) -> Any:
        """What optax's state for this stage has under the name, if that is a number. Else None."""
        entry = state._plan.entries.get(key := f"{state._plan.names[place]}/{name}")
        return entry and state._read(key).to(entry.dtype, copy=True)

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

    def within(self, mask: Selector) -> Stage:
        return replace(self, masks=(mask, *self.masks))

    def arguments(self) -> list[str]:
        shown = {name: _show(value) for name, (value, _) in self.hyperparams.items()}
        shown |= {name: _show_setting(value) for name, value in self.settings.items()}
        return [f"{name}={text}" for name, text in shown.items()] + list(map(repr, self.storage))

    def selections(self) -> list[str]:
        return [_show_mask(mask) for mask in self.masks]

    def __repr__(self) -> str:
        call = f"{self.factory}({', '.join(self.arguments())})"
        for mask in reversed(self.selections()):
            call = f"masked({call}, {mask})"
        return call


def first_with(role: Role, stages: Sequence[Stage]) -> Any:
    return next((stage for stage in stages if stage.role is role), None)


def summing_place(stages: Sequence[Stage]) -> int:
    """Where partial sums are added up: as late as can be, so that held calls send nothing."""
    return next((i for i, stage in enumerate(stages) if not stage.linear), len(stages))


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return "<tensor>"
    if is_tree(value):
        return "<by leaf>"
    return "<schedule>" if callable(value) else f"{value:.10g}"


def _show_setting(value: Any) -> str:
    """Ranks compare this text, so it must hold no address."""
    return "<function>" if callable(value) else repr(value)


def _show_mask(mask: Selector) -> str:
    if hasattr(mask, "label"):
        return f"<label {mask.label!r}>"
    globs = isinstance(mask, list | tuple) and len(mask) < 5 and all(type(m) is str for m in mask)
    return repr(mask) if globs or isinstance(mask, str) else "<mask>"
