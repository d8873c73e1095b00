"""The arguments of one call, and the program and inputs that they come to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.cache import program_for
from gradtx.compiler.graph import Kind
from gradtx.compiler.program import Program
from gradtx.core.chain import FLUSHED, FOUND_INF, GRAD_SCALE, PRESENT, VALUE, WEIGHT, Chain
from gradtx.core.hyperparams import ANY, NON_NEGATIVE, check_value
from gradtx.core.plan import Plan
from gradtx.layout.match import Given
from gradtx.layout.paths import flatten
from gradtx.runtime.changes import refuse_new_peers
from gradtx.runtime.inputs import Leaves
from gradtx_kernels.internals import any_requires_grad, observed, transformed


class Request(NamedTuple):
    chain: Chain
    plan: Plan
    state: Mapping[str, Tensor]
    numbers: Sequence[Any]  # The chain's inputs.
    tensors: Mapping[int, Tensor]  # Those of them that are tensors.
    grads: Given
    params: Given | None
    steps: bool
    donates: bool
    held: bool
    flushed: bool  # It closes its window early.
    extra: Mapping[str, Any]
    functional: bool = False  # It must run as plain torch, and write to nothing.
    # If gradients arrive one by one: when each is expected, and the intake once it has taken them.
    turns: Sequence[int | None] | None = None
    intake: Any = None
    scaler: tuple[Any, Tensor] | None = None  # GradScaler's `grad_scale` and `found_inf`.

    @property
    def weighting(self) -> str | None:
        extra = self.extra
        if not extra:
            return None
        return next((name for name in ("weight", "count") if extra.get(name) is not None), None)

    def check(self) -> None:
        """All but the leaves' own forms."""
        refuse_new_peers(self.plan.layout)
        extra = self.extra
        for keyword in extra.keys() - {"weight", "count", "flush"}:
            if not any(stage.takes(keyword) for stage in self.chain.stages):
                raise TypeError(
                    f"no stage takes {keyword}=; the chain itself takes weight, count and flush"
                )
        if self.chain.needs_value:
            if extra.get("value") is None:
                first = next(stage.factory for stage in self.chain.stages if stage.needs_value)
                raise TypeError(f"{first} needs the loss: pass value=loss, on every call and rank")
            check_value("value", extra["value"], ANY)
        if extra.get("weight") is not None and extra.get("count") is not None:
            raise ValueError("pass weight= for a mean or count= for a sum, not both")
        if name := self.weighting:
            check_value(name, extra[name], NON_NEGATIVE)
        if name == "weight":
            group = next((g for g in self.plan.layout.groups if g.sharding.prereduced), None)
            if group and any(grad is not None for grad in self.turns or self.grads.leaves):
                raise ValueError(
                    f"the gradient of {group.leaves[0].path!r} already holds other ranks' work, "
                    "so weight= cannot reweight it; differentiate the summed loss and pass "
                    "count= instead"
                )

    def is_tracked(self, grads: Leaves, params: Leaves | None) -> bool:
        """Whether the result is differentiated or batched. Leaf parameters alone do not ask so."""
        tracked = self.functional or transformed() or self._differentiated(grads, params)
        if self.chain.searches and (tracked or observed()):
            raise ValueError(
                "a line search, or sam's opaque_mode, evaluates the loss itself, so it cannot be "
                "vmapped, differentiated or traced; detach its inputs and loop over a batch, or "
                "use lbfgs(learning_rate, linesearch=None) or opaque_mode=False"
            )
        return tracked

    def _differentiated(self, grads: Leaves, params: Leaves | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        # Nor does a loss that still has the graph which its gradients came from.
        loss = {"value": None} if self.chain.needs_value else {}
        extra = flatten({**self.extra, **loss})[0] if self.extra and not self.chain.searches else ()
        if grads.requires_grad or any_requires_grad(
            (*self.state.values(), *self.tensors.values(), *extra)
        ):
            return True
        leaves = self.params.leaves if self.params and params and params.requires_grad else ()
        return any(getattr(leaf, "grad_fn", None) for leaf in leaves)

    def compiled(self, grads: Leaves) -> tuple[Program, dict[int, Any]]:
        """The program, and its inputs beside the chain's numbers and schedules."""
        chain, weighting = self.chain, self.weighting
        inputs: dict[int, Any] = dict(self.tensors)
        variants, first = [], len(chain.numbers)
        for place in chain.retraced:
            variant, tensors = chain.stages[place].variant()
            inputs.update(enumerate(tensors, first))
            variants.append((variant, len(tensors)))
            first += len(tensors)
        if weighting:
            inputs[WEIGHT] = self.extra[weighting]
        if chain.needs_value:
            inputs[VALUE] = self.extra["value"]
        if self.scaler:
            inputs[GRAD_SCALE], inputs[FOUND_INF] = self.scaler
        layout = self.plan.layout
        if self.plan.skips_missing:
            inputs[PRESENT] = present = layout.ones.copy() if grads.others else layout.ones
            for i in grads.others:
                present[layout.leaves[i].number] = (self.turns or grads.tensors)[i] is not None
        if layout.topology.data:
            inputs[FLUSHED] = float(self.flushed)
        flags = self.held, self.steps, self.donates, self.params is not None
        streams, scaled = self.turns is not None, self.scaler is not None
        kind = Kind(*flags, weighting, grads.dtypes, tuple(variants), streams, scaled)
        return program_for(chain, self.plan, kind), inputs


def without(keywords: Mapping[str, Any], ignored: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in ignored}
