"""The part of the state that says what happened, kept on the device."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gradtx.core.grads import Grads, Statistics
from gradtx.core.value import Operand, Value, where
from gradtx_kernels import ir

STEP, SKIPPED, IN_A_ROW = "report/step", "report/skipped", "report/skipped_in_a_row"
OUTCOME = "report/outcome"  # What the last call did: an index into OUTCOMES.
NORM, LEAF_NORMS = "report/norm", "report/leaf_norms"  # -1 until measured.
# The latest rejection: its outcome, the step before it, and the loss scale before and after.
REJECTION = ("report/cause", "report/rejected_step", "report/scale_before", "report/scale_after")
NANS, INFS, BAD_RANKS = "report/nans", "report/infs", "report/bad_ranks"
# With a `Watching` stage: the prefix of each name that it reports, and whether the gradient was
# clipped, which is -1 until a step has been watched.
TRACKED, CLIPPED = "report/tracked/", "report/clipped"
# A slot of an `accumulate` after `shard_reduce`: whether this rank has sent a NaN or an inf. Its
# value differs from rank to rank.
OWN_FAULT = "own_fault"

OUTCOMES = ("new", "applied", "accumulating", "empty", "nonfinite", "spike", "declined")
NEW, APPLIED, ACCUMULATING, EMPTY, NONFINITE, SPIKE, DECLINED = range(7)
SKIPS = OUTCOMES[NONFINITE:]


def with_norms(old: Mapping[str, Value], g: Grads, found: Statistics) -> dict[str, Value]:
    """The report's unscaled norms. They keep their old values if the gradient does not count."""
    pairs = {NORM: found.norm, LEAF_NORMS: found.leaf_norms}.items()
    return {key: where(g.gate, (norm / g.scale).detach(), old[key]) for key, norm in pairs}


def tracked(keys: Iterable[str]) -> dict[str, str]:
    """The key of each name that is reported."""
    return {key.removeprefix(TRACKED): key for key in keys if key.startswith(TRACKED)}


def unsaved(keys: Collection[str]) -> dict[str, float]:
    """The entries that checkpoints leave out, each with the value that it starts from."""
    starts = {f"accumulate/{OWN_FAULT}": 0, CLIPPED: -1}
    starts |= dict.fromkeys(tracked(keys).values(), 0)
    return {key: start for key, start in starts.items() if key in keys}


def watched(g: Grads, reports: Mapping[str, Value], gradient: Value | None) -> dict[str, Value]:
    """The entries of a watched step. Pass `gradient` if no other stage has measured it."""
    found = {TRACKED + name: value.detach() for name, value in reports.items()}
    if gradient is not None:
        found[LEAF_NORMS] = g.ctx.leaf_norms(gradient, in_passing=True).detach()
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
