"""Tracked steps: those that are differentiated or vmapped, and so run as plain torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.runtime.request import Pieces, Request
from gradtx_kernels.internals import any_requires_grad, differentiated, differentiating, transformed

UNREACHED = (
    "a schedule, rule or transform uses a tensor that requires grad and is no input of the "
    "compiled graph, so its gradient would be lost. To differentiate by it, make it a "
    "hyperparameter, or a variable that the function closes over, and pass donate=False; "
    "otherwise detach it"
)


class Differentiated(Exception):
    """A rule or transform has used a tensor that requires grad, in a run that keeps no graph."""


def leaves_ask_for_a_graph(request: Request) -> bool:
    """Whether the gradients, the state or the parameters make the step keep an autograd graph.

    Parameters count only if they have a `grad_fn`, or every model's would.
    """
    grads, params = (tree.leaves if tree else () for tree in (request.grads, request.params))
    if any_requires_grad((*grads, *request.state._tensors.values())):
        return True
    return any_requires_grad(params) and any(getattr(leaf, "grad_fn", None) for leaf in params)


def start_again(request: Request) -> None:
    """Have the step run again as a tracked one, if it can."""
    alone = not request.state._plan.layout.topology.process_group
    if alone and not (request.donates or request.intake):
        raise Differentiated
    raise ValueError(
        "a rule or transform closes over a tensor that requires grad, and no derivative could "
        "reach it through a step that donates, spans ranks or runs during backward; detach the "
        "tensor, or use grad_and_value and then step with donate=False"
    )


def refuse_tracked_search() -> None:
    raise ValueError(
        "a line search, or sam's opaque_mode, evaluates the loss itself, so it cannot be "
        "vmapped, differentiated or traced; detach its inputs and loop over a batch, or "
        "use lbfgs(learning_rate, linesearch=None) or opaque_mode=False"
    )


def check_trackable(request: Request, inputs: Sequence[Any], params: Pieces) -> None:
    """Refuse a tracked step that donates, spans ranks, or is differentiated through rounding."""
    if narrow := request.state._plan.narrow:
        made = [x for x in params if x.grad_fn or transformed()]
        values = *inputs, *made, *request.state._tensors.values()
        tensors = [x for x in values if isinstance(x, Tensor)]
        derived = request.tracked or any(map(differentiated, tensors))
        if differentiating() or (torch.is_grad_enabled() and derived):
            raise ValueError(
                f"{narrow[0]} rounds its state at random, so a step cannot be "
                "differentiated; keep its state in float32, or detach the step's inputs"
            )
    if request.donates:
        raise ValueError(
            "donate=True overwrites tensors, which cannot be done under vmap or while "
            "differentiating through the step; pass donate=False, or if no derivative is "
            "wanted, start from detached parameters such as gx.params(model)"
        )
    if request.state._plan.layout.topology.process_group:
        raise ValueError(
            "a step across ranks cannot be differentiated or vmapped; detach its inputs"
        )
