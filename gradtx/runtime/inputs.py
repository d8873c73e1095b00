"""The inputs that change from call to call: weights, the loss, schedules, missing gradients."""

from collections.abc import Hashable, Sequence
from itertools import count
from operator import getitem
from typing import Any

from gradtx.compiler.program import Program
from gradtx.core.chain import (
    FINGERPRINT,
    FLUSHED,
    FOUND_INF,
    GRAD_SCALE,
    PRESENT,
    VALUE,
    WEIGHT,
    Chain,
)
from gradtx.core.hyperparams import ANY, NON_NEGATIVE, check_value, scheduled, with_tensors
from gradtx.core.plan import NUMBERS, Plan
from gradtx.distributed.drift import fingerprint
from gradtx.runtime.request import Keywords, Pieces, Request
from gradtx_kernels.tensors import number_at

Inputs = dict[int, Any]  # Numbers, arrays and tensors, by their place among a program's inputs.
Variants = tuple[tuple[Hashable, int], ...]


def variants_of(chain: Chain, plan: Plan) -> tuple[Variants, Inputs]:
    """The variant of each user's rule for this call, and the outside values that the rules read."""
    variants = []
    values: list[Any] = []
    for place, stage in chain.retraced.items():
        variant, own = stage.variant(plan.layout, place)
        variants.append((variant, len(own)))
        values += own
    return tuple(variants), dict(enumerate(values, len(chain.numbers)))


def check_keywords(chain: Chain, extra: Keywords) -> None:
    for keyword in extra.keys() - {"weight", "count", "flush", *chain.ignored}:
        if not any(stage.takes(keyword) for stage in chain.stages):
            raise TypeError(
                f"no stage takes {keyword}=; the chain itself takes weight, count and flush"
            )
    if extra.get("weight") is not None and extra.get("count") is not None:
        raise ValueError("pass weight= for a mean or count= for a sum, not both")


class Filler:
    """Checks and fills in the inputs that one program takes."""

    def __init__(self, program: Program, chain: Chain, plan: Plan, at_hand: bool) -> None:
        """`at_hand` says that the state's numbers can be read without waiting for a device."""
        self.plan, self.weighting, self.at_hand = plan, program.kind.weighting, at_hand
        self.schedules = [i for i in chain.schedules if i in program.inputs]
        self.compares = FINGERPRINT in program.inputs
        others = chain.needs_value or plan.skips_missing or plan.layout.topology.data
        self.takes_given = bool(self.weighting or others)
        prereduced = (group for group in plan.layout.groups if group.sharding.prereduced)
        self._unweighable = next(prereduced, None) if self.weighting == "weight" else None

    def add_given(self, inputs: Inputs, request: Request, missing: Sequence[int]) -> None:
        """Add the inputs that come from the request, such as its weight and its loss."""
        layout, extra = self.plan.layout, request.extra
        if name := self.weighting:
            check_value(name, extra[name], NON_NEGATIVE)
            inputs[WEIGHT] = extra[name]
            if self._unweighable and len(missing) < len(layout.leaves):
                raise ValueError(
                    f"the gradient of {self._unweighable.leaves[0].path!r} already holds other "
                    "ranks' work, so weight= cannot reweight it; differentiate the summed loss and "
                    "pass count= instead"
                )
        if needing := request.chain.needs_value:
            if (value := extra.get("value")) is None:
                raise TypeError(
                    f"{needing} needs the loss: pass value=loss, on every call and rank"
                )
            check_value("value", value, ANY)
            inputs[VALUE] = value
        if request.scaler:
            inputs[GRAD_SCALE], inputs[FOUND_INF] = request.scaler
        if self.plan.skips_missing:
            inputs[PRESENT] = present = layout.ones.copy() if missing else layout.ones
            for i in missing:
                present[layout.leaves[i].number] = 0
        if layout.topology.data:
            inputs[FLUSHED] = float(request.flushed)

    def add_schedules(self, inputs: Inputs, request: Request, tracked: bool) -> bool:
        """Call each schedule that is not compiled in at its current step, and add its value.

        Returns whether one of the values requires grad.
        """
        chain, entries, numbers = request.chain, self.plan.entries, request.state._tensors[NUMBERS]
        read: Any = number_at if self.at_hand and not tracked else getitem
        asks = False
        for i in self.schedules:
            name, schedule, limit = chain.schedules[i]
            if i + 1 in inputs:  # A built-in schedule with tensors among its arguments.
                schedule = with_tensors(schedule, map(inputs.get, count(i + 1)))
            step = chain.step_for(name, lambda key: read(numbers, entries[key].offset))
            inputs[i] = value = scheduled(name, schedule, limit, step)
            asks |= getattr(value, "requires_grad", False)
        return asks

    def add_fingerprint(self, inputs: Inputs, request: Request, params: Pieces) -> None:
        """Add a checksum of the parameters that all data ranks must hold alike, or 0 for none."""
        layout = self.plan.layout
        done = request.held or request.intake  # An intake has compared them before backward.
        triples = zip(layout.leaves, layout.group_of, () if done else params, strict=False)
        data = layout.topology.data
        alike = [leaf.flat(x) for leaf, i, x in triples if layout.groups[i].sharding.reduce == data]
        inputs[FINGERPRINT] = fingerprint(alike) if alike else 0.0
