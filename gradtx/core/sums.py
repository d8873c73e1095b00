"""Sums over ranks of the gradient in flight."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import as_scalar
from gradtx.core.lane import Lane
from gradtx.core.run import Run
from gradtx.ranks.parts import add_up_parts
from gradtx_kernels import Column, Expr, statistics, where


def numerator(run: Run, lane: Lane, divisor: Tensor | None = None) -> Expr:
    """The lane's gradient as a sum over its items, or zero if it does not count."""
    items = as_scalar(lane.group.spread.pooled, run.plan.layout.home) if lane.pooled else run.weight
    if items is not None:
        run.multiply([lane], items)
    if divisor is not None:
        run.multiply([lane], run.once(inverse, divisor))
    value, gate = run.value(lane), run.gate_of(lane)
    return value if lane.expr is None else where(gate, value, 0)


def inverse(total: Tensor) -> Tensor:
    """One over a number of items, where there are any."""
    return 1 / torch.where(total == 0, 1, total)


def note_own_faults(run: Run, lane: Lane, column: Column) -> None:
    """Once ranks have been summed, nobody can tell whose gradient was bad."""
    if run.checks_left:
        found = statistics(column)[1:].sum().to(run.plan.layout.home)
        lane.own_faults = found if lane.own_faults is None else lane.own_faults + found


def settle(run: Run) -> None:
    """Add up `Partial` gradients, and the copies of weights tied across pipeline stages."""
    columns = []
    for lane in run.lanes:
        if lane.group.spread.unsettled:
            columns.append((lane.group, run.materialise(lane)))
            note_own_faults(run, lane, columns[-1][1])
    add_up_parts(columns, run.plan.layout.topology)
