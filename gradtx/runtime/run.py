"""Running a call's program, on the kernels if they can take it and otherwise on plain torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import FINGERPRINT
from gradtx.core.hyperparams import scheduled, with_tensors
from gradtx.core.plan import NUMBERS, Plan
from gradtx.core.state import check_tensors
from gradtx.distributed.drift import fingerprint
from gradtx.runtime.capture import captured_replay, check_capturable
from gradtx.runtime.changes import refuse_parted
from gradtx.runtime.execution import Execution
from gradtx.runtime.inputs import GRADIENT, PARAMETER, Leaves, check_writable, piece_of, read
from gradtx.runtime.intake import Intake
from gradtx.runtime.reference import run_on_torch
from gradtx.runtime.replay import Replay
from gradtx.runtime.request import Request
from gradtx_kernels import dispatch
from gradtx_kernels.backend import Backend
from gradtx_kernels.internals import (
    any_requires_grad,
    differentiated,
    differentiating,
    lookalike_test,
    transformed,
)
from gradtx_kernels.tensors import PLAIN, lies_in


def run(
    request: Request, grads: Leaves, params: Leaves | None, tracked: bool
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """This rank's piece of each new leaf, unless it was written in place; and the new state."""
    try:
        return _run(request, grads, params, tracked)
    except _Differentiated:  # Nothing is written before the last callback has returned.
        pass
    return _run(request, grads, params, True)


class _Differentiated(Exception):
    """A rule or transform has used a tensor that requires grad, in a run that keeps no graph."""


def _start_again(request: Request) -> None:
    if not (request.donates or request.intake or request.plan.layout.topology.process_group):
        raise _Differentiated
    raise ValueError(
        "a rule or transform closes over a tensor that requires grad, and no derivative could "
        "reach it through a step that donates, spans ranks or runs during backward; detach the "
        "tensor, or use grad_and_value and then step with donate=False"
    )


def begin(request: Request) -> Intake | None:
    """For a call whose gradients are still to come. None if it has to wait for them all."""
    layout = request.plan.layout
    assert request.params and request.turns is not None
    request.check()
    grads, params = read(layout, request.grads, GRADIENT), read(layout, request.params, PARAMETER)
    refuse_parted(layout, request.params)
    if request.is_tracked(grads, params) or not request.compiled(grads)[0].intake:
        return None
    with suppress(_Differentiated):
        execution, backend, _ = _prepared(request, grads, params, False)
        if backend and not dispatch.capturing(layout.home):
            replay = _taken(_idle(execution, backend), execution, backend)
            return Intake(replay, execution, request.turns) if replay.enter(execution) else None
    return None


def _prepared(
    request: Request, grads: Leaves, params: Leaves | None, tracked: bool
) -> tuple[Execution, Backend | None, bool]:
    """With the back end that can run it, and whether a schedule has made it tracked."""
    chain, plan, layout = request.chain, request.plan, request.plan.layout
    program, inputs = request.compiled(grads)
    regular = _is_regular(plan, request.state, tracked)
    if dispatch.capturing(layout.home):
        check_capturable(request, program, inputs)

    def entry(key: str) -> Tensor:
        return request.state[NUMBERS][plan.entries[key].offset]

    for i, (name, schedule, limit) in chain.schedules.items():
        if i in program.inputs:
            schedule = with_tensors(schedule, map(inputs.get, count(i + 1)))
            inputs[i] = scheduled(name, schedule, limit, chain.step_for(name, entry))
            tracked |= torch.is_grad_enabled() and any_requires_grad([inputs[i]])
    watches = not tracked and torch.is_grad_enabled() and not chain.searches
    if tracked:
        _check_trackable(request, [*grads.tensors, *inputs.values()], params)
    elif watches and chain.retraced and any_requires_grad([x for i, x in inputs.items() if i >= 0]):
        _start_again(request)
    tensors = params.tensors if params else ()
    if request.donates and request.steps and (originals := _originals(request, params)):
        check_writable(layout, [originals.get(i, x) for i, x in enumerate(tensors)], grads.tensors)
    if FINGERPRINT in program.inputs:
        done = request.held or request.intake  # An intake has compared them before backward.
        inputs[FINGERPRINT] = 0.0 if done else _fingerprint(plan, tensors)
    execution = Execution(
        plan, program, request.state, grads.tensors, tensors, request.numbers, inputs, request.extra
    )
    if watches:
        execution.on_graph = partial(_start_again, request)
    fusable = regular and layout.fusable and grads.plain and (not params or params.plain)
    return execution, dispatch.choose(layout.home) if fusable and not tracked else None, tracked


def _run(
    request: Request, grads: Leaves, params: Leaves | None, tracked: bool
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    execution, backend, tracked = _prepared(request, grads, params, tracked)
    plan, tensors = request.plan, execution.params
    writes = request.donates and request.steps
    if request.intake:
        _resume(request.intake, execution)
    elif not (backend and replayed(execution, backend, dispatch.capturing(plan.layout.home))):
        if writes:
            check_writable(plan.layout, tensors, grads.tensors)
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            run_on_torch(execution, functional=tracked)
    results = execution.results()
    if not (request.held or tracked) and (originals := _originals(request, params)):
        with torch.no_grad():
            for i, original in originals.items():  # Each goes back to the order that it came in.
                if writes:
                    original.copy_(tensors[i])
                else:
                    results[i] = torch.empty_like(original, dtype=results[i].dtype).copy_(
                        results[i]
                    )
    return results, execution.new


def _fingerprint(plan: Plan, params: Sequence[Tensor]) -> Any:
    """Of the parameters that all data ranks must hold alike. 0 stands for none."""
    layout = plan.layout
    triples = zip(layout.leaves, layout.group_of, params, strict=False)
    data = layout.topology.data
    alike = [leaf.flat(x) for leaf, i, x in triples if layout.groups[i].sharding.reduce == data]
    return fingerprint(alike) if alike else 0.0


def _originals(request: Request, params: Leaves | None) -> dict[int, Tensor]:
    """The parameters that had to be copied into their leaf's order."""
    layout, others = request.plan.layout, params.others if params else ()
    pieces = {i: piece_of(layout, i, request.params, PARAMETER) for i in others}  # type: ignore[arg-type]
    return {i: x for i, x in pieces.items() if not lies_in(x, layout.leaves[i].order)}


def _is_regular(plan: Plan, state: Mapping[str, Tensor], tracked: bool) -> bool:
    """Refuses a state that is not the plan's, and says whether kernels can walk its tensors."""
    tensors = state.values()
    for fits in () if tracked else plan.guards:
        if fits(*tensors):
            return True
    check_tensors(plan, state)
    own = {f"{stage}/{key}" for stage, keys in plan.trees.items() for key in keys}
    regular = not tracked and all(
        type(x) in PLAIN and (key in own or lies_in(x, ())) for key, x in state.items()
    )
    if regular:
        plan.guards = [lookalike_test(list(tensors)), *plan.guards[:3]]
    return regular


def _check_trackable(request: Request, inputs: Sequence[Any], params: Leaves | None) -> None:
    if request.chain.narrow:
        made = [x for x in (params.tensors if params else ()) if x.grad_fn or transformed()]
        tensors = [x for x in (*inputs, *made, *request.state.values()) if isinstance(x, Tensor)]
        derived = request.functional or any(map(differentiated, tensors))
        if differentiating() or (torch.is_grad_enabled() and derived):
            raise ValueError(
                f"{request.chain.narrow[0]} rounds its state at random, so a step cannot be "
                "differentiated; keep its state in float32, or detach the step's inputs"
            )
    if request.donates:
        raise ValueError(
            "donate=True overwrites tensors, which cannot be done under vmap or while "
            "differentiating through the step; pass donate=False, or if no derivative is "
            "wanted, start from detached parameters such as gx.params(model)"
        )
    if request.plan.layout.topology.process_group:
        raise ValueError(
            "a step across ranks cannot be differentiated or vmapped; detach its inputs"
        )


def _idle(run: Execution, backend: Backend) -> list[Replay]:
    return run.program.replays.setdefault((backend, backend.stream(run.plan.layout.home)), [])


def _taken(idle: list[Replay], run: Execution, backend: Backend) -> Replay:
    try:
        return idle.pop()
    except IndexError:  # The first call, or others are running.
        return Replay(run.program, run.plan, backend, len(run.numbers))


def replayed(run: Execution, backend: Backend, capturing: bool) -> bool:
    if capturing:
        return captured_replay(run.program)(run)
    replay = _taken(idle := _idle(run, backend), run, backend)
    accepted = replay(run)
    idle.append(replay)
    return accepted


def _resume(intake: Intake, run: Execution) -> None:
    replay, run.buffers, intake.buffers = intake.replay, intake.buffers, {}
    if run.program is not replay.program or not replay(run):
        raise RuntimeError(
            "the chain or its parameters changed between backward and the step; change them "
            "after the step"
        )
    _idle(run, replay.linked.backend).append(replay)
