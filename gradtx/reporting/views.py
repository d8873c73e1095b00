"""What a chain, a state and a report show of themselves. Only the report reads the device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradtx.core.plan import stage_names
from gradtx.core.stage import Stage
from gradtx.core.state import SPENT, State
from gradtx.ranks.dtensors import local
from gradtx.reporting.page import Page, Table
from gradtx.reporting.words import counted, number, sentences, worst

if TYPE_CHECKING:
    from gradtx.reporting.report import Report


def _size(n: float) -> str:
    power = min(int(math.log(max(n, 1), 1024)), 4)
    return f"{n / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def chain_view(stages: Sequence[Stage]) -> Page:
    rows = [
        (name, ", ".join(stage.arguments()), " and ".join(stage.selections()) or "all")
        for name, stage in zip(stage_names(stages), stages, strict=True)
    ]
    table = Table(("stage", "arguments", "leaves"), rows, most=40)
    return Page(f"Chain of {counted(len(stages), 'stage')}", [], [table])


def state_view(state: State) -> Page:
    plan, layout = state._plan, state._plan.layout
    elements = sum(sum(group.packing.sizes) for group in layout.groups)
    frozen = sum(outline is not None for outline in layout.frozen.values())
    notes = [
        f"{counted(len(layout.leaves), 'trained leaf', 'trained leaves')} with "
        f"{counted(elements, 'element')}, and {frozen:,} frozen."
    ]
    if team := layout.topology.team:
        notes.append(
            f"This is rank {team.rank} of {team.size}, in a mesh of {layout.topology.sizes}."
        )
    if plan.every:
        notes.append(f"The window holds {state._position} of {plan.every} calls.")
    memory = Counter[str]()
    spent = False
    for key, tensor in state._tensors.items():
        if hasattr(tensor, "numel"):  # tree_map may have put anything here.
            memory[key.partition("/")[0]] += local(tensor).numel() * tensor.itemsize
            spent |= hasattr(tensor, SPENT)
    if spent:
        notes.append("It has been donated, and cannot be used again.")
    groups = [
        (
            f"{str(group.dtype).removeprefix('torch.')} on {group.device}",
            f"{len(group.leaves):,}",
            f"{sum(group.packing.sizes):,}",
            len(group.packing.lengths),
            group.leaves[0].path,
        )
        for group in layout.groups
    ]
    ties = [(" = ".join(leaf.names), leaf.shape) for leaf in layout.leaves if len(leaf.names) > 1]
    tables = [
        Table(("stage", "memory"), [(name, _size(memory[name])) for name in plan.names], most=40),
        Table(("group", "leaves", "elements", "chunks", "first leaf"), groups),
        Table(("tied", "shape"), ties),
    ]
    return Page(f"State of {_size(memory.total())}", notes, tables, "bad" if spent else "plain")


def report_view(report: Report) -> Page:
    skipped = report.reason in ("nonfinite", "spike")
    verdict = (
        "applied" if report.applied else f"skipped ({report.reason})" if skipped else report.reason
    )
    scalars = {k: v for k, v in report.scalars().items() if k not in ("applied", "stuck")}
    finite = [(path, norm) for path, norm in report.leaf_norms.items() if math.isfinite(norm)]
    largest = [(path, number(norm)) for path, norm in sorted(finite, key=lambda pair: -pair[1])]
    offenders = [(o.path, f"{o.nans:,}", f"{o.infs:,}") for o in worst(report)] if skipped else []
    tables = [
        Table(list(scalars), [[number(value) for value in scalars.values()]]),
        Table(("not finite", "NaN", "inf"), offenders),
        Table(("largest finite gradients", "norm"), largest, most=5),
    ]
    tone = "bad" if report.stuck else "warn" if skipped else "good" if report.applied else "plain"
    title = f"Report: {'stuck' if report.stuck else verdict or 'no step yet'}"
    return Page(title, list(sentences(report)), tables, tone)
