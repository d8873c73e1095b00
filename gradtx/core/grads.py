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
    """The norms and the counts of NaNs and infs of the whole gradient, over all ranks."""

    norm: Value
    leaf_norms: Value
    nans: Value  # By leaf.
    infs: Value
    finite: Value
    judged: Value  # Whether any rank had a gradient.
    bad_ranks: Value


class Verdict(NamedTuple):
    """The joint decision of the stages that may skip a step."""

    finite: Value
    spike: Value
    judged: Value
    # What the first check that rejected the gradient found:
    nans: Value
    infs: Value
    bad_ranks: Value
    declined: Value = lift(0)  # Whether a user's function dropped the gradient.


@dataclass(frozen=True)
class Grads:
    """A gradient, `base * local * factor`: a mean over `weight` items, which counts if it is `ok`.

    The factors stay apart, so that the norm of a multiple needs no second pass.
    """

    ctx: Context = field(repr=False)
    base: Value
    ord: float  # The order of the reported norm. The pass that takes it also counts NaNs and infs.
    local: Value = field(default_factory=lambda: _ONE)  # May differ by group and by rank.
    factor: Value = field(default_factory=lambda: _ONE)
    weight: Value = field(default_factory=lambda: _ONE)
    ok: Value = field(default_factory=lambda: _ONE)
    # 0 if the values are the zeros of a wrapper that did not run its inner chain.
    moves: Value = field(default_factory=lambda: _ONE)
    present: Value = field(default_factory=lambda: _ONE)  # Whether each leaf has a gradient.
    scale: Value = field(default_factory=lambda: _ONE)  # The loss scale not yet divided out.
    value: Value = field(default_factory=lambda: lift(0))  # The loss, a mean over the same items.
    # A learning rate that one stage has estimated for a later one.
    rate: Value = field(default_factory=lambda: _ONE)
    # Whether the gradient was clipped by its global norm.
    clipped: Value = field(default_factory=lambda: lift(0))
    verdict: Verdict | None = None
    # For groups that have been summed over ranks: what this rank sent, to find who sent a NaN.
    sent: dict[int, ir.Node] = field(default_factory=dict)
    # Whether this rank sent a NaN or an inf on any call of the window.
    earlier_fault: Value = field(default_factory=lambda: lift(0))
    version: int = 0  # Counts the changes to `base` and `local`, alike on all ranks.

    @property
    def gate(self) -> Value:
        """Whether the gradient counts: it is `ok`, and is over any items."""
        return self.ok & (self.weight != 0)

    @property
    def values(self) -> Value:
        """The gradient's elements. If it does not count they are zeros, never NaN."""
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
        """For each group, whether its gradient is over any items.

        Before `shard_reduce` a pre-reduced group always is: it holds other ranks' work, even if
        this rank's weight is 0.
        """
        return self.items(self.weight) != 0

    @property
    def brought(self) -> Value:
        """Whether each leaf has a gradient over any items. Always 1 if none can be missing."""
        return (
            self.present if self.present.node.known else self.present & self.ctx.joined(self._live)
        )

    def items(self, weight: Value) -> Value:
        """The factor that turns each group's mean into a sum, if this rank saw `weight` items."""
        ctx = self.ctx
        return ctx.per_group(lambda _, g: (not ctx.reduced and g.sharding.prereduced) or weight)

    def __mul__(self, factor: Operand) -> Grads:
        """The gradient times a number that is not negative."""
        return replace(self, factor=self.factor * factor)

    def times(self, local: Value) -> Grads:
        """The gradient times a number that is not negative, and may differ by group or by rank."""
        return replace(self, local=self.local * local, version=self.version + 1)

    def with_values(self, values: Operand) -> Grads:
        base = Value(lift(values).on(self.ctx.groups))
        return replace(
            self, base=base, local=_ONE, factor=_ONE, moves=_ONE, version=self.version + 1
        )

    def summed(self, sent: Value, total: Value) -> Grads:
        """The gradient with the values `total`, a sum over ranks to which this rank gave `sent`."""
        assert not isinstance(sent.nodes, ir.Node)
        return replace(self.with_values(total), sent={**sent.nodes, **self.sent})

    @property
    def summed_value(self) -> Value:
        """The loss summed over the items that count."""
        none = self.value.node.known == 0
        return self.value if none else where(self.gate, self.value * self.weight, 0)

    def mean_value(self) -> Value:
        """The loss, equal on all ranks. Under FSDP2 each rank brings its own, so it is averaged."""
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
        # A non-finite `local` spoils a finite gradient. Multiplying it by 0 shows that as a NaN.
        sums = [nans, infs, _total(local.detach() * 0), self.weight != 0]
        norms, nans, infs, spoiled, voters, bad_ranks = ctx.combine(
            norms * local, sums, self.own_fault(ord), ord, self.version
        )
        # Each of n copies counts 1/n, which may not add up exactly, so round up to whole counts.
        nans, infs = (abs((1e-6 - row).floor()) for row in (nans, infs))
        finite = (_total(nans + infs) + spoiled == 0) & (self.factor < math.inf)
        norm = Value(ir.node("norm", norms.node, attr=ord)) * self.factor
        judged = voters > 0
        return Statistics(
            norm, norms * self.factor, nans, infs, finite | ~judged, judged, bad_ranks
        )

    def checked_again(self) -> Grads:
        """Check a sum of gradients that each passed a check, since the sum can overflow."""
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
        """Note, for the report only, that a wrapper dropped `given` where `passes` is 0."""
        # A masked wrapper does not drop the leaves outside its mask.
        if given.ctx.place is not None:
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
    """One over a number of items, or 1 if there are none."""
    return 1 / where(items == 0, 1, items)
