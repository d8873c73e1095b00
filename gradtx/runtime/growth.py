"""Refusing an autograd graph that grows from step to step by mistake.

`torch.func.grad` of `nn.Parameter`s, or of what `stack_module_state` makes of them, gives gradients
that require grad, so a step keeps its graph. Meta-learning does too, and is told apart by taking
few steps, by learning something other than those parameters, or by passing `create_graph=True`.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.state import State
from gradtx.runtime.request import Request
from gradtx_kernels.internals import any_requires_grad, transformed

# An attribute of a state's numbers tensor, which follows a run of calls that keep a graph. It is
# (an id for the first call, the count of calls, `_stacked` of the first), or `_SETTLED`.
_RUN, _SETTLED = "_gradtx_graph", "settled"
# The graph is checked after `_LONG` calls, or from `_SHORT` on if their gradients reach `_BYTES`.
_LONG, _SHORT, _BYTES = 100, 6, 256 << 20
_firsts = count()


def keep_quiet(state: Mapping[str, Tensor]) -> None:
    """Mark the graph of the steps that follow from this state as wanted, so it is not checked."""
    setattr(debug_unwrap(state[NUMBERS]), _RUN, _SETTLED)


def watch(request: Request, results: Sequence[Tensor], after: State) -> None:
    """Count an eager call that kept a graph, and raise if the graph has grown by mistake."""
    run, new = getattr(debug_unwrap(request.state._tensors[NUMBERS]), _RUN, None), after._tensors
    tensors = request.tensors
    learned = list(map(debug_unwrap, (*tensors.values(), new[OVERRIDES])))
    if run == _SETTLED or any_requires_grad(learned):
        return keep_quiet(new)
    nodes = [x.grad_fn for x in map(debug_unwrap, (*results, *new.values())) if x.grad_fn]
    if not nodes:
        return None
    first, calls, starts = run or (next(_firsts), 0, _stacked(request))
    for node in () if run else nodes:
        node.metadata[_RUN] = first  # type: ignore[index]
    calls += 1
    setattr(debug_unwrap(new[NUMBERS]), _RUN, (first, calls, starts))
    nbytes = calls * after._plan.layout.nbytes
    if calls >= _LONG or (calls >= _SHORT and nbytes >= _BYTES):
        keep_quiet(new)
        if _is_mistaken(nodes, first, starts):
            raise RuntimeError(
                f"the autograd graph has grown for {calls} steps, and would fill the memory: the "
                "parameters require grad, as those of model.named_parameters() and "
                "stack_module_state do. Detach them, or start from gx.params(model). To "
                "differentiate through the steps, use gx.grad_and_value(..., create_graph=True)"
            )


def _stacked(request: Request) -> set[int]:
    """Under `vmap`, the ids of the parameters: stacked ones are tensors, not `nn.Parameter`s."""
    leaves = request.params.leaves if request.params and transformed() else ()
    return {id(debug_unwrap(x)) for x in leaves if isinstance(x, Tensor)}


def _is_mistaken(nodes: Sequence[Any], first: int, starts: set[int]) -> bool:
    """Whether the graph reaches back to the first call, and ends only in modules' parameters."""
    seen, waiting, reaches = set(), list(nodes), False
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            end = getattr(node, "variable", None)
            if not (end is None or isinstance(end, torch.nn.Parameter) or id(end) in starts):
                return False
            seen.add(node)
            reaches |= node.metadata.get(_RUN) == first
            waiting += [child for child, _ in node.next_functions]
    return reaches
