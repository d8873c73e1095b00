"""The first state: a place and a starting value for each stage's slots."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.kinds import Watching
from gradtx.core.plan import NUMBERS, OVERRIDES, Chunks, Column, Entry
from gradtx.core.stage import (
    CopyOfParams,
    Count,
    Number,
    PerElement,
    PerLeaf,
    Role,
    Row,
    Setup,
    Slot,
    Stage,
    Tensors,
)
from gradtx.distributed.drift import refuse_unknown_peers
from gradtx.distributed.dtensors import DTensorForm, form_of, local
from gradtx.layout.layout import Layout
from gradtx.layout.paths import flatten, paths_of
from gradtx.layout.state_keys import leaves_by_key
from gradtx.transformation.chunks import first_chunks, hollow_chunks
from gradtx_kernels.formats import Bfloat16, Format, Logarithmic, Remainder
from gradtx_kernels.internals import transformed
from gradtx_kernels.norms import widest

_FORMATS = {16: Bfloat16(), 8: Logarithmic()}


@dataclasses.dataclass
class Slots:
    """Collects the first state's tensors, and the plan's description of them, stage by stage."""

    layout: Layout
    params: Sequence[Tensor]  # This rank's piece of each leaf.
    skips_missing: bool
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    starts: list[float] = dataclasses.field(default_factory=list)
    chunks: list[Chunks] = dataclasses.field(default_factory=list)
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    trees: dict[str, dict[str, DTensorForm | None]] = dataclasses.field(default_factory=dict)
    leaf_of: dict[str, int] = dataclasses.field(default_factory=dict)
    specs: dict[str, Any] = dataclasses.field(default_factory=dict)
    rows: dict[str, Row] = dataclasses.field(default_factory=dict)
    whole: list[str] = dataclasses.field(default_factory=list)
    window: str | None = None  # The name of the `accumulate` stage, once it has been added.

    def __post_init__(self) -> None:
        leaves, ranks = self.layout.everywhere, self.layout.ranks
        for key in (outcomes.STEP, outcomes.SKIPPED, outcomes.IN_A_ROW, outcomes.OUTCOME):
            self._number(key, Number(0, torch.int64))
        self._number(outcomes.NORM, Number(-1))
        self._number(outcomes.LEAF_NORMS, Number(-1), leaves)
        for key, extent in (
            (outcomes.NANS, leaves),
            (outcomes.INFS, leaves),
            (outcomes.BAD_RANKS, ranks),
        ):
            self._number(key, Number(), extent)
        for key in outcomes.REJECTION:
            self._number(key, Number())

    def add(self, place: int, name: str, stage: Stage, reduced: bool) -> None:
        """Add a stage's slots. `reduced` says that `shard_reduce` comes before the stage."""
        layout, groups = self.layout, self.layout.selected(place)
        params = [piece for i in groups for piece in self.params[layout.spans[i]]]
        leaves = tuple(leaf.number for leaf in layout.reaching(place))
        self.window = name if stage.role is Role.WINDOW else self.window
        if stage.role is Role.WINDOW and reduced and layout.topology.data:
            self._number(f"{name}/{outcomes.OWN_FAULT}", Number())
        if isinstance(stage, Watching):
            self._reports(name, stage.reports)
        if stage.needs_value:
            self._carry_value(name)
        slot: Slot
        for what, slot in stage.init(
            Setup(name, layout, groups, params, self.skips_missing)
        ).items():
            key = f"{name}/{what}"
            match slot:
                case Number():
                    self._number(key, slot)
                case PerLeaf(start, dtype):
                    self._number(key, Number(start, dtype), leaves)
                    self.entries[key] = self.entries[key]._replace(start=start)
                case Count():
                    self._number(
                        key, Number(0, torch.int64), leaves if self.skips_missing else None
                    )
                    self.entries[key] = self.entries[key]._replace(counts=True)
                case PerElement():
                    for i in groups:
                        self._moment(key, i, slot, stage, reduced)
                case CopyOfParams(some, None):
                    for i in some:
                        format = Format(layout.groups[i].compute)
                        self._chunks(key, i, layout.is_sliced(i), None, format)
                case CopyOfParams(some, int(bits)):
                    for i in some:
                        self._chunks(key, i, layout.is_sliced(i), 0, Remainder(bits=bits))
                case Tensors(tree, _, rows) if rows is not None:
                    self._batches(name, tree, rows)
                case Tensors(tree, whole):
                    self._tree(name, tree)
                    self.whole += [name] * whole
                    own = {key: self.tensors[f"{name}/{key}"] for key in self.trees[name]}
                    leaf_of = leaves_by_key(own, layout.reaching(place))
                    self.leaf_of |= {f"{name}/{key}": number for key, number in leaf_of.items()}

    def finished(self, hyperparams: int) -> dict[str, Tensor]:
        home = self.layout.home
        numbers = torch.tensor(self.starts, dtype=widest(home), device="cpu").to(home)
        small = {OVERRIDES: numbers.new_zeros(2 * hyperparams), NUMBERS: numbers}
        return for_each_member(small | self.tensors, self.params)

    def _reports(self, stage: str, names: Sequence[str]) -> None:
        if outcomes.CLIPPED not in self.entries:
            self._number(outcomes.CLIPPED, Number(-1))
        for name in names:
            if name == "grad_norm" or outcomes.TRACKED + name in self.entries:
                raise ValueError(
                    f"{stage} reports {name!r}, which the report has already; drop or rename it"
                )
            self._number(outcomes.TRACKED + name, Number(), self.layout.everywhere)

    def _carry_value(self, name: str) -> None:
        """Prepare for a stage that needs the loss, which a window must then accumulate too."""
        if self.window and f"{self.window}/value" not in self.entries:
            self._number(f"{self.window}/value", Number())
        # `gx.Optimizer` checks at its step instead, as DDP may wrap the model after `init`.
        if not self.skips_missing:
            refuse_unknown_peers(self.layout.topology, f"{name} sees only this rank's value=")

    def _number(self, key: str, slot: Number, extent: tuple[int, ...] | None = None) -> None:
        shape = slot.shape if extent is None else (len(extent),)
        self.entries[key] = Entry(
            len(self.starts), extent, slot.dtype or widest(self.layout.home), shape
        )
        self.starts += [slot.start] * (1 if extent is None else len(extent))

    def _chunks(
        self, name: str, i: int, sliced: bool, start: float | None, format: Format, seed: int = 0
    ) -> None:
        packing = self.layout.groups[i].packed(sliced)
        columns = []
        for part in format.parts:
            stem = f"{name}:{part.name}" if part.name else name
            keys = tuple(f"{stem}/{i}.{n}" for n in range(len(packing.lengths)))
            columns.append(Column(keys, i, sliced, part, packing.by_span(part.span)))
        self.chunks.append(Chunks(name, i, sliced, start, format, seed, tuple(columns)))
        made, layout = self.chunks[-1:], self.layout
        # `gx.Optimizer` allocates its moments at its first step, as torch's optimizers do.
        self.tensors |= (
            hollow_chunks(made, layout)
            if self.skips_missing
            else first_chunks(made, layout, self.params)
        )

    def _moment(self, name: str, i: int, slot: PerElement, stage: Stage, reduced: bool) -> None:
        group, (bits, seed) = (
            self.layout.groups[i],
            _storage_of(stage, name.partition("/")[2], slot),
        )
        if bits in _FORMATS and group.dtype.is_complex:
            raise TypeError(
                f"{name} cannot be stored in {bits} bits, as {group.leaves[0].path!r} is complex; "
                "mask it out, or train torch.view_as_real of it"
            )
        format = _FORMATS.get(bits) or Format(group.compute)
        self._chunks(name, i, reduced and self.layout.is_sliced(i), slot.start, format, seed)

    def _batches(self, name: str, batches: Mapping[str, Tensor], rows: Mapping[str, Row]) -> None:
        self.trees[name] = dict.fromkeys(batches)
        self.tensors |= {f"{name}/{key}": batch for key, batch in batches.items()}
        self.whole.append(name)
        for key, row in rows.items():
            self.rows[f"{name}/{key}"] = row._replace(batch=row.batch and f"{name}/{row.batch}")
            self.leaf_of[f"{name}/{key}"] = row.leaf

    def _tree(self, name: str, tree: Any) -> None:
        leaves, spec = flatten(tree)
        keys = [
            None if x is None else path or "state"
            for path, x in zip(paths_of(spec), leaves, strict=True)
        ]
        named = {key: leaf for key, leaf in zip(keys, leaves, strict=True) if key}
        self.trees[name] = {key: form_of(leaf) for key, leaf in named.items()}
        self.specs[name] = spec, keys
        self.tensors |= {f"{name}/{key}": local(leaf) for key, leaf in named.items()}


def _storage_of(stage: Stage, name: str, slot: PerElement) -> tuple[int, int]:
    """The bits and the rounding seed that a slot is stored with.

    A format that names the slot overrides the slot's `least_bits`.
    """
    for bits, seed, named in stage.storage:
        if named in (name, None):
            return bits if named else max(bits, slot.least_bits), seed
    return 32, 0


def for_each_member(tensors: dict[str, Tensor], params: Sequence[Tensor]) -> dict[str, Tensor]:
    """Under vmap, a copy of the tensors for each member, so that they can be donated later."""
    if not (transformed() and params):
        return tensors
    zero = partial(params[0].new_zeros, ())
    return {key: x + zero(dtype=x.dtype, device=x.device) for key, x in tensors.items()}
