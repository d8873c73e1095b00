"""A report in plain sentences."""

from collections.abc import Iterator

from gradtx.display.numbers import counted, number
from gradtx.reporting.facts import Facts, Offender, Rejection

_NAMED = 5


def worst(report: Facts) -> list[Offender]:
    return sorted(report.offenders, key=lambda offender: -(offender.nans + offender.infs))


def sentences(report: Facts) -> Iterator[str]:
    rejection = report._rejection
    if rejection and report.reason == rejection.reason:
        what = "A micro-batch of step" if report._window[0] else "Step"
        yield f"{what} {rejection.step} was skipped: {_cause(report, rejection)}."
    else:
        yield _last_call(report)
        if rejection:
            yield (
                f"{counted(report.skipped, 'gradient has', 'gradients have')} been skipped, the "
                f"latest at step {rejection.step}: {_cause(report, rejection)}."
            )
    if rejection and rejection.reason == "nonfinite":
        if ranks := report.bad_ranks:
            more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
            named = ", ".join(map(str, ranks[:8]))
            yield f"It came from {'ranks' if len(ranks) > 1 else 'rank'} {named}{more}."
        if report.loss_scale is not None:
            before, after = number(rejection.scale_before), number(rejection.scale_after)
            moved = f"went from {before} to {after}" if before != after else f"stayed at {before}"
            when = "" if report.reason == rejection.reason else " at that step"
            yield f"The loss scale {moved}{when}."
    if rejection and report.skipped_in_a_row:
        yield _advice(report, rejection)


def _last_call(report: Facts) -> str:
    if report.applied:
        norm = report.grad_norm
        tail = (
            ""
            if norm is None or report.skipped_in_a_row
            else f", with a gradient norm of {number(norm)}"
        )
        return f"Step {report.step} was applied{tail}."
    if report.reason == "accumulating":
        held, every = report._window
        progress = f"{held} of {every} calls are in" if every else "waiting for flush=True"
        return f"Accumulating for step {report.step + 1}: {progress}."
    if report.reason == "empty":
        return f"Step {report.step + 1} was not applied: its total weight was 0."
    return "No step has been taken yet."


def _cause(report: Facts, rejection: Rejection) -> str:
    if rejection.reason == "spike":
        return _spike(report)
    if rejection.reason == "declined":
        return "should_skip_update_fn said so"
    offenders = worst(report)
    if not offenders:
        return "the scale or weight that the gradient was multiplied by was not finite"
    named = ", ".join(
        f"{offender.path or 'its tensor'} ({_faults(offender)})" for offender in offenders[:_NAMED]
    )
    rest = len(offenders) - _NAMED
    more = f" and {counted(rest, 'more leaf', 'more leaves')}" if rest > 0 else ""
    return f"the gradient was not finite in {named}{more}"


def _spike(report: Facts) -> str:
    """The report has the norms of the last gradient alone."""
    if report._losses and report.reason == "spike" and report.grad_norm is not None:
        loss, usual = map(number, report._losses)
        return (
            f"it was a spike, with a loss of {loss} where {usual} is usual, and a norm of "
            f"{number(report.grad_norm)} where {number(report._usual_norm or 0)} is"
        )
    if report._losses:
        return "its loss or its norm was a spike, far above the recent ones"
    if report.reason != "spike" or report.grad_norm is None or not report._usual_norm:
        return "its norm was a spike, far above the recent ones"
    path, norm = max(report.leaf_norms.items(), key=lambda pair: pair[1])
    return (
        f"its norm of {number(report.grad_norm)} was a spike, where {number(report._usual_norm)} "
        f"is usual, and was largest in {path or 'its tensor'} ({number(norm)})"
    )


def _faults(offender: Offender) -> str:
    counts = ((offender.nans, "NaN"), (offender.infs, "inf"))
    return ", ".join(f"{n:,} {kind}" for n, kind in counts if n)


def _advice(report: Facts, rejection: Rejection) -> str:
    streak = counted(report.skipped_in_a_row, "skip") + " in a row"
    look = "Look for NaN or inf in the data, the loss and the named layers, or lower the rate."
    if report.stuck:
        floor = " with the scale at its floor" if report._dynamic else ""
        return f"Training is stuck and needs action: {streak}{floor}. {look}"
    if rejection.reason != "nonfinite":
        return f"That is {streak}. Now and then this is normal; if it is frequent, check the data."
    # A scale that is not the chain's own is a GradScaler's.
    if report._dynamic or (rejection.scale_before and report.loss_scale is None):
        return f"That is {streak}, which is normal while the scale settles: no action is needed."
    return (
        f"That is {streak}. No dynamic scale will cure it, so it needs action if it recurs. {look}"
    )
