"""`accumulate`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import check_count
from gradtx.core.outcomes import OWN_FAULT
from gradtx.core.stage import Count, Number, PerElement, Role, Setup, Slot, Stage, Values
from gradtx.core.value import lift, where
from gradtx.transformation.chain import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class Accumulate(Stage):
    factory, role, linear, gated = "accumulate", Role.WINDOW, True, False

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
        weight = state["weight"] + where(g.ok, g.weight, 0)
        # For each leaf, the calls that have brought it a gradient.
        seen = {"seen": state["seen"] + (g.brought & g.ok)} if "seen" in state else {}
        # Only where a later stage needs the loss does the window have a slot for it.
        loss = {"value": state["value"] + g.summed_value} if "value" in state else {}
        # A window of sums over ranks no longer shows whose gradient was bad.
        fault = (
            {OWN_FAULT: state[OWN_FAULT] | (g.ok & g.own_fault(g.ord))}
            if OWN_FAULT in state
            else {}
        )
        if not ctx.closes:
            position = state["position"] + 1 if self.every else 0
            held = {"sum": total, "weight": weight, "open": 1, "position": position}
            return g, held | seen | loss | fault
        g = replace(g, earlier_fault=state[OWN_FAULT]) if fault else g
        present = seen["seen"] > 0 if seen else lift(1)
        mean = g.with_values(total).times(inverse(g.items(weight)))
        mean = replace(mean, value=loss["value"] * inverse(weight)) if loss else mean
        emptied = {"sum": where(present, 0, old)} | dict.fromkeys(
            ("weight", "open", "position", *seen, *loss, *fault), 0
        )
        return replace(mean, weight=weight, ok=lift(1), present=present), emptied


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
    return of_stages(Accumulate(every))
