"""`grad_step`: backward and a step in one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.stage import How
from gradtx.core.state import State, usable
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree
from gradtx.runtime.backward import obstacle, streamed, survey
from gradtx.runtime.call import call
from gradtx.runtime.changes import refuse_changes
from gradtx.runtime.request import Request
from gradtx.transformation.autograd import differentiator, loss_of, refuse_unused
from gradtx_kernels.internals import observed, transformed


def grad_step(
    tx: Any,
    fn: Callable[..., Any],
    state: State,
    params: Tree,
    args: Sequence[Any],
    has_aux: bool,
    module: torch.nn.Module | None,
    how: How,
) -> tuple[Tree, State, Any]:
    trained, extra = params, how.extra
    for stage in tx._adapters:
        trained = stage.trained(trained)
    eager = not (observed() or transformed())
    stream = _Stream(tx._chain, state, params, has_aux, how) if eager else None
    items = [n for n in (extra.get("weight"), extra.get("count")) if n is not None]
    may_be_empty = any(isinstance(n, Tensor) or n == 0 for n in items)
    differentiate = differentiator(fn, state, has_aux, module, None, stream, may_be_empty)
    grads, result = differentiate(trained, *args)
    if stream and stream.rest:
        return *stream.finish(stream.rest), result
    loss = loss_of(result, has_aux)
    if state._chain.searches:
        extra = {"value": loss, "grad": grads, **extra}
        extra.setdefault("value_fn", lambda params: loss_of(fn(params, *args), has_aux))
    extra = with_loss(state._chain, loss, extra)
    return *tx.step(grads, state, params, donate=how.donate, **extra), result


def with_loss(chain: Chain, loss: Any, extra: dict[str, Any]) -> dict[str, Any]:
    return {"value": loss, **extra} if chain.needs_value else extra


class _Stream:
    """Runs backward if the chain can take its gradients one by one, and keeps the call's `rest`."""

    rest: Request | None = None

    def __init__(self, chain: Chain, state: State, params: Tree, has_aux: bool, how: How) -> None:
        self.chain, self.state, self.params = chain, usable(state), params
        self.has_aux, self.how = has_aux, how
        self.held, self.flushed, self.position = state._next(how.extra.get("flush"))

    def __call__(
        self, loss: Tensor, result: Any, weights: dict[str, Tensor], may_be_constant: bool
    ) -> bool:
        chain, plan, donate = self.chain, self.state._plan, bool(self.how.donate)
        layout, names = plan.layout, [leaf.names[0] for leaf in plan.layout.leaves]
        if obstacle(chain, plan) or weights.keys() != set(names):
            return False
        refuse_changes(layout, self.params, donate)
        leaves = [weights[name] for name in names]
        turns, hides = survey(loss, leaves)
        if hides:
            return False
        if turns and all(turn is None for turn in turns):
            refuse_unused(loss, may_be_constant)
        given = match_tree(layout, self.params)
        request = Request(
            chain, plan, self.state._tensors, chain.numbers_for(plan), chain.tensors, given, given,
            True, donate, self.held, self.flushed,
            with_loss(chain, loss_of(result, self.has_aux), self.how.extra),
        )  # fmt: skip
        backward = partial(loss.backward, inputs=leaves) if loss.requires_grad else lambda: None
        self.rest = streamed(request, leaves, turns, backward)
        return self.rest is not None

    def finish(self, rest: Request) -> tuple[Tree, State]:
        assert rest.params
        leaves, tensors = call(rest, None)
        return rest.params.holding(leaves), State(self.chain, rest.plan, tensors, self.position)
