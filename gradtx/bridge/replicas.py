"""Ranks whose gradients arrive already averaged, as under DDP and FSDP2.

A number that goes with such a gradient, a count of items or a loss, must be averaged too.
"""

from typing import Any

import torch
from torch import Tensor

from gradtx.bridge.closures import is_closure
from gradtx.bridge.parameters import Parameters
from gradtx.core.chain import Chain
from gradtx.core.hyperparams import NON_NEGATIVE, as_scalar, check_value
from gradtx.core.plan import Plan
from gradtx.core.stage import Role
from gradtx.distributed.ddp import Lookout
from gradtx.distributed.drift import refuse_unknown_peers
from gradtx.distributed.process_group import ProcessGroup, has_peers


class Replicas:
    """Keeps a step's `weight`, `count` and `value` consistent with already averaged gradients."""

    def __init__(self, parameters: Parameters, plan: Plan) -> None:
        self._parameters = parameters
        self._lookout = Lookout(lambda: parameters.by_name.values(), parameters.model)
        if plan.layout.has_dtensors:
            self._lookout.stop()

    def stop_looking(self) -> None:
        self._lookout.stop()

    def may_average(self, plan: Plan) -> bool:
        """Whether DDP, or anything else that gradtx does not know of, needs to see `.grad`."""
        alone = plan.layout.topology.process_group is None
        return has_peers() and (alone or self._lookout.wrapper is not None)

    def _ranks(self, plan: Plan) -> ProcessGroup | None:
        topology = plan.layout.topology
        if (wrapper := self._lookout.wrapper) is not None:
            return ProcessGroup.of(wrapper.process_group)
        # `shard_reduce` knows what FSDP2 has done, and weighs the ranks itself.
        return topology.process_group if plan.layout.has_dtensors and not topology.data else None

    def before_backward(
        self, plan: Plan, loss: Tensor, extra: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        """Under DDP or FSDP2, turn a mean loss with `weight=` into a summed one with `count=`.

        Averaging the ranks' sums is correct, while averaging means over uneven counts is not.
        """
        if (weight := extra.get("weight")) is None or not self._ranks(plan):
            return loss, extra
        check_value("weight", weight, NON_NEGATIVE)
        summed = {"value": extra["value"] * weight} if "value" in extra else {}
        return loss * weight, extra | summed | {"weight": None, "count": weight}

    def before_step(self, plan: Plan, chain: Chain, extra: dict[str, Any]) -> dict[str, Any]:
        """The keywords of a step, alike on all replicas."""
        lookout, topology = self._lookout, plan.layout.topology
        lookout.stop()
        given = [key for key in ("count", "weight", "value") if extra.get(key) is not None]
        if (wrapper := lookout.wrapper) is None:
            if chain.needs_value or chain.searches:
                refuse_unknown_peers(topology, "the chain sees only this rank's loss")
            if {"count", "weight"} & set(given) and not lookout.saw_forward:
                refuse_unknown_peers(topology, f"{given[0]}= is this rank's alone")
        elif chain.searches and not is_closure(extra.get("value_fn", extra.get("grad_fn"))):
            raise ValueError(
                "DDP would not average what value_fn= and grad_fn= compute; pass step() a closure"
            )
        elif not (topology.data or wrapper.require_forward_param_sync):
            for stage in (x for x in chain.stages if x.holds_back or x.role is Role.WINDOW):
                raise RuntimeError(
                    "DDP did not average this gradient, as the last forward was under no_sync, "
                    f"and {stage.factory} takes each call's as it is; drop no_sync, or DDP for "
                    "gx.shard_reduce"
                )
        if not (ranks := self._ranks(plan)) or not given:
            return extra
        row = torch.stack([as_scalar(extra[key], plan.layout.home).detach() for key in given])
        (total,) = ranks.all_reduce([torch.cat([row, row.square()])])
        means, squares = (total / ranks.size).view(2, -1)
        if "weight" in given:
            at = given.index("weight")
            if not torch.isclose(means[at].square(), squares[at], rtol=1e-12, atol=0):
                raise ValueError(
                    "the ranks' gradients are already averaged, so a weight= that differs between "
                    "them comes too late; pass it to optimizer.backward(), or differentiate the "
                    "summed loss and pass count="
                )
        return extra | dict(zip(given, means, strict=True))

    def mean(self, plan: Plan, loss: Tensor) -> Tensor:
        if not (ranks := self._ranks(plan)):
            return loss
        (total,) = ranks.all_reduce([as_scalar(loss, plan.layout.home).detach().clone()])
        return total / ranks.size
