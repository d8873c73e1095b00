"""`accumulate`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Count, Number, PerElement, Role, Setup, Slot, Stage, Values
from gradtx.core.tally import tally, with_totals
from gradtx.core.value import lift, where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class Accumulate(Stage):
    factory, role, linear = "accumulate", Role.WINDOW, True

    every: int | None

    def structure(self) -> Any:
        return super().structure(), self.every

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        slots: dict[str, Slot] = {"sum": PerElement(least_bits=32), "weight": Number(shape=(1,))}
        slots |= {"open": Number(0, torch.bool), "position": Number(0, torch.int64)}
        return slots | ({"seen": Count()} if setup.skips_missing else {})

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        old = state.get("sum", 0)
        total = ctx.written(where(g.present, old + g.times(g.items(g.weight)).values, old), old)
        totals = {name: state[name] + share for name, share in tally(g).items() if name in state}
        if not ctx.closes:
            position = state["position"] + 1 if self.every else 0
            return g, {"sum": total, **totals, "open": 1, "position": position}
        mean = g.with_values(total).times(inverse(g.items(totals["weight"])))
        mean = replace(with_totals(mean, totals), ok=lift(1))
        return mean, dict.fromkeys(state, 0) | {"sum": where(mean.present, 0, old)}


@factory
def accumulate(every: int | None) -> GradientTransformation:
    """Hold `every - 1` calls back, then pass on their mean, weighted by `weight=` or `count=`.

    Later stages do not run on a held call. `flush=True` closes the window early; with
    `every=None` nothing else does, which allows any batch-size schedule.

    Args:
        every: The calls in a window.

    >>> tx = gx.accumulate(2)
    >>> _, state = tx.update(torch.tensor([4.0]), tx.init(torch.zeros(1)), weight=1)
    >>> tx.update(torch.tensor([8.0]), state, weight=3)[0]
    tensor([7.])
    """
    every = None if every is None else check_count("accumulate: every", every)
    return of_stages(Accumulate(every))
