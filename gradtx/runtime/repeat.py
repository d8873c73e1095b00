"""Repeating a call: one native guard shows that what was decided for an earlier one holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.runtime.execution import Execution
from gradtx.runtime.inputs import Leaves, picker
from gradtx.runtime.request import Request
from gradtx.runtime.run import replayed
from gradtx_kernels import dispatch
from gradtx_kernels.internals import any_requires_grad, lookalike_test, observed, transformed

_KEPT = 32


class Repeat:
    def __init__(self, request: Request, grads: Leaves, params: Leaves) -> None:
        assert request.params
        self.program, self.inputs = request.compiled(grads)
        self.home = request.plan.layout.home
        self.backend = dispatch.choose(self.home)
        self.grads = picker(request.grads.match.first)
        self.params = picker(request.params.match.first)
        self.fits = lookalike_test([*request.state.values(), *grads.tensors, *params.tensors])
        self.chain = request.chain  # Its key holds the ids of its functions.
        self.may_track = params.requires_grad

    def __call__(self, request: Request) -> tuple[Sequence[Tensor], dict[str, Tensor]] | None:
        state, backend = request.state, self.backend
        grads, params = self.grads(request.grads.leaves), self.params(request.params.leaves)  # type: ignore[union-attr]
        if (
            not self.fits(*state.values(), *grads, *params)
            or (self.may_track and torch.is_grad_enabled() and any(p.grad_fn for p in params))
            or observed()
            or transformed()
            or dispatch.capturing(self.home)
        ):
            return None
        run = Execution(
            request.plan, self.program, state, grads, params, request.numbers, self.inputs, {}
        )
        return (run.results(), run.new) if backend and replayed(run, backend, False) else None


def key_of(request: Request) -> Any:
    """None for a call that brings more than its trees."""
    chain, params = request.chain, request.params
    if request.extra or request.tensors or params is None or chain.schedules:
        return None
    return chain.key, request.plan, params.match, request.steps, request.donates, request.held


def remember(request: Request, key: Any, grads: Leaves, params: Leaves) -> None:
    """For a call that has just run on tensors that needed no work."""
    assert request.params
    layout, repeats = request.plan.layout, request.grads.match.repeats
    tensors = [*request.state.values(), *grads.tensors]
    plain = grads.plain and params.plain and not (grads.others or params.others)
    strangers = request.grads.match.strangers or request.params.match.strangers
    fixed = not (request.chain.retraced or layout.topology.process_group or request.plan.trees)
    regular = layout.fusable and any(fits(*request.state.values()) for fits in request.plan.guards)
    if plain and fixed and regular and not strangers and not any_requires_grad(tensors):
        if len(repeats) >= _KEPT:
            repeats.clear()
        if dispatch.choose(layout.home):
            repeats[key] = Repeat(request, grads, params)
