"""The part of the state that says what happened, kept on the device."""

from collections.abc import Mapping, Sequence

from gradtx.core.grads import Grads, Statistics
from gradtx.core.value import Operand, Value, where
from gradtx_kernels import ir

STEP, SKIPPED, IN_A_ROW = "report/step", "report/skipped", "report/skipped_in_a_row"
OUTCOME = "report/outcome"  # What the last call did: an index into OUTCOMES.
NORM, LEAF_NORMS = "report/norm", "report/leaf_norms"  # -1 until measured.
# The latest rejection: its outcome, the step before it, and the loss scale before and after.
REJECTION = ("report/cause", "report/rejected_step", "report/scale_before", "report/scale_after")
NANS, INFS, BAD_RANKS = "report/nans", "report/infs", "report/bad_ranks"
# The entries of `track_norms`: each leaf's norms, or -1, and whether the gradient was clipped.
UPDATE_NORMS, PARAM_NORMS = "track_norms/update_norms", "track_norms/param_norms"
CLIPPED = "track_norms/clipped"
# A slot of an `accumulate` after `shard_reduce`: whether this rank has sent a NaN or an inf. Its
# value differs from rank to rank.
OWN_FAULT = "own_fault"
# The entries that checkpoints leave out, each with the value that it starts from.
UNSAVED = {f"accumulate/{OWN_FAULT}": 0, UPDATE_NORMS: -1, PARAM_NORMS: -1, CLIPPED: 0}

OUTCOMES = ("new", "applied", "accumulating", "empty", "nonfinite", "spike", "declined")
NEW, APPLIED, ACCUMULATING, EMPTY, NONFINITE, SPIKE, DECLINED = range(7)
SKIPS = OUTCOMES[NONFINITE:]


def with_norms(old: Mapping[str, Value], g: Grads, found: Statistics) -> dict[str, Value]:
    """The report's unscaled norms. They keep their old values if the gradient does not count."""
    pairs = {NORM: found.norm, LEAF_NORMS: found.leaf_norms}.items()
    return {key: where(g.gate, (norm / g.scale).detach(), old[key]) for key, norm in pairs}


def watched(g: Grads, update: Value, params: Value, gradient: Value | None) -> dict[str, Value]:
    """The new entries of `track_norms`. Pass `gradient` if no other stage has measured it."""
    g.ctx.effect("writes", attr=None)  # The writes do not depend on the effects after this mark.
    values = {UPDATE_NORMS: update, PARAM_NORMS: params, LEAF_NORMS: gradient}
    found = {
        key: g.ctx.leaf_norms(value, in_passing=True).detach()
        for key, value in values.items()
        if value is not None
    }
    if gradient is not None:
        found[NORM] = Value(ir.node("norm", found[LEAF_NORMS].node, attr=2.0))
    return found | {CLIPPED: g.clipped & g.gate}


def after_call(
    old: Mapping[str, Value], g: Grads, held: bool, scales: Sequence[Operand]
) -> dict[str, Operand]:
    """The entries that a call changes. `scales` is the loss scale before and after it."""
    outcome = where(held, ACCUMULATING, where(g.gate, where(g.moves, APPLIED, ACCUMULATING), EMPTY))
    new: dict[str, Operand] = {OUTCOME: outcome, STEP: old[STEP] + where(held, 0, g.gate & g.moves)}
    if (verdict := g.verdict) is None:
        return new
    cause = where(
        verdict.finite, where(verdict.spike, SPIKE, verdict.declined * DECLINED), NONFINITE
    )
    rejected = cause != NEW
    # A micro-batch can be rejected in the same call that applies the rest of its window.
    new[OUTCOME] = where(rejected & (outcome != APPLIED), cause, outcome)
    new[SKIPPED] = old[SKIPPED] + rejected
    new[IN_A_ROW] = where(verdict.judged, where(rejected, old[IN_A_ROW] + 1, 0), old[IN_A_ROW])
    latest = cause, old[STEP], *scales, verdict.nans, verdict.infs, verdict.bad_ranks
    pairs = zip((*REJECTION, NANS, INFS, BAD_RANKS), latest, strict=True)
    return new | {key: where(rejected, value, old[key]).detach() for key, value in pairs}
