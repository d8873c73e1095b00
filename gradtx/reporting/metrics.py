"""`metrics`: the report's numbers, left on the device."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core import ledger
from gradtx.core.stage import Stage, Trait
from gradtx.core.state import State, usable
from gradtx.core.tuning import current

STUCK_AFTER = 10


def state_of(source: Any) -> State:
    """A state, or that of a `gx.Optimizer`, which hosts may have wrapped."""
    while not isinstance(source, State) and hasattr(source, "optimizer"):
        source = source.optimizer
    return usable(source._current_state() if hasattr(source, "_current_state") else source)


def dynamic_scale(state: State) -> Stage | None:
    return next((stage for stage in state._stages if stage.traits & Trait.DYNAMIC), None)


def metrics(state: State) -> dict[str, Tensor]:
    """The report's scalar fields as 0-d tensors, without waiting for the device.

    The keys are always `applied`, `step`, `skipped`, `skipped_in_a_row`, `grad_norm`,
    `loss_scale`, `learning_rate` and `stuck`. What the report gives as `None` is NaN here.

    >>> gx.metrics(gx.sgd(0.5).init(torch.zeros(2)))["learning_rate"]
    tensor(0.5000, dtype=torch.float64)
    """
    state = state_of(state)
    tensors, key = state._tensors, state._plan.scale
    norm, streak = tensors[ledger.NORMS][..., 0], tensors[ledger.IN_A_ROW]
    missing = torch.full_like(norm, math.nan)
    scale = tensors[key].detach() if key else missing
    stuck = streak >= STUCK_AFTER
    if dynamic := dynamic_scale(state):
        stuck = stuck & (scale <= dynamic.settings["min_scale"])
    return {
        "applied": tensors[ledger.OUTCOME] == ledger.APPLIED,
        "step": tensors[ledger.STEP].clone(),
        "skipped": tensors[ledger.SKIPPED].clone(),
        "skipped_in_a_row": streak.clone(),
        "grad_norm": torch.where(norm < 0, math.nan, norm),
        "loss_scale": scale.clone(),
        "learning_rate": next(iter(current(state, "learning_rate").values()), missing).clone(),
        "stuck": stuck,
    }
