"""`report`: what the last call did, as Python values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core import outcomes
from gradtx.core.plan import NUMBERS
from gradtx.core.state import State, check_tensors, state_of
from gradtx.reporting import views, words
from gradtx.reporting.facts import Facts, Offender, Rejection
from gradtx.reporting.metrics import dynamic_scale, metrics
from gradtx.transformation.tuning import current
from gradtx.transforms.spikes import LOSSES, USUAL_NORM


@dataclass(frozen=True, repr=False)
class Report(Facts):
    """What a state has to tell. `str(report)` says it in sentences.

    Attributes:
        applied: Whether the last call moved the parameters.
        reason: If not: `"accumulating"`, `"nonfinite"`, `"empty"`, `"spike"`, or `"declined"`
            by the function of a `MultiSteps`. `None` otherwise, and before the first call.
        step: Applied updates.
        skipped: Rejected gradients.
        skipped_in_a_row: Those since the last accepted one.
        grad_norm: The latest measured, unscaled and before clipping. `None` until then.
        leaf_norms: The same, by path.
        loss_scale: The current scale, if the chain has one.
        learning_rate: The rate of the next update, times any `scale`, `scale_by_schedule` or
            `reduce_on_plateau` that multiplies it. The first, if leaves have several.
        offenders: Of the latest rejection: each bad leaf's `path`, `nans` and `infs`.
        bad_ranks: Of the latest rejection: the ranks whose own gradient was bad. Empty in a chain
            that does not communicate.
        stuck: Ten skips in a row, with the scale at its floor or with no dynamic scale.
        tracked: By name and then by path, what rules have reported of the last step.
        update_norms: Under `track_norms`, the norm of each leaf's last update, by path.
        param_norms: The same for its new weights.
        update_norm: That of all leaves together, or `None`.
        param_norm: Likewise.
        update_ratio: The first of those two over the second.
        clipped: Whether `clip_by_global_norm` scaled the last gradient down.

    >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
    >>> print(gx.report(tx.step({"w": torch.ones(2)}, tx.init(w), w)[1]))
    Step 1 was applied.
    """

    def __str__(self) -> str:
        return " ".join(words.sentences(self))

    def __repr__(self) -> str:
        return views.report_view(self).text()

    def _repr_html_(self) -> str:
        return views.report_view(self).html()


def report(state: Any) -> Report:
    """Say what the last call did, and why. It also takes a `gx.Optimizer`.

    It is the one call that waits for the device. It never communicates.

    >>> tx = gx.chain(gx.check_finite(), gx.sgd(0.1))
    >>> state = tx.init({"a": torch.ones(1), "b": torch.ones(2)})
    >>> _, state = tx.update({"a": torch.ones(1), "b": torch.tensor([torch.inf, 1.0])}, state)
    >>> gx.report(state).offenders
    (Offender(path='b', nans=0, infs=1),)
    """
    state = state_of(state, moments=False)
    plan, tensors = state._plan, state._tensors
    check_tensors(plan, tensors)
    with torch.no_grad():
        numbers = {key: value.item() for key, value in metrics(state).items()}
    paths, process_group = plan.layout.paths, plan.layout.topology.process_group
    small = tensors[NUMBERS].tolist()
    found: dict[str, Any] = {key: small[entry.place] for key, entry in plan.entries.items()}
    outcome = outcomes.OUTCOMES[int(found[outcomes.OUTCOME])]
    norm, leaf_norms = found[outcomes.NORM], found[outcomes.LEAF_NORMS]
    faults = zip(paths, map(int, found[outcomes.NANS]), map(int, found[outcomes.INFS]), strict=True)
    bad = zip(process_group.ranks if process_group else [], found[outcomes.BAD_RANKS], strict=True)
    cause, step, before, after = (found[key] for key in outcomes.REJECTION)
    has_rate = any("learning_rate" in stage.hyperparams for stage in state._stages)
    return Report(
        applied=outcome == "applied",
        reason=None if outcome in ("applied", "new") else outcome,
        step=int(numbers["step"]),
        skipped=int(numbers["skipped"]),
        skipped_in_a_row=int(numbers["skipped_in_a_row"]),
        grad_norm=None if norm < 0 else norm,
        leaf_norms={} if norm < 0 else dict(zip(paths, leaf_norms, strict=True)),
        loss_scale=numbers["loss_scale"] if plan.scale else None,
        learning_rate=numbers["learning_rate"] if has_rate else None,
        offenders=tuple(Offender(*fault) for fault in faults if any(fault[1:])),
        bad_ranks=tuple(rank for rank, was_bad in bad if was_bad),
        stuck=bool(numbers["stuck"]),
        **_tracked(paths, found, numbers),
        _rejection=Rejection(outcomes.OUTCOMES[int(cause)], int(step) + 1, before, after)
        if cause
        else None,
        _dynamic=dynamic_scale(state) is not None,
        _window=_window(state),
        _usual_norm=found.get(USUAL_NORM),
        _losses=tuple(found[key] for key in LOSSES if key in found),
    )


def _tracked(paths: Sequence[str], found: dict[str, Any], numbers: dict[str, Any]) -> Any:
    if found.get(outcomes.CLIPPED, -1) < 0:
        return {}
    keys = outcomes.tracked(found).items()
    rows = {name: dict(zip(paths, found[key], strict=True)) for name, key in keys}
    totals = "update_norm", "param_norm", "update_ratio", "clipped"
    return {"tracked": rows} | {key: numbers.get(key) for key in totals}


def _window(state: State) -> tuple[int, int | None]:
    """The calls that are held, and how many close the window."""
    if sizes := current(state, "every_k_schedule"):
        name, size = next(iter(sizes.items()))
        if held := int(state._read(f"{name}/mini_step")):
            return held, math.ceil(size)
    return state._position, state._plan.every
