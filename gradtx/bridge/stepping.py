"""An optimizer's step as a request to the prepared call, during backward or after it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge import stand_ins
from gradtx.bridge.parameters import ParamGroups
from gradtx.bridge.training import Training
from gradtx.core import outcomes
from gradtx.core.state import usable
from gradtx.layout.match import Given
from gradtx.runtime.backward import obstacle, streamed, survey
from gradtx.runtime.call import run
from gradtx.runtime.request import Keywords, Request


def step(training: Training, grads: list[Any], extra: Keywords, scaler: Any) -> None:
    plan = usable(training.state)._plan
    topology = plan.layout.topology
    alone = not (plan.windowed or topology.data or topology.pipeline)
    if alone and all(map(is_, grads, repeat(None))):
        training.state._read(outcomes.OUTCOME).fill_(outcomes.EMPTY)
        return
    if training.unclear and alone:
        _refuse_unclear(training, grads)
    training.begin()
    if training.has_stand_ins:
        return _step_stand_ins(training, grads, extra, scaler)
    run(_request(training, grads, training.weights, extra, scaler))


@torch.no_grad()
def _step_stand_ins(training: Training, grads: list[Any], extra: Keywords, scaler: Any) -> None:
    trained = training.parameters.trained
    leaves = {name: training.leaf(name) for name in trained}
    before = {x: leaves[x].clone() for x, p in trained.items() if stand_ins.is_opaque(p)}
    real = list(map(stand_ins.as_real, grads)) if training.source.real else grads
    weights = training.weights._replace(leaves=list(leaves.values()))
    run(_request(training, real, weights, extra, scaler))
    for name, old in before.items():
        # Skip a change of zero, as any write may round the weight again.
        if (change := leaves[name].sub_(old)).any():
            stand_ins.add_to(trained[name], change)


def _refuse_unclear(training: Training, grads: list[Any]) -> None:
    for name, grad in zip(training.parameters.trained, grads, strict=True):
        if grad is None and name in training.unclear:
            raise ValueError(
                f"{name!r} has no gradient, so its state must rest, but gradtx cannot tell "
                f"whether {training.unclear[name]!r} is its state; key that by the parameters' "
                "names, as tree_map does, or give the parameter a gradient of zeros"
            )


def _request(
    training: Training, grads: list[Any] | None, params: Given, extra: Keywords, scaler: Any = None
) -> Request:
    state, groups = training.state, training.groups
    given = None if grads is None else Given(params.match, grads)
    held, flushed, position = state._next(extra.get("flush"))
    return Request(
        groups.chain, state, given, params, True, True, extra, held, flushed, position,
        groups.inputs(), groups.numbers, scaler, training.advance, False,
    )  # fmt: skip


def streams(training: Training) -> bool:
    """Whether the chain can take gradients one by one during backward."""
    return not obstacle(training.chain, training.state._plan)


def stream(training: Training, loss: Tensor, extra: Keywords) -> Request | None:
    """Run backward. Returns the rest of the step if the chain has taken the gradients."""
    layout, trained = training.state._plan.layout, training.parameters.trained
    leaves = [trained[leaf.names[0]] for leaf in layout.leaves]
    plain = all(getattr(p, "grad_dtype", p.dtype) == p.dtype for p in leaves if p.requires_grad)
    if training.has_stand_ins or len(leaves) < len(trained) or not plain:
        loss.backward()
        return None
    turns, hides = survey(loss, leaves)
    backward: Callable[[], None] = loss.backward
    # A reentrant checkpoint hides leaves, so run backward first. The gradients still go through
    # `streamed`, as other ranks may be streaming theirs.
    if hides:
        backward()
        turns, backward = [None] * len(leaves), lambda: None
    training.begin()
    request = _request(training, None, training.weights, extra)
    if not (rest := streamed(request, leaves, turns, backward)):
        backward()
    return rest


def finish(training: Training, rest: Request, param_groups: ParamGroups) -> None:
    """Run the rest of a step that `stream` began, with the groups' keys as they are now."""
    groups = training.groups
    groups.read(param_groups, waits=False)
    run(replace(rest, numbers=groups.numbers, tensors=groups.inputs()))
