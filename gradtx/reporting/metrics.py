"""`metrics`: the report's numbers, left on the device."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.stage import Role, first_with
from gradtx.core.state import State, state_of
from gradtx.core.wrapper import enclosing
from gradtx.transformation.tuning import current

STUCK_AFTER = 10
_TOTALLED = "update_norm", "param_norm"


def dynamic_scale(state: State) -> Any:
    stage = first_with(Role.SCALE, state._stages)
    return stage if stage and stage.dynamic else None


def metrics(state: State, leaves: bool = False) -> dict[str, Tensor]:
    """The report's scalar fields as 0-d tensors, without waiting for the device.

    The keys are always `applied`, `step`, `skipped`, `skipped_in_a_row`, `grad_norm`,
    `loss_scale`, `learning_rate` and `stuck`. `track_norms` adds `update_norm`, `param_norm`,
    `update_ratio` and `clipped`. What the report gives as `None` is NaN here.

    Args:
        leaves: Add each leaf's norms, as `Report.scalars` does.

    >>> gx.metrics(gx.sgd(0.5).init(torch.zeros(2)))["learning_rate"]
    tensor(0.5000, dtype=torch.float64)
    """
    state = state_of(state, moments=False)
    key, norm, streak = (
        state._plan.scale,
        state._read(outcomes.NORM),
        state._read(outcomes.IN_A_ROW),
    )
    missing = torch.full_like(norm, math.nan)
    scale = state._read(key).detach().to(torch.float32, copy=True) if key else missing.clone()
    stuck = streak >= STUCK_AFTER
    if dynamic := dynamic_scale(state):
        stuck = stuck & (scale <= dynamic.min_scale)
    found = {
        "applied": state._read(outcomes.OUTCOME) == outcomes.APPLIED,
        "step": state._read(outcomes.STEP).long(),
        "skipped": state._read(outcomes.SKIPPED).long(),
        "skipped_in_a_row": streak.long(),
        "grad_norm": torch.where(norm < 0, math.nan, norm.detach()),
        "loss_scale": scale,
        "learning_rate": _learning_rate(state, missing),
        "stuck": stuck,
    }
    rows = _leaf_rows(state) if leaves or outcomes.CLIPPED in state._plan.entries else {}
    if all(key in rows for key in _TOTALLED):
        update, size = (torch.linalg.vector_norm(rows[key], dim=-1) for key in _TOTALLED)
        ratio = torch.where(update == 0, 0, update / size)
        found |= {"update_norm": update, "param_norm": size, "update_ratio": ratio}
        found["clipped"] = state._read(outcomes.CLIPPED) > 0
    for key, row in rows.items() if leaves else ():
        paths = (f"{key}/{path}" for path in state._plan.layout.paths)
        found.update(zip(paths, row.unbind(-1), strict=True))
    return found


def _leaf_rows(state: State) -> dict[str, Tensor]:
    """All that the report has for each leaf, with the leaves along the last dim."""
    norms = state._read(outcomes.LEAF_NORMS).detach()
    rows = {"grad_norm": torch.where(norms < 0, math.nan, norms)}
    if tracked := outcomes.tracked(state._plan.entries):
        unwatched = state._read(outcomes.CLIPPED)[..., None] < 0
        for name, key in tracked.items():
            rows[name] = torch.where(unwatched, math.nan, state._read(key).detach())
    return rows


def _learning_rate(state: State, missing: Tensor) -> Tensor:
    """The first, times the other factors that all its leaves' updates are multiplied by."""
    plan, stages, around = state._plan, state._stages, enclosing(state._stages)
    name, rate = next(iter(current(state, "learning_rate").items()), (None, missing))
    if name is None:
        return rate.clone()
    first = start = plan.names.index(name)
    # An earlier factor counts only if nothing, such as Adam, stands between it and the rate.
    while start and stages[start].rate_factor and stages[start - 1].rate_factor:
        start -= 1
    groups = plan.layout.selected(first).keys()
    for place in range(start, len(stages)):
        own, factor = plan.names[place], stages[place].rate_factor
        always = around[place] == around[first][: len(around[place])]
        if factor and place != first and always and groups <= plan.layout.selected(place).keys():
            is_slot = f"{own}/{factor}" in plan.entries
            value = state._read(f"{own}/{factor}") if is_slot else current(state, factor)[own]
            rate = rate * value.detach().abs()
    return rate.clone()
