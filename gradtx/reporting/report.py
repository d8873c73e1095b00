"""`report`: what the last call did, as Python values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gradtx.core import ledger
from gradtx.core.state import State, check_slots
from gradtx.reporting import views, words
from gradtx.reporting.metrics import dynamic_scale, metrics, state_of


class Offender(NamedTuple):
    """A leaf that held values that are not finite."""

    path: str
    nans: int
    infs: int


class Rejection(NamedTuple):
    """The latest rejected gradient."""

    reason: str
    step: int  # The update that it was meant for, from 1.
    scale_before: float
    scale_after: float


@dataclass(frozen=True, repr=False)
class Report:
    """What a state has to tell. `str(report)` says it in sentences.

    Attributes:
        applied: Whether the last call moved the parameters.
        reason: If not: `"accumulating"`, `"nonfinite"`, `"empty"` or `"spike"`. `None` otherwise,
            and before the first call.
        step: Applied updates.
        skipped: Rejected gradients.
        skipped_in_a_row: Those since the last accepted one.
        grad_norm: The latest measured, unscaled and before clipping. `None` until then.
        leaf_norms: The same, by path.
        loss_scale: The current scale, if the chain has one.
        learning_rate: The rate of the next update. The first, if the chain has several.
        offenders: Of the latest rejection: each bad leaf's `path`, `nans` and `infs`.
        bad_ranks: Of the latest rejection: the ranks whose own gradient was bad. Empty in a chain
            that does not communicate.
        stuck: Ten skips in a row, with the scale at its floor or with no dynamic scale.
    """

    applied: bool
    reason: str | None
    step: int
    skipped: int
    skipped_in_a_row: int
    grad_norm: float | None
    leaf_norms: dict[str, float]
    loss_scale: float | None
    learning_rate: float | None
    offenders: tuple[Offender, ...]
    bad_ranks: tuple[int, ...]
    stuck: bool
    _rejection: Rejection | None = None
    _dynamic: bool = False
    _window: tuple[int, int | None] = field(default=(0, None))

    def scalars(self) -> dict[str, float]:
        """The fields that are numbers and not `None`, for TensorBoard or W&B."""
        values = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return {key: float(v) for key, v in values.items() if isinstance(v, int | float)}

    def __str__(self) -> str:
        return " ".join(words.sentences(self))

    def __repr__(self) -> str:
        return views.report_view(self).text()

    def _repr_html_(self) -> str:
        return views.report_view(self).html()


def report(state: State) -> Report:
    """Say what the last call did, and why. It also takes a `gx.Optimizer`.

    It is the one call that waits for the device. It never communicates.

    >>> tx = gx.chain(gx.check_finite(), gx.sgd(0.1))
    >>> state = tx.init({"a": torch.ones(1), "b": torch.ones(2)})
    >>> _, state = tx.update({"a": torch.ones(1), "b": torch.tensor([torch.inf, 1.0])}, state)
    >>> gx.report(state).offenders
    (Offender(path='b', nans=0, infs=1),)
    """
    state = state_of(state)
    plan, tensors = state._plan, state._tensors
    check_slots(plan, tensors)
    with torch.no_grad():
        numbers = {key: value.item() for key, value in metrics(state).items()}
    paths, team = plan.layout.paths, plan.layout.topology.team
    outcome = ledger.OUTCOMES[int(tensors[ledger.OUTCOME])]
    norm, *leaf_norms = tensors[ledger.NORMS].tolist()
    faults = zip(paths, *tensors[ledger.FAULTS].long().tolist(), strict=True)
    bad = zip(team.ranks if team else [], tensors[ledger.BAD_RANKS].tolist(), strict=True)
    cause, step, before, after = tensors[ledger.REJECTION].tolist()
    has_rate = any("learning_rate" in stage.hyper for stage in state._stages)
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
        _rejection=Rejection(ledger.OUTCOMES[int(cause)], int(step) + 1, before, after)
        if cause
        else None,
        _dynamic=dynamic_scale(state) is not None,
        _window=(state._position, plan.every),
    )
