"""The entry point of a call under `torch.compile`.

Dynamo does not trace into `_traced`. The compiler's tracer then runs the same Python as eager code
does, on fake tensors, and sees one custom operator, or plain torch under `vmap` and `grad`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.plan import Plan, plans
from gradtx.core.state import SPENT, Lineage, State
from gradtx.dynamo.chains import Inputs, chain_after, chain_inputs, resolved
from gradtx.dynamo.graph_break import outside_graph
from gradtx.dynamo.tracer import control_flow, is_for_inductor, is_input, mark_static
from gradtx.dynamo.underivable import underivable_copy
from gradtx.layout.match import Given, match_paths
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.runtime import results
from gradtx.runtime.call import run
from gradtx.runtime.changes import refuse_moved_window
from gradtx.runtime.request import Request, without
from gradtx_kernels.internals import transformed

Flat = tuple[Sequence[str], Sequence[Any]]  # A tree's paths and leaves.
# Older scans lose the derivatives of a carry that starts without grad.
_SCAN_DROPS_DERIVATIVES = torch.__version__ < "2.13"


def compiled_call(
    transformation: Any,
    state: State,
    trees: tuple[Tree, Tree, Tree],
    donates: bool,
    window: tuple[bool, bool, int],
    extra: dict[str, Any],
) -> tuple[Tree, State]:
    """Trace one call of a chain. Returns the updates or new parameters, and the new state.

    `trees` are the gradients, the parameters and the updates' form; `window` is from `State._next`.
    """
    held, flushed, position = window
    plan, (grads, params, like) = state._plan, trees
    given = None if params is None else by_path(params)
    grads = _once_for_ties(plan, by_path(grads), given)
    form = None if like is None else by_path(like)
    flat = [None if t is None else (list(t), list(t.values())) for t in (grads, given, form)]
    extra = without(extra, state._chain.ignored) if extra else extra
    numbers = (
        ("weight", "count", "value") if extra and state._chain.needs_value else ("weight", "count")
    )
    enter: Any = _traced
    if extra and state._chain.searches:
        enter = partial(outside_graph, _traced)
    # torch differentiates a body of scan or cond after tracing it, which the custom operator would
    # prevent, so a body is traced as plain torch.
    operators = control_flow()
    if looped := bool(operators):
        _check_loopable(plan, donates, operators)
    inputs = chain_inputs(transformation, looped or _is_tracked(state, flat, extra), donates)
    if donates:
        mark_static([*state._tensors.values(), *(given.values() if given and like is None else ())])
    leaves, values, hyperparams = enter(
        inputs,
        plan.key,
        [state._tensors[key] for key in plan.tensors],
        flat,
        (donates, held, flushed, looped, "scan" in operators and is_for_inductor()),
        None if extra.get("flush") else not held,
        {key: _as_tensor(v) if key in numbers else v for key, v in extra.items()},
    )
    for key in plan.marked if donates else ():
        if is_input(state._tensors[key]):
            setattr(state._tensors[key], SPENT, state._lineage)
    found = dict(zip(form or given or (), leaves, strict=True))
    # Dynamo does not know that tied names are one tensor.
    for name, first in plan.layout.aliases.items():
        if name in found and first in found and not looped:
            found[name] = found[first]
    new = dict(zip(plan.tensors, values, strict=True))
    chain = chain_after(transformation, inputs, hyperparams)
    tree = filled(params if like is None else like, found)
    if not donates:
        return tree, State(chain, plan, new, position, Lineage())
    state._lineage.newest = chain, new
    return tree, State(chain, plan, new, position, state._lineage)


def _once_for_ties(plan: Plan, grads: dict[str, Any], params: Any) -> dict[str, Any]:
    """Keep a tied weight's `.grad` under its first name only, so that it counts once.

    This must be done while Dynamo traces, as a graph cannot see `.grad`.
    """
    for name, first in plan.layout.aliases.items() if plan.layout.tied_grads == "auto" else ():
        param, grad = params and params.get(name), grads.get(name)
        seen = grad is not None and grad is grads.get(first)
        if seen and isinstance(param, torch.nn.Parameter) and param.grad is grad:
            grads[name] = None
    return grads


def _is_tracked(state: State, trees: Sequence[Flat | None], extra: dict[str, Any]) -> bool:
    """`Call._is_tracked`, as far as Dynamo can tell."""
    leaves = [x for tree in trees if tree for x in tree[1] if not isinstance(x, torch.nn.Parameter)]
    leaves += [*state._tensors.values(), *extra.values()]
    differentiated = any(isinstance(x, Tensor) and x.requires_grad for x in leaves)
    return transformed() or (torch.is_grad_enabled() and differentiated)


def _check_loopable(plan: Plan, donates: bool, operators: Sequence[str]) -> None:
    if plan.every not in (None, 1):
        raise ValueError(
            "a chain with a window cannot step inside scan or cond: the host keeps the window's "
            "position, and a body is traced only once. Use accumulate(None) and flush=True, or "
            "step in a Python loop"
        )
    if donates:
        raise ValueError("scan and cond let nothing be overwritten; pass donate=False")
    if _SCAN_DROPS_DERIVATIVES and "scan" in operators and torch.is_grad_enabled():
        raise ValueError("before torch 2.13, scan's derivatives are wrong; use torch.no_grad()")


def _as_tensor(n: Any) -> Any:
    """A number as a tensor. Unlike `torch.tensor(n)`, a product does not specialise the graph."""
    return n if n is None or isinstance(n, Tensor) else torch.ones((), dtype=torch.float64) * n


@torch.compiler.allow_in_graph
def _traced(
    inputs: Inputs,
    plan_key: str,
    state: Sequence[Tensor],
    trees: Sequence[Flat | None],
    flags: tuple[bool, ...],
    # Whether the graph assumes that this call fills the window. None under `flush=`.
    due: bool | None,
    extra: dict[str, Any],
) -> tuple[list[Any], list[Tensor], list[Tensor]]:
    """Run the call inside the graph.

    A graph holds only tensors and constants, so chain and plan come by key, and trees as lists.
    """
    plan, (donates, held, flushed, looped, underivable) = plans[plan_key], flags
    grads, params, like = (
        Given(match_paths(plan.layout, tree[0]), tree[1]) if tree else None for tree in trees
    )
    assert grads
    old = dict(zip(plan.tensors, state, strict=True))
    if due is not None:
        refuse_moved_window(plan, old, due)
    with resolved(inputs, state[0]) as (chain, tensors, functional):
        before = State(chain, plan, old, 0, Lineage())
        request = Request(
            chain, before, grads, params, like is None, donates, extra,
            held, flushed, 0, tensors, tracked=functional or looped or None,
        )  # fmt: skip
        pieces, after = run(request)
    finish: Any = results.new_params if like is None else results.updates
    leaves = finish(plan.layout, like or params, pieces)
    hyperparams = [x.detach() for x in tensors.values()]
    made = list(leaves), [after._tensors[key] for key in plan.tensors], hyperparams
    copy = underivable_copy if underivable else Tensor.clone
    # The results of a body of scan or cond must not share memory.
    return mapped(lambda _, x: x if x is None else copy(x), made) if looped else made
