"""The gradient as it passes from stage to stage."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradtx.core.context import Context
from gradtx.core.value import Operand, Value, lift, where
from gradtx_kernels import ir

_ONE = lift(1)


class Statistics(NamedTuple):
    """Of the whole gradient, over all ranks."""

    norm: Value
    leaf_norms: Value
    nans: Value  # By leaf.
    infs: Value
    finite: Value
    judged: Value  # Whether any rank had a gradient.
    bad_ranks: Value


class Verdict(NamedTuple):
    """Of the stages that may skip a step."""

    finite: Value
    spike: Value
    judged: Value
    # Of the first check to reject:
    nans: Value
    infs: Value
    bad_ranks: Value
    declined: Value = lift(0)  # By a function of the user's.


@dataclass(frozen=True)
class Grads:
    """`base * local * factor`: a mean over `weight` items, which counts if it is `ok`.

    The factors stay apart, so that the norm of a multiple needs no second pass.
    """

    ctx: Context = field(repr=False)
    base: Value
    ord: float  # That of the reported norm. Faults are counted while it is measured.
    local: Value = field(default_factory=lambda: _ONE)  # May differ by group and by rank.
    factor: Value = field(default_factory=lambda: _ONE)
    weight: Value = field(default_factory=lambda: _ONE)
    ok: Value = field(default_factory=lambda: _ONE)
    moves: Value = field(default_factory=lambda: _ONE)  # 0 for the zeros of a wrapper that waits.
    present: Value = field(default_factory=lambda: _ONE)  # For each leaf: whether it has one.
    scale: Value = field(default_factory=lambda: _ONE)  # The loss scale that is still on it.
    value: Value = field(default_factory=lambda: lift(0))  # The loss, a mean over the same items.
    rate: Value = field(default_factory=lambda: _ONE)  # Estimated by one stage for a later one.
    clipped: Value = field(default_factory=lambda: lift(0))  # By its global norm.
    verdict: Verdict | None = None
    # For groups that have been summed over ranks: what this rank sent, to tell whose was bad.
    sent: dict[int, ir.Node] = field(default_factory=dict)
    earlier_fault: Value = field(default_factory=lambda: lift(0))  # In what it sent before that.
    version: int = 0  # Counts the changes to `base` and `local`, alike on all ranks.

    @property
    def gate(self) -> Value:
        """Whether it counts."""
        return self.ok & (self.weight != 0)

    @property
    def values(self) -> Value:
        """Its elements. Those of a gradient that does not count are zeros, never NaN."""
        gate = self.ok & self._live
        # Clipping a huge gradient takes the multiplier below float32's range, so it is split.
        multiplier = self.local * self.factor
        multiplier = self.ctx.per_group(
            lambda i, _: 1 if multiplier.at(i).known == 1 else where(gate, multiplier, 0)
        )
        coarse = where(multiplier >= 2.0**-64, 1, 2.0**-64)
        return where(gate, self.base, 0) * coarse * (multiplier / coarse)

    @property
    def _live(self) -> Value:
        """Pre-reduced leaves hold other ranks' work, which this rank's weight says nothing of."""
        return self.items(self.weight) != 0

    @property
    def brought(self) -> Value:
        """For each leaf: whether it has a gradient over any items. Always 1 where none can miss."""
        return (
            self.present if self.present.node.known else self.present & self.ctx.joined(self._live)
        )

    def items(self, weight: Value) -> Value:
        """What turns each group's mean into a sum, if this rank has seen `weight` items."""
        ctx = self.ctx
        return ctx.per_group(lambda _, g: (not ctx.reduced and g.sharding.prereduced) or weight)

    def __mul__(self, factor: Operand) -> Grads:
        """Times a number that is not negative."""
        return replace(self, factor=self.factor * factor)

    def times(self, local: Value) -> Grads:
        """The same, for a number that may differ by group or by rank."""
        return replace(self, local=self.local * local, version=self.version + 1)

    def with_values(self, values: Operand) -> Grads:
        base = Value(lift(values).on(self.ctx.groups))
        return replace(
            self, base=base, local=_ONE, factor=_ONE, moves=_ONE, version=self.version + 1
        )

    def summed(self, sent: Value, total: Value) -> Grads:
        """After the groups in `sent` have been added up over ranks."""
        assert not isinstance(sent.nodes, ir.Node)
        return replace(self.with_values(total), sent={**sent.nodes, **self.sent})

    @property
    def summed_value(self) -> Value:
        """The loss summed over the items that count."""
        none = self.value.node.known == 0
        return self.value if none else where(self.gate, self.value * self.weight, 0)

    def mean_value(self) -> Value:
        """The loss, alike on all ranks. Under FSDP2 each comes with its own."""
        topology = self.ctx.layout.topology
        if not topology.process_group or topology.ranks == topology.size(topology.data):
            return self.value
        return self.ctx.sum_over_ranks(self.value / topology.ranks)[0]

    def norm(self, ord: float = 2.0) -> Value:
        return self.statistics(ord).norm

    def all_finite(self) -> Value:
        return self.statistics(self.ord).finite

    def own_fault(self, ord: float) -> Value:
        """Whether this rank has brought a NaN or an inf."""
        ctx = self.ctx
        _, nans, infs = ctx.measure(Value(self.base.on(ctx.groups) | self.sent), ord, False)
        found = _total(where(ctx.joined(self._live) & self.present, nans + infs, 0)) > 0
        return self.earlier_fault | found

    def statistics(self, ord: float) -> Statistics:
        ctx = self.ctx
        live, local = ctx.joined(self._live) & self.present, ctx.joined(self.local)
        norms, nans, infs = (
            where(live, row, 0) for row in ctx.measure(self.base, ord, ctx.reduced)
        )
        # A factor that is not finite spoils a gradient that is. Times zero, it is NaN.
        sums = [nans, infs, _total(local.detach() * 0), self.weight != 0]
        norms, nans, infs, spoiled, voters, bad_ranks = ctx.combine(
            norms * local, sums, self.own_fault(ord), ord, self.version
        )
        # Shares of a third do not add up exactly.
        nans, infs = (abs((1e-6 - row).floor()) for row in (nans, infs))
        finite = (_total(nans + infs) + spoiled == 0) & (self.factor < math.inf)
        norm = Value(ir.node("norm", norms.node, attr=ord)) * self.factor
        judged = voters > 0
        return Statistics(
            norm, norms * self.factor, nans, infs, finite | ~judged, judged, bad_ranks
        )

    def checked_again(self) -> Grads:
        """After a sum of gradients that passed a check, since that can overflow."""
        assert self.verdict is not None
        again = self.skip_unless(self.all_finite(), "nonfinite")
        assert again.verdict is not None
        return replace(
            again, verdict=again.verdict._replace(judged=self.verdict.judged | ~again.ok)
        )

    def skip_unless(self, passes: Value, reason: str) -> Grads:
        """Reject the gradient, as "nonfinite" or as a "spike", where `passes` is 0."""
        found = self.statistics(self.ord if reason == "nonfinite" else 2.0)
        faults = found.nans, found.infs, found.bad_ranks
        if reason == "spike":
            so_far = self.verdict or Verdict(_ONE, lift(0), found.judged & found.finite, *faults)
            verdict = so_far._replace(spike=so_far.spike | ~passes)
        else:
            so_far = self.verdict or Verdict(_ONE, lift(0), lift(0), *faults)
            pairs = zip(faults, (so_far.nans, so_far.infs, so_far.bad_ranks), strict=True)
            nans, infs, ranks = (where(so_far.finite, *pair) for pair in pairs)
            judged = so_far.judged | found.judged
            verdict = so_far._replace(
                finite=so_far.finite & passes, judged=judged, nans=nans, infs=infs, bad_ranks=ranks
            )
        return replace(self, ok=self.ok & passes, verdict=verdict)

    def reporting(self, given: Grads, passes: Value) -> Grads:
        """For the report alone: a wrapper has dropped the gradient `given` where `passes` is 0."""
        if given.ctx.place is not None:  # The leaves outside its mask have gone on.
            return self
        passes, earlier = passes | ~given.gate, self.verdict
        checked = replace(given, verdict=earlier)
        verdict = checked.skip_unless(passes | given.all_finite(), "nonfinite").verdict
        assert verdict is not None
        judged, declined = (
            given.gate | (earlier.judged if earlier else 0),
            verdict.declined | ~passes,
        )
        return replace(self, verdict=verdict._replace(judged=judged, declined=declined))


def _total(row: Value) -> Value:
    return row if row.node.extent is None else Value(ir.node("sum", row.node))


def inverse(items: Value) -> Value:
    """One over a number of items, where there are any."""
    return 1 / where(items == 0, 1, items)
