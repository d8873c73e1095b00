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
    """Each stage's factory; repeats get `_1`, `_2`."""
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
    extent: tuple[int, ...] | None  # The leaves or ranks of a vector.
    dtype: torch.dtype
    shape: tuple[int, ...]
    counts: bool = False  # It is a stage's `Count`.
    start: float | None = None  # Only a `PerLeaf` has one.

    @property
    def place(self) -> int | slice:
        end = self.offset + len(self.extent or ())
        return self.offset if self.extent is None else slice(self.offset, end)


@dataclass(frozen=True)
class Column:
    """The flat tensors that hold one part of a format, for one group's leaves."""

    keys: tuple[str, ...]  # Of those tensors in the state.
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
    start: float | None  # None for a copy of the parameters.
    format: Format
    seed: int  # Of its rounding.
    columns: tuple[Column, ...]

    @property
    def keys(self) -> list[str]:
        return [key for column in self.columns for key in column.keys]


@dataclass(eq=False)  # Not frozen, or Dynamo would walk all of it.
class Plan:
    layout: Layout
    names: tuple[str, ...]  # Of the stages.
    structure: tuple[Any, ...]
    tensors: dict[str, tuple[torch.Size, torch.dtype, torch.device]]
    entries: dict[str, Entry]
    chunks: tuple[Chunks, ...]
    trees: dict[str, dict[str, DTensorForm | None]]  # By stage, the tensors of its callback.
    specs: dict[str, Any]  # By stage, the structure that holds those.
    owners: dict[str, int]  # For those that belong to one leaf, its number.
    rows: dict[str, Row]  # By a checkpoint's key, the parts of those that are batches.
    whole: tuple[str, ...]  # The stages whose own tensors are about whole leaves.
    skips_missing: bool  # A leaf without a gradient is left alone, not given zeros.
    every: int | None  # The window, if calls close it.
    windowed: bool
    scale: str | None  # The key of the loss scale.
    key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self.programs: dict[Any, Any] = {}
        self.calls: dict[Any, Any] = {}  # Those that are prepared.
        self._backend = dispatch.forced()
        self.turns: list[int] | None = None  # The order of the leaves that ranks have agreed on.
        self.batches: dict[str, tuple[int, ...]] = {}  # The numbers of each one's leaves.
        for row in (row for row in self.rows.values() if row.batch):
            self.batches[str(row.batch)] = (*self.batches.get(str(row.batch), ()), row.leaf)
        # The tensors that donation marks. States share all of a stage's tensors, or none.
        stages = {key.partition("/")[0]: key for key in self.tensors if "/" in key}
        self.marked = [NUMBERS, *stages.values()]
        # The stages that round what they keep, which leaves nothing to differentiate.
        self.narrow = [
            x.name.partition("/")[0] for x in self.chunks if type(x.format) is not Format
        ]

    def follow_backend(self) -> None:
        """At `init`. Calls that were prepared for another back end are forgotten."""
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
    """Equal plans are one object, so a state from a second `init` does not recompile."""
    topology = parts[0].topology
    mesh = topology.mesh is not None and id(topology.mesh)
    key = hashlib.sha256(repr((parts, mesh)).encode()).hexdigest()
    plan = plans.setdefault(key, Plan(*parts, key=key))  # type: ignore[misc]
    plan.turns = None
    plan.follow_backend()
    if not topology.process_group and plan not in list(_recent):  # A group must be free to end.
        _recent.append(plan)
    return plan
