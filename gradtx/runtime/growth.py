"""Noticing an autograd graph that grows from step to step by mistake.

`torch.func.grad` of `nn.Parameter`s gives gradients that require grad, so a step keeps its graph.
Meta-learning starts out alike, but it is short, or learns something else, or asks for the graph.
"""

import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.runtime.request import Request
from gradtx_kernels.internals import any_requires_grad

# On a state's numbers: the first call of the run that keeps a graph, and how many there have been.
_RUN, _SETTLED = "_gradtx_graph", (-1, -1)
# The run is looked into after so many calls, or sooner if its gradients add up to so many bytes.
_LONG, _SHORT, _BYTES = 100, 6, 256 << 20
_firsts = count()


def keep_quiet(state: Mapping[str, Tensor]) -> None:
    """The graph of the steps that follow from this state is wanted."""
    setattr(state[NUMBERS], _RUN, _SETTLED)


def watch(request: Request, results: Sequence[Tensor], new: Mapping[str, Tensor]) -> None:
    """After an eager call that kept a graph."""
    run = getattr(request.state[NUMBERS], _RUN, None)
    if run == _SETTLED or any_requires_grad((*request.tensors.values(), new[OVERRIDES])):
        return keep_quiet(new)
    nodes = [x.grad_fn for x in (*results, *new.values()) if x.grad_fn]
    first, calls = run or (next(_firsts), 0)
    for node in () if run else nodes:
        node.metadata[_RUN] = first  # type: ignore[index]
    groups, calls = request.plan.layout.groups, calls + 1
    setattr(new[NUMBERS], _RUN, (first, calls))
    nbytes = calls * sum(sum(group.packing.sizes) * group.dtype.itemsize for group in groups)
    if calls >= _LONG or (calls >= _SHORT and nbytes >= _BYTES):
        keep_quiet(new)
        if _is_mistaken(nodes, first):
            warnings.warn(
                "the autograd graph grows with every step, and will fill the memory: the "
                "gradients depend on nn.Parameters, as with dict(model.named_parameters()) and "
                "torch.func.grad. Start from gx.params(model), which detaches them. To "
                "differentiate through the steps, use gx.grad_and_value(..., create_graph=True)",
                stacklevel=6,
            )


def _is_mistaken(nodes: Sequence[Any], first: int) -> bool:
    """Whether the graph reaches back to the first call, and ends only in modules' parameters."""
    seen, waiting, reaches = set(), list(nodes), False
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if hasattr(node, "variable") and not isinstance(node.variable, torch.nn.Parameter):
                return False
            seen.add(node)
            reaches |= node.metadata.get(_RUN) == first
            waiting += [child for child, _ in node.next_functions]
    return reaches
