"""The plan: the static half of a state. It says what each of the state's tensors is."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from gradtx.core.stage import Row, Stage
from gradtx.distributed.dtensors import DTensorForm
from gradtx.layout.layout import Layout
from gradtx_kernels import dispatch
from gradtx_kernels.formats import Format, Part
from gradtx_kernels.packing import Packing

NUMBERS = "numbers"  # All small state, in one tensor that a donated call writes in place.
OVERRIDES = "hyperparams"  # For each hyperparameter: whether it was set, and to what.
POSITION = "accumulate/position"  # The calls in the open window.
plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()
_recent: deque[Plan] = deque(maxlen=16)  # So that a loop that calls `init` does not recompile.


def stage_names(stages: Sequence[Stage]) -> list[str]:
    """Each stage's name, which is that of its factory. Repeats get `_1`, `_2`."""
    names, repeats = dict.fromkeys(("report", OVERRIDES)), Counter[str]()
    for stage in stages:
        name = stage.factory
        while name in names:
            repeats[stage.factory] += 1
            name = f"{stage.factory}_{repeats[stage.factory]}"
        names[name] = None
    return list(names)[2:]


class Entry(NamedTuple):
    """A number or a vector in the state's `NUMBERS`, and the form in which it is saved."""

    offset: int
    extent: tuple[int, ...] | None  # The leaves or ranks that a vector is over. None for a number.
    dtype: torch.dtype
    shape: tuple[int, ...]
    counts: bool = False  # Whether the entry is a stage's `Count`.
    start: float | None = None  # The initial value of a `PerLeaf`. None for other slots.

    @property
    def place(self) -> int | slice:
        end = self.offset + len(self.extent or ())
        return self.offset if self.extent is None else slice(self.offset, end)


@dataclass(frozen=True)
class Column:
    """The flat tensors that hold one part of a format, for one group's leaves."""

    keys: tuple[str, ...]  # The tensors' keys in the state.
    group: int
    sliced: bool
    part: Part
    packing: Packing = field(repr=False)


@dataclass(frozen=True)
class Chunks:
    """A value for each element of one group's leaves, such as a moment, in flat tensors."""

    name: str  # "stage/slot"
    group: int
    sliced: bool
    start: float | None  # The initial value, or None for a copy of the parameters.
    format: Format
    seed: int  # For stochastic rounding.
    columns: tuple[Column, ...]

    @property
    def keys(self) -> list[str]:
        return [key for column in self.columns for key in column.keys]


@dataclass(eq=False)  # Not frozen, or Dynamo would walk all of it.
class Plan:
    """The static half of a state: its layout, what its tensors hold, and its cached programs."""

    layout: Layout
    names: tuple[str, ...]  # The stages' names.
    structure: tuple[Any, ...]
    tensors: dict[str, tuple[torch.Size, torch.dtype, torch.device]]
    entries: dict[str, Entry]
    chunks: tuple[Chunks, ...]
    # By stage, the keys of the tensors in its `Tensors` slot, each with its DTensor form.
    trees: dict[str, dict[str, DTensorForm | None]]
    specs: dict[str, Any]  # By stage, the pytree structure of those tensors.
    leaf_of: dict[str, int]  # By key, the leaf's number for each such tensor that belongs to one.
    rows: dict[str, Row]  # By a checkpoint's key, where one leaf's part lies in a batched tensor.
    whole: tuple[str, ...]  # The stages whose own tensors are about whole leaves.
    skips_missing: bool  # A leaf without a gradient is left alone, not given zeros.
    every: int | None  # The calls in a window. None without a window, or if only `flush` closes it.
    windowed: bool
    scale: str | None  # The key of the loss scale.
    key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self.programs: dict[Any, Any] = {}
        self.calls: dict[Any, Any] = {}  # The prepared calls.
        self._backend = dispatch.forced()
        # The order of the leaves' gradients in backward, once the data ranks have agreed on it.
        self.turns: list[int] | None = None
        self.batches: dict[str, tuple[int, ...]] = {}  # The numbers of each batch's leaves.
        for row in (row for row in self.rows.values() if row.batch):
            self.batches[str(row.batch)] = (*self.batches.get(str(row.batch), ()), row.leaf)
        # The keys of the tensors that donation marks as used up. One for each stage is enough, as
        # two states share either all of a stage's tensors or none.
        stages = {key.partition("/")[0]: key for key in self.tensors if "/" in key}
        self.marked = [NUMBERS, *stages.values()]
        # The stages whose state is rounded to a narrow format, and so cannot be differentiated.
        self.narrow = [
            x.name.partition("/")[0] for x in self.chunks if type(x.format) is not Format
        ]

    def follow_backend(self) -> None:
        """Forget the prepared calls if the forced back end has changed. `init` calls this."""
        if (backend := dispatch.forced()) != self._backend:
            self._backend, self.calls = backend, {}

    def __deepcopy__(self, _: Any) -> Plan:
        return self

    def __reduce__(self) -> Any:
        return make_plan, tuple(self._parts().values())

    def _parts(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "key"}

    def with_own_counts(self) -> Plan:
        """The plan in which each leaf has its own counts."""
        entries, offset = {}, 0
        for key, entry in self.entries.items():
            if entry.counts:
                leaves = self.layout.reaching(self.names.index(key.partition("/")[0]))
                entry = entry._replace(extent=tuple(x.number for x in leaves), shape=(len(leaves),))
            entries[key] = entry._replace(offset=offset)
            offset += 1 if entry.extent is None else len(entry.extent)
        tensors = self.tensors | {NUMBERS: (torch.Size([offset]), *self.tensors[NUMBERS][1:])}
        return make_plan(*(self._parts() | {"entries": entries, "tensors": tensors}).values())


def make_plan(*parts: Any) -> Plan:
    """The plan of these parts. Equal plans are one object, so a second `init` compiles nothing."""
    topology = parts[0].topology
    mesh = topology.mesh is not None and id(topology.mesh)
    key = hashlib.sha256(repr((parts, mesh)).encode()).hexdigest()
    plan = plans.setdefault(key, Plan(*parts, key=key))  # type: ignore[misc]
    plan.turns = None
    plan.follow_backend()
    # Keeping a distributed plan would keep its process group alive.
    if not topology.process_group and plan not in list(_recent):
        _recent.append(plan)
    return plan
