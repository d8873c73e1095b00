"""Measuring the gradient in flight: one pass and one collective for the norm and the check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradtx.core import ledger
from gradtx.core.lane import Lane
from gradtx.core.run import Run
from gradtx.ranks.census import share_of, take_census
from gradtx_kernels import combine, statistics, upload, widest


@dataclass(frozen=True)
class Measurement:
    ord: float
    norm: Tensor
    finite: Tensor
    judged: Tensor | None  # Whether any rank had a gradient to judge. None is true.
    faults: Tensor  # NaN and inf counts by leaf.
    bad_ranks: Tensor

    def times(self, factor: Tensor) -> Measurement:
        """Factors are never negative, and not finite only if something is wrong."""
        return replace(self, norm=self.norm * factor, finite=self.finite & (factor < torch.inf))

    def then(self, later: Measurement) -> Measurement:
        """The verdict of two checks in one call: the first to reject explains it."""
        judged = None if self.judged is None or later.judged is None else self.judged | later.judged
        return replace(
            later,
            finite=self.finite & later.finite,
            judged=judged,
            faults=torch.where(self.finite, later.faults, self.faults),
            bad_ranks=torch.where(self.finite, later.bad_ranks, self.bad_ranks),
        )


def measure(run: Run, lanes: Sequence[Lane], ord: float, *, reported: bool) -> Measurement:
    """The norm and faults of these lanes over all ranks. `reported` says that none is masked."""
    if reported and run.measured and run.measured.ord == ord:
        return run.measured
    for lane in lanes:
        if lane.expr is not None:
            run.materialise(lane)
    layout = run.plan.layout
    topology, home = layout.topology, layout.home
    table = torch.zeros((3, len(layout.paths)), dtype=widest(home), device=home)
    own_faults = []
    for lane in lanes:
        part = statistics(lane.part or lane.source, ord).to(table)
        if not lane.pooled and run.live is not None:
            part = torch.where(run.live, part, 0)
        norms, faults = part[:1], part[1:]
        if lane.multiplier is not None:
            norms = norms * lane.multiplier
        if topology.team:
            own_faults.append(faults.sum() if lane.own_faults is None else lane.own_faults)
            distinct = lane.sliced or lane.part is not None or not lane.reduced
            share = share_of(lane.group.spread, topology, distinct=distinct)
            norms, faults = norms * share ** (1 / ord), faults * share
        # Under vmap, Inductor mixes the members if they are added to zeros that are not batched.
        rows = torch.cat([norms, faults])
        numbers = upload(lane.group.numbers, home)
        table = table + rows.new_zeros(table.shape).index_add(1, numbers, rows)

    # A multiplier that is not finite spoils a gradient that is. Times zero, it is NaN.
    multipliers = {id(m): m for lane in lanes if (m := lane.multiplier) is not None}
    spoiled = sum((m.detach() * 0 for m in multipliers.values()), table.new_zeros(()))
    if topology.team:
        live = table.new_ones(()) if run.live is None else run.live.to(table)
        bad = (sum(own_faults, table.new_zeros(())) > 0).to(table)
        own = bool(topology.data) and not run.reduced
        census = take_census(topology, table, torch.stack([spoiled, live]), bad, ord, own=own)
        norms, faults, (spoiled, voters), bad_ranks = census
        judged: Tensor | None = voters > 0
    else:
        norms, faults, judged = table[0], table[1:].detach(), run.live
        bad_ranks = run.old[ledger.BAD_RANKS]
    extreme = any(lane.source.dtype in (torch.float64, torch.complex128) for lane in lanes)
    norm = combine(norms, ord, extreme=extreme) if layout.paths else table.sum()
    finite = faults.sum() + spoiled == 0
    if topology.team and judged is not None:  # Experts are measured even where n is 0.
        finite = finite | ~judged
    result = Measurement(ord, norm, finite, judged, faults, bad_ranks)
    if reported:
        run.measured = result
        if run.fresh:
            run.fresh = False
            ledger.record_norms(run, norm, norms)
    return result
