"""The door through which `torch.compile` enters a call.

Dynamo does not look behind it. The compiler's tracer then runs the same Python as eager code
does, on fake tensors, and sees one custom operator, or plain torch under `vmap` and `grad`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.plan import NUMBERS, plans
from gradtx.core.state import SPENT, State
from gradtx.internals import closures_allowed
from gradtx.layout.match import Given, match_paths
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled
from gradtx.runtime.call import call
from gradtx.runtime.request import Request, without

chains: WeakValueDictionary[str, Chain] = WeakValueDictionary()

Flat = tuple[Sequence[str], Sequence[Any]]  # A tree's paths and leaves.


def enter_compiled(
    chain: str,
    tensors: dict[int, Tensor],
    state: State,
    trees: tuple[Tree, Tree, Tree],
    flags: tuple[bool, bool, bool],
    extra: dict[str, Any],
) -> tuple[Tree, dict[str, Tensor]]:
    """`trees` are the gradients, parameters and updates' form; `flags` are as in a `Request`."""
    plan, (grads, params, like) = state._plan, trees
    given = None if params is None else by_path(params)
    form = None if like is None else by_path(like)
    flat = [
        None if t is None else (list(t), list(t.values())) for t in (by_path(grads), given, form)
    ]
    extra = without(extra, state._chain.ignored) if extra else extra
    numbers = (
        ("weight", "count", "value") if extra and state._chain.needs_value else ("weight", "count")
    )
    enter: Any = _traced
    if extra and state._chain.searches:
        from gradtx.runtime.graph_break import outside_graph

        enter = partial(outside_graph, _traced)
    leaves, values = enter(
        chain,
        plan.key,
        [state._tensors[key] for key in plan.tensors],
        list(tensors.values()),
        flat,
        flags,
        {key: _as_tensor(v) if key in numbers else v for key, v in extra.items()},
    )
    if flags[0]:
        setattr(state._tensors[NUMBERS], SPENT, True)
    results = dict(zip(form or given or (), leaves, strict=True))
    for name, first in plan.layout.aliases.items():  # Dynamo does not know that they are one.
        if name in results and first in results:
            results[name] = results[first]
    new = dict(zip(plan.tensors, values, strict=True))
    return filled(params if like is None else like, results), new


def _as_tensor(n: Any) -> Any:
    """Arithmetic, unlike a factory's argument, does not tie the graph to the number's value."""
    return n if n is None or isinstance(n, Tensor) else torch.ones((), dtype=torch.float64) * n


@torch.compiler.allow_in_graph
def _traced(
    chain_key: str,
    plan_key: str,
    state: Sequence[Tensor],
    tensors: Sequence[Tensor],
    trees: Sequence[Flat | None],
    flags: tuple[bool, bool, bool],
    extra: dict[str, Any],
) -> tuple[list[Any], list[Tensor]]:
    """Only what a graph can hold comes in: chain and plan by key, and trees as lists."""
    chain, plan = chains[chain_key], plans[plan_key]
    grads, params, like = (
        Given(match_paths(plan.layout, tree[0]), tree[1]) if tree else None for tree in trees
    )
    assert grads
    old = dict(zip(plan.tensors, state, strict=True))
    inputs = dict(zip(chain.tensors, tensors, strict=True))
    request = Request(
        chain,
        plan,
        old,
        chain.numbers_for(plan),
        inputs,
        grads,
        params,
        like is None,
        *flags,
        extra,
    )
    with closures_allowed():
        leaves, new = call(request, like)
    return list(leaves), [new[key] for key in plan.tensors]
