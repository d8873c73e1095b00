"""Backward, with each leaf's gradient handed to an intake and freed as soon as it exists."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.plan import Plan
from gradtx.internals import creation_order
from gradtx.runtime.call import prepared
from gradtx.runtime.executors import routes
from gradtx.runtime.executors.intake import Intake
from gradtx.runtime.request import Request
from gradtx.runtime.tracking import Differentiated
from gradtx_kernels import dispatch

WHOLE = "the chain needs the whole gradient before it can add any to a window or send any"


def obstacle(chain: Chain, plan: Plan) -> str | None:
    """Why gradients cannot be taken one by one, or None. The program may still rule it out."""
    layout = plan.layout
    if not (plan.windowed or layout.topology.data):
        return "there is no window to add a gradient to, and no rank to send it to"
    if layout.nbytes < routes.PARCEL_BYTES and not layout.topology.data:
        return "the gradients are too small for that to save memory"
    if layout.has_dtensors:
        return "DTensors' gradients may have to be redistributed"
    if not (layout.fusable and dispatch.choose(layout.home)):
        return "the step runs on plain torch"
    return WHOLE if chain.adapters else None


def survey(loss: Tensor, leaves: Sequence[Tensor]) -> tuple[list[int | None], bool]:
    """Each leaf's place in the order of backward, and whether the graph hides any leaves.

    A leaf that the loss does not use has None. A reentrant checkpoint hides its leaves.
    """
    last: dict[int, int] = {id(loss): 0}
    seen, waiting, hides = set(), [loss.grad_fn] if loss.grad_fn else [], False
    while waiting:
        node = waiting.pop()
        hides |= node.name() == "CheckpointFunctionBackward"
        for child, _ in node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None:
                order = creation_order(node)
                last[id(leaf)] = min(last.get(id(leaf), order), order)
            elif child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    turns = {key: turn for turn, key in enumerate(sorted(last, key=last.__getitem__, reverse=True))}
    return [turns.get(id(leaf)) for leaf in leaves], hides


def streamed(
    request: Request,
    leaves: Sequence[Tensor],
    turns: Sequence[int | None],
    backward: Callable[[], Any],
) -> Request | None:
    """Run `backward`, which fills the `.grad` of these leaves, and return the rest of the call.

    It returns None, with nothing run, if the call has to wait for all its gradients.
    """
    earlier = [i for i, x in enumerate(leaves) if turns[i] is None and x.grad is not None]
    expected = [
        0 if x.grad is not None and t is None else t for x, t in zip(leaves, turns, strict=True)
    ]
    if not (intake := _intake_for(request := replace(request, turns=expected))):
        return None

    def hand_over(i: int, leaf: Tensor) -> None:
        if (grad := leaf.grad) is not None:
            leaf.grad = None
            intake.take(i, grad)

    hooks = [
        leaf.register_post_accumulate_grad_hook(partial(hand_over, i))
        for i, leaf in enumerate(leaves)
        if leaf.requires_grad
    ]
    try:
        with intake.receiving():
            for i in earlier:
                hand_over(i, leaves[i])
            backward()
    finally:
        for hook in hooks:
            hook.remove()
    return replace(request, intake=intake)


def _intake_for(request: Request) -> Intake | None:
    call, leaves, inputs = prepared(request)
    if not call.program.intake or call.check(request, leaves, inputs):
        return None
    with suppress(Differentiated):
        run, tracked = call.execution(request, leaves, inputs, False)
        if not tracked and (replay := call.replay(request, run)):
            return Intake(replay, run, request.turns or ())
    return None
