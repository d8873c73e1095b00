"""`grad_step`: backward and a step in one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.state import State, usable
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree, listed
from gradtx.runtime import results
from gradtx.runtime.backward import obstacle, streamed, survey
from gradtx.runtime.call import run
from gradtx.runtime.changes import refuse_changes
from gradtx.runtime.request import Request
from gradtx.transformation.autograd import Objective, loss_of, refuse_unused
from gradtx_kernels.internals import eager


def grad_step(
    tx: Any,
    fn: Callable[..., Any],
    state: State,
    params: Tree,
    args: Sequence[Any],
    has_aux: bool,
    module: torch.nn.Module | None,
    create_graph: bool | None,
    donate: bool,
    extra: dict[str, Any],
) -> tuple[Tree, State, Any]:
    trained, stream = params, None
    for stage in tx._adapters:
        trained = stage.trained(trained)
    items = extra.get("count") if extra.get("weight") is None else extra["weight"]
    may_be_empty = items is not None and (isinstance(items, Tensor) or items == 0)
    objective = Objective(fn, usable(state), has_aux, module, create_graph, may_be_empty)
    if (
        not torch.compiler.is_dynamo_compiling()
        and not obstacle(tx._chain, state._plan)
        and eager()
        and not create_graph
    ):
        stream = _Stream(
            tx._chain, state, params, has_aux, objective.may_be_constant, donate, extra
        )
        objective.backward = stream.backward
    try:
        grads, result = objective.differentiate(trained, args, {})
    except TypeError as error:
        if extra:
            hint = f"grad_step gives {listed(extra)} to the chain, and fn only *args"
            error.args = (f"{error}\n{hint}",)
        raise
    if stream and stream.rest:
        return *stream.finish(stream.rest), result
    if state._chain.searches:
        extra = {"value": loss_of(result, has_aux), "grad": grads, **extra}
        extra.setdefault("value_fn", lambda params: loss_of(fn(params, *args), has_aux))
    if state._chain.needs_value:
        extra = with_loss(state._chain, loss_of(result, has_aux), extra)
    return *tx.step(grads, state, params, donate=donate, **extra), result


def with_loss(chain: Chain, loss: Any, extra: dict[str, Any]) -> dict[str, Any]:
    return {"value": loss, **extra} if chain.needs_value else extra


@dataclass
class _Stream:
    """Runs backward with the gradients taken one by one, where the chain allows that.

    `rest` is then the request for the remainder of the call, which `finish` runs.
    """

    chain: Chain
    state: State
    params: Tree
    has_aux: bool
    may_be_constant: bool
    donate: bool
    extra: dict[str, Any]
    rest: Request | None = None

    def backward(self, loss: Tensor, result: Any, leaves: list[Tensor]) -> bool:
        layout, donate = self.state._plan.layout, bool(self.donate)
        if len(leaves) < len(layout.leaves):
            return False
        refuse_changes(layout, self.params, donate)
        turns, hides = survey(loss, leaves)
        if hides:
            return False
        if all(turn is None for turn in turns):
            refuse_unused(loss, self.may_be_constant)
        given, window = match_tree(layout, self.params), self.state._next(self.extra.get("flush"))
        extra = with_loss(self.chain, loss_of(result, self.has_aux), self.extra)
        request = Request(
            self.chain, self.state, None, given, True, donate, extra, *window, self.chain.tensors
        )
        backward = partial(loss.backward, inputs=leaves) if loss.requires_grad else lambda: None
        self.rest = streamed(request, leaves, turns, backward)
        return self.rest is not None

    def finish(self, rest: Request) -> tuple[Tree, State]:
        assert rest.params
        pieces, state = run(rest)
        leaves = results.new_params(state._plan.layout, rest.params, pieces)
        return rest.params.holding(leaves), state
