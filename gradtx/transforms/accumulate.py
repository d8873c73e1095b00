"""`accumulate`."""

from typing import Any

import torch

from gradtx.core.hyperparams import as_scalar, check_count
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.sums import inverse, numerator
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx_kernels import where


class Accumulate(Stage):
    def structure(self) -> Any:
        return super().structure(), self.settings["every"]

    def setup(self, setup: Setup) -> None:
        setup.buffer("sum")
        setup.number("weight")
        # Between windows the sums are stale. A flag is cheaper than a pass that clears them.
        setup.scalar("open", False, torch.bool)

    def apply(self, turn: Turn) -> None:
        run, is_open, home = turn.run, turn.get("open"), turn.run.plan.layout.home
        for lane in turn.lanes:
            old = turn.read(lane, "sum")
            turn.write(lane, "sum", old, where(is_open, old, 0) + numerator(run, lane), gated=False)
            run.flush(lane)
        run.commit()
        weight = as_scalar(1, home) if run.weight is None else run.weight
        total = turn.get("weight")[0] + (
            weight if run.ok is None else torch.where(run.ok, weight, 0)
        )
        turn.set("weight", (torch.zeros_like(total) if run.closes else total).reshape(1))
        turn.set("open", torch.full_like(is_open, not run.closes))
        if not run.closes:
            return
        run.ok, run.fresh = None, True
        run.reweigh(total)
        for lane in turn.lanes:
            run.restart(lane, turn.written(lane, "sum"))
            items = as_scalar(lane.group.spread.pooled, home) if lane.pooled else total
            run.multiply([lane], run.once(inverse, items))


def accumulate(every: int | None) -> GradientTransformation:
    """Hold `every - 1` calls back, then pass on their mean, weighted by `weight=` or `count=`.

    Later stages do not run on a held call. `flush=True` closes the window early; with
    `every=None` nothing else does, which allows any batch-size schedule.

    >>> tx = gx.accumulate(2)
    >>> _, state = tx.update(torch.tensor([4.0]), tx.init(torch.zeros(1)), weight=1)
    >>> tx.update(torch.tensor([8.0]), state, weight=3)[0]
    tensor([7.])
    """
    every = None if every is None else check_count("accumulate: every", every)
    return of_stages(Accumulate("accumulate", traits=Trait.WINDOW | Trait.PATIENT, every=every))
