"""The part of the state that remembers what happened, kept on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradtx.layout.layout import Layout
from gradtx_kernels import widest

if TYPE_CHECKING:
    from gradtx.core.run import Run

STEP, SKIPPED, IN_A_ROW = "report/step", "report/skipped", "report/skipped_in_a_row"
OUTCOME = "report/outcome"  # Of the last call: an index into OUTCOMES.
NORMS = "report/norms"  # The whole gradient's, then each leaf's. -1 until measured.
# Of the latest rejection:
FAULTS = "report/faults"  # NaN and inf counts by leaf.
BAD_RANKS = "report/bad_ranks"
REJECTION = "report/rejection"  # Its outcome, the step before it, the scale before and after.

OUTCOMES = ("new", "applied", "accumulating", "empty", "nonfinite", "spike")
NEW, APPLIED, ACCUMULATING, EMPTY, NONFINITE, SPIKE = range(6)


def blank(layout: Layout) -> dict[str, Tensor]:
    home, leaves, team = layout.home, len(layout.paths), layout.topology.team
    counts = (STEP, SKIPPED, IN_A_ROW, OUTCOME)
    return {key: torch.zeros((), dtype=torch.int64, device=home) for key in counts} | {
        NORMS: torch.full((1 + leaves,), -1, dtype=widest(home), device=home),
        FAULTS: torch.zeros((2, leaves), dtype=widest(home), device=home),
        BAD_RANKS: torch.zeros(team.size if team else 0, dtype=torch.bool, device=home),
        REJECTION: torch.zeros(4, dtype=widest(home), device=home),
    }


def record_norms(run: Run, norm: Tensor, leaf_norms: Tensor) -> None:
    norms = torch.cat([norm.unsqueeze(0), leaf_norms]).detach()
    if run.scale is not None:
        norms = norms / run.scale.detach()
    run.new[NORMS] = norms if run.gate is None else torch.where(run.gate, norms, run.new[NORMS])


def close(run: Run, held: bool) -> None:
    """Enter the call's outcome."""
    old, new, verdict = run.old, run.new, run.verdict
    outcome = torch.full_like(old[OUTCOME], ACCUMULATING if held else APPLIED)
    if not held:
        new[STEP] = old[STEP] + (1 if run.gate is None else run.gate)
        if run.gate is not None:
            outcome = torch.where(run.gate, outcome, EMPTY)
    new[OUTCOME] = outcome
    if verdict is None:
        return

    # A micro-batch can be rejected in the same call that applies the rest of its window.
    cause = torch.where(verdict.finite, NEW if run.spike is None else run.spike * SPIKE, NONFINITE)
    rejected = cause != NEW
    new[OUTCOME] = torch.where(rejected & (outcome != APPLIED), cause, outcome)
    new[SKIPPED] = old[SKIPPED] + rejected
    streak = torch.where(rejected, old[IN_A_ROW] + 1, 0)
    judged = verdict.judged
    new[IN_A_ROW] = streak if judged is None else torch.where(judged, streak, old[IN_A_ROW])

    key, wide = run.plan.scale, old[REJECTION].dtype
    scales = (old[key], new[key]) if key else (cause * 0, cause * 0)
    rejection = torch.stack([value.detach().to(wide) for value in (cause, old[STEP], *scales)])
    new[REJECTION] = torch.where(rejected, rejection, old[REJECTION])
    new[FAULTS] = torch.where(rejected, verdict.faults, old[FAULTS])
    new[BAD_RANKS] = torch.where(rejected, verdict.bad_ranks, old[BAD_RANKS])
