"""The door through which `torch.compile` enters a call.

Dynamo does not look behind it. The compiler's tracer then runs the same Python as eager code
does, on fake tensors, and sees scalar arithmetic and a few custom operators.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradtx.core import ledger
from gradtx.core.call import Call, execute
from gradtx.core.plan import plans
from gradtx.core.state import SPENT, State
from gradtx.internals import closures_allowed
from gradtx.layout.match import Given, match_paths
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled

chains: WeakValueDictionary[str, Any] = WeakValueDictionary()

Flat = tuple[Sequence[str], Sequence[Any]]  # A tree's paths and leaves.


def enter_compiled(
    chain: Any,
    state: State,
    grads: Tree,
    params: Tree,
    like: Tree,
    donate: bool,
    closes: bool,
    extra: dict[str, Any],
) -> tuple[Tree, dict[str, Tensor]]:
    plan = state._plan
    given = None if params is None else by_path(params)
    form = None if like is None else by_path(like)
    trees = [by_path(grads), given, form]
    leaves, values = _traced(
        chain._key,
        plan.key,
        [state._tensors[key] for key in plan.slots],
        chain._tensors,
        [None if tree is None else (list(tree), list(tree.values())) for tree in trees],
        (donate, closes),
        {key: _as_tensor(v) if key in ("weight", "count") else v for key, v in extra.items()},
    )
    if donate:
        setattr(state._tensors[ledger.OUTCOME], SPENT, True)
    results = dict(zip(form or given or (), leaves, strict=True))
    for name, first in plan.layout.aliases.items():  # Dynamo does not know that they are one.
        if name in results and first in results:
            results[name] = results[first]
    tensors = dict(zip(plan.slots, values, strict=True))
    return filled(params if like is None else like, results), tensors


def _as_tensor(n: Any) -> Any:
    """Arithmetic, unlike a factory's argument, does not tie the graph to the number's value."""
    return n if n is None or isinstance(n, Tensor) else torch.ones((), dtype=torch.float64) * n


@torch.compiler.allow_in_graph
def _traced(
    chain_key: str,
    plan_key: str,
    state: Sequence[Tensor],
    hyper: dict[str, Tensor],
    trees: Sequence[Flat | None],
    flags: tuple[bool, bool],
    extra: dict[str, Any],
) -> tuple[list[Any], list[Tensor]]:
    """Only what a graph can hold comes in: chain and plan by key, and trees as lists."""
    chain, plan = chains[chain_key], plans[plan_key]
    grads, params, like = (
        tree and Given(match_paths(plan.layout, tree[0]), tree[1]) for tree in trees
    )
    tensors = dict(zip(plan.slots, state, strict=True))
    declared = chain._declared | hyper
    assert grads
    call = Call(chain._stages, declared, plan, tensors, grads, params or None, like or None,
                *flags, extra)  # fmt: skip
    with closures_allowed():
        leaves, tensors = execute(call)
    return leaves, [tensors[key] for key in plan.slots]
