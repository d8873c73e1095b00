"""One call: the gradient in flight, and the new state as it takes shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtx.core.lane import Lane, both, factors
from gradtx.core.plan import Plan
from gradtx.ranks import slices
from gradtx.ranks.dtensors import form_of, local
from gradtx_kernels import Blank, Column, Expr, Leaves, Packed, evaluate, read, where

if TYPE_CHECKING:
    from gradtx.core.measure import Measurement


@dataclass(eq=False)
class Run:
    plan: Plan
    old: Mapping[str, Tensor]
    new: dict[str, Tensor]
    lanes: list[Lane]
    steps: bool  # Whether the result is new parameters, not updates.
    donates: bool
    closes: bool  # Whether this call closes the window.
    keywords: Mapping[str, Any]  # For users' transforms.
    ord: float  # The norm that a check measures, for a later clip to use.
    checks_left: int
    before_write: Callable[[], None]
    in_place: bool = False

    weight: Tensor | None = None  # How many items the gradient is a mean over. None is 1.
    live: Tensor | None = None  # That is more than none.
    ok: Tensor | None = None  # No stage has rejected it.
    scale: Tensor | None = None  # What it is still scaled by.
    reduced: bool = False  # It is the mean over the data ranks.

    measured: Measurement | None = None  # Of the gradient as it is now.
    fresh: bool = True  # No norm of this gradient has been reported yet.
    verdict: Measurement | None = None  # Of the checks so far.
    spike: Tensor | None = None

    _pending: list[tuple[str, Tensor, Tensor | None]] = field(default_factory=list)
    _memo: dict[Any, Any] = field(default_factory=dict)

    def once(self, function: Callable[..., Any], *scalars: Tensor | None) -> Any:
        """Share scalar arithmetic between lanes: on a GPU each operation is a launch."""
        key = (function, *map(id, scalars))
        if key not in self._memo:
            self._memo[key] = function(*scalars), scalars
        return self._memo[key][0]

    @property
    def gate(self) -> Tensor | None:
        """Whether the gradient counts. The device knows; kernels select on it."""
        return self.once(both, self.ok, self.live)

    def gate_of(self, lane: Lane) -> Tensor | None:
        return self.ok if lane.pooled else self.gate

    def reweigh(self, weight: Tensor) -> None:
        self.weight, self.live = weight, weight != 0

    def multiply(self, lanes: Sequence[Lane], factor: Tensor) -> None:
        for lane in lanes:
            held = lane.multiplier
            lane.multiplier = factor if held is None else self.once(torch.mul, held, factor)
        whole = len(lanes) == len(self.lanes)
        self.measured = self.measured.times(factor) if self.measured and whole else None

    def value(self, lane: Lane) -> Expr:
        """The lane's gradient. A rejected one is zeros, so that later stages never see NaN."""
        gate = self.gate_of(lane)
        value = lane.expr
        if value is None:
            value = read(lane.source) if gate is None else where(gate, read(lane.source), 0)
        if lane.multiplier is not None:
            coarse, fine = self.once(factors, lane.multiplier, gate)
            value = value * coarse * fine
        return value

    def rewrite(self, lane: Lane, value: Expr) -> None:
        lane.expr, lane.multiplier, self.measured = value, None, None

    def restart(self, lane: Lane, source: Column) -> None:
        lane.source, lane.part, lane.expr, lane.multiplier = source, None, None, None
        self.measured = None

    def raw_param(self, lane: Lane) -> Expr:
        """The parameters of the elements that the lane covers."""
        assert lane.params is not None
        return read(lane.param_pieces.mine if lane.sliced else lane.params)

    def param(self, lane: Lane) -> Expr:
        """The same, from the master weights if there are any for those elements."""
        raw, master = self.raw_param(lane), lane.master
        if master is None or lane.packing is not lane.group.slice:
            return raw
        # `step` leaves each parameter equal to its master, rounded, unless someone has set it.
        return where(master.rounded(lane.group.dtype) == raw, master, raw) if self.steps else master

    def flush(self, lane: Lane, *stores: tuple[Expr, Column | Blank]) -> list[Column]:
        """One pass over the lane: these stores, and all of its state that waits to be written."""
        group, writes = lane.group, list(lane.writes.values())
        if self.in_place:
            self.before_write()
        state = [
            (value, old if self.in_place else Blank(buffer.packing, group.compute))
            for buffer, old, value in writes
        ]
        columns = evaluate([*state, *stores], group.compute, group.device)
        for (buffer, _, _), column in zip(writes, columns, strict=False):
            self.new.update(zip(buffer.keys, column.tensors, strict=True))
        lane.writes.clear()
        return columns[len(writes) :]

    def materialise(self, lane: Lane) -> Packed:
        """The lane's gradient in fresh chunks."""
        (column,) = self.flush(lane, (self.value(lane), Blank(lane.packing, lane.group.compute)))
        assert isinstance(column, Packed)
        self.restart(lane, column)
        return column

    def whole(self, lane: Lane, column: Column) -> list[Tensor]:
        """A column that covers what the lane does, as this rank's leaves in their shapes."""
        if lane.sliced:
            assert isinstance(column, Packed)
            column = slices.join(lane.group, column, self.plan.layout.topology)
        pairs = zip(column.leaves(), lane.group.shapes, strict=True)
        return [leaf.view(shape) for leaf, shape in pairs]

    def whole_params(self, lane: Lane) -> list[Tensor]:
        assert lane.params is not None
        if lane.master is not None and lane.packing is lane.group.slice:
            group, store = lane.group, (self.param(lane), Blank(lane.packing, lane.group.compute))
            return self.whole(lane, evaluate([store], group.compute, group.device)[0])
        return lane.params.tensors

    def resume(self, lane: Lane, leaves: Leaves) -> None:
        """Go on from whole leaves."""
        self.restart(lane, slices.cut(lane.group, leaves) if lane.sliced else leaves)

    def propose(self, key: str, value: Tensor) -> None:
        self._pending.append((key, value, self.live))

    def commit(self) -> None:
        """Keep the proposed state, unless the gradient that it came from was rejected."""
        for key, value, live in self._pending:
            gate, form = self.once(both, self.gate, live), form_of(value)
            value, old = local(value), local(self.old[key])
            kept = value if gate is None else torch.where(gate.to(value.device), value, old)
            self.new[key] = form.wrap(kept) if form else kept
        self._pending.clear()


@dataclass(frozen=True)
class Turn:
    """One stage's view of a run."""

    run: Run
    name: str
    lanes: list[Lane]  # Those that its masks select.
    hyper: dict[str, Tensor]

    def get(self, what: str) -> Tensor:
        return self.run.old[f"{self.name}/{what}"]

    def set(self, what: str, value: Tensor) -> None:
        self.run.new[f"{self.name}/{what}"] = value

    def propose(self, what: str, value: Tensor) -> None:
        """Set it if the step is not skipped."""
        self.run.propose(f"{self.name}/{what}", value)

    def has(self, lane: Lane, what: str) -> bool:
        return (f"{self.name}/{what}", lane.index) in self.run.plan.buffers

    def read(self, lane: Lane, what: str) -> Expr:
        """One of the stage's buffers."""
        buffer = self.run.plan.buffers[f"{self.name}/{what}", lane.index]
        return read(buffer.column(self.run.old))

    def write(self, lane: Lane, what: str, old: Expr, new: Any, *, gated: bool = True) -> None:
        """Replace what `read` gave, in the lane's next pass. A skipped step keeps the old bits."""
        buffer = self.run.plan.buffers[f"{self.name}/{what}", lane.index]
        value = where(self.run.gate if gated else None, new, old)
        lane.writes[buffer.name] = buffer, old.args[0], value

    def written(self, lane: Lane, what: str) -> Packed:
        return self.run.plan.buffers[f"{self.name}/{what}", lane.index].column(self.run.new)
