"""`update` and `step`, top to bottom: check, run the stages, land."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.core import intake, landing, ledger
from gradtx.core.hyperparams import NON_NEGATIVE, Hyperparam, as_scalar, check_value, resolve
from gradtx.core.lane import Lane
from gradtx.core.plan import Plan
from gradtx.core.run import Run, Turn
from gradtx.core.stage import Stage, Trait, settling_place
from gradtx.core.state import SPENT, check_slots
from gradtx.core.sums import inverse, settle
from gradtx.layout.match import Given, firsts
from gradtx.layout.paths import flatten
from gradtx_kernels import any_requires_grad, observed, transformed


@dataclass(frozen=True)
class Call:
    """The arguments of one call, with the trees flattened."""

    stages: Sequence[Stage]
    declared: Mapping[str, Hyperparam]  # By "stage.name", in the chain's order.
    plan: Plan
    tensors: Mapping[str, Tensor]
    grads: Given
    params: Given | None
    like: Given | None  # The tree that updates take the form of. None asks for new parameters.
    donate: bool
    closes: bool
    extra: Mapping[str, Any]

    @property
    def weight(self) -> Any:
        return self.extra.get("weight")

    @property
    def count(self) -> Any:
        return self.extra.get("count")


def execute(call: Call) -> tuple[list[Any], dict[str, Tensor]]:
    """The leaves of the resulting tree, and the new state's tensors."""
    _refuse_mismatch(call)
    stages = list(call.stages)
    held = call.plan.windowed and not call.closes
    if held:
        del stages[1 + next(i for i, s in enumerate(stages) if s.traits & Trait.WINDOW) :]
    # A held call reaches no later stage, but a given scale says what its norm means.
    wanted = {
        f"{name}.{key}": limit
        for place, (name, stage) in enumerate(zip(call.plan.names, call.stages, strict=True))
        for key, limit in stage.limits.items()
        if place < len(stages) or stage.traits & Trait.GIVEN
    }
    hyper = resolve(call.declared, call.tensors, call.tensors[ledger.STEP], wanted)
    tracked = _tracked(call, hyper.values())
    if tracked and call.donate:
        raise ValueError(
            "donate=True overwrites tensors, which cannot be done under vmap or while "
            "differentiating through the step; pass donate=False"
        )
    if tracked and call.plan.layout.topology.team:
        raise ValueError(
            "a step across ranks cannot be differentiated or vmapped; detach its inputs"
        )
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        run = _start(call, stages)
        turns = _turns(call, run, hyper)
        for stage, turn in zip(call.stages, turns, strict=True):
            stage.begin(turn)
        _apply(call, run, stages, turns)
        result = _hold(call) if held else _land(call, run, turns)
        run.commit()
        for stage, turn in zip(call.stages, turns, strict=True):
            stage.end(turn)
        ledger.close(run, held)
        if call.donate:
            _hand_over(run)
    return result, run.new


def _refuse_mismatch(call: Call) -> None:
    plan = call.plan
    if tuple(stage.structure() for stage in call.stages) != plan.structure:
        raise ValueError(
            f"this state was made by another chain ({', '.join(plan.names)}), or by one with "
            "other settings; use the state from this chain's init"
        )
    check_slots(plan, call.tensors)
    for keyword in call.extra.keys() - {"weight", "count", "flush"}:
        if not any(stage.takes(keyword) for stage in call.stages):
            raise TypeError(
                f"no stage takes {keyword}=; the chain itself takes weight, count and flush"
            )
    for name, stage in zip(plan.names, call.stages, strict=True):
        if call.params is None and stage.traits & Trait.PARAMS:
            raise ValueError(f"{name} needs the parameters: call update(grads, state, params)")
    if call.weight is not None and call.count is not None:
        raise ValueError("pass weight= for a mean or count= for a sum, not both")
    for name, n in (("weight", call.weight), ("count", call.count)):
        if n is not None:
            check_value(name, n, NON_NEGATIVE)
    pooled = [group.leaves[0].path for group in plan.layout.groups if group.spread.pooled]
    if pooled and call.weight is not None and any(g is not None for g in call.grads.leaves):
        raise ValueError(
            f"the gradient of {pooled[0]!r} already holds other ranks' work, so weight= cannot "
            "reweight it; differentiate the summed loss and pass count= instead"
        )


def _tracked(call: Call, hyper: Iterable[Tensor]) -> bool:
    """Whether the result is differentiated or batched. Leaf parameters alone do not ask for it."""
    if transformed():
        return True
    if not torch.is_grad_enabled():
        return False
    inputs = (*call.grads.leaves, *hyper, *call.tensors.values(), *flatten(dict(call.extra))[0])
    params = call.params.leaves if call.params else ()
    return any_requires_grad(inputs) or (
        any_requires_grad(params) and any(getattr(param, "grad_fn", None) for param in params)
    )


def _start(call: Call, stages: Sequence[Stage]) -> Run:
    plan, layout = call.plan, call.plan.layout
    params = None if call.params is None else intake.parameters(layout, call.params)
    grads = intake.gradients(layout, call.grads, call.params)
    if call.donate and call.like is None and params:
        intake.check_writable(layout, params, grads)

    def use_up() -> None:
        for key in () if observed() else _donated(plan):
            setattr(call.tensors[key], SPENT, True)

    run = Run(
        plan,
        call.tensors,
        dict(call.tensors),
        [
            Lane(i, group, grads[i], params[i] if params else None)
            for i, group in enumerate(layout.groups)
        ],
        call.like is None,
        call.donate,
        call.closes,
        call.extra,
        ord=next(
            (s.settings["ord"] for s in call.stages if "ord" in s.settings and not s.masks), 2.0
        ),
        checks_left=sum(bool(stage.traits & Trait.CHECK) for stage in stages),
        before_write=use_up,
    )
    if (n := call.count if call.weight is None else call.weight) is not None:
        run.reweigh(items := as_scalar(n, layout.home))
        if call.count is not None:
            run.multiply([lane for lane in run.lanes if not lane.pooled], inverse(items))
    return run


def _turns(call: Call, run: Run, hyper: Mapping[str, Tensor]) -> list[Turn]:
    return [
        Turn(
            run,
            name,
            [lane for lane in run.lanes if place in lane.group.stages],
            {key: hyper[full] for key in stage.hyper if (full := f"{name}.{key}") in hyper},
        )
        for place, (name, stage) in enumerate(zip(call.plan.names, call.stages, strict=True))
    ]


def _apply(call: Call, run: Run, stages: Sequence[Stage], turns: Sequence[Turn]) -> None:
    # Nothing is overwritten while a user's code can still fail.
    risky = max((i for i, s in enumerate(stages) if s.traits & Trait.OPAQUE), default=-1)
    patient = settling_place(stages)
    for i, stage in enumerate(stages):
        run.in_place = call.donate and i > risky
        if i == patient:
            settle(run)
        stage.apply(turns[i])
    run.in_place = call.donate
    if patient == len(stages) and (call.closes or not call.plan.windowed):
        settle(run)


def _hold(call: Call) -> list[Any]:
    layout = call.plan.layout
    if call.like is not None:
        return landing.place_updates(layout, call.like, landing.zero_updates(layout))
    assert call.params is not None
    if not call.params.match.shared:
        return list(call.params.leaves)
    return landing.place_params(call.params, firsts(layout, call.params, "parameters"))


def _land(call: Call, run: Run, turns: Sequence[Turn]) -> list[Any]:
    layout = call.plan.layout
    for lane in run.lanes:
        run.rewrite(lane, run.value(lane))
        if lane.params is not None:
            lane.updated = run.param(lane) + run.value(lane)
    for stage, turn in zip(call.stages, turns, strict=True):
        stage.land(turn)
    last_pass = landing.new_params if call.like is None else landing.updates
    pieces = [piece for lane in run.lanes for piece in last_pass(run, lane)]
    if call.like is not None:
        return landing.place_updates(layout, call.like, landing.wrapped(layout, pieces))
    assert call.params is not None
    if not call.donate:
        return landing.place_params(call.params, landing.wrapped(layout, pieces))
    landing.finish_donation(layout, call.params)
    return _hold(call)


def _donated(plan: Plan) -> list[str]:
    """The buffers, and one tensor that every call replaces, for states that have no buffers."""
    return [ledger.OUTCOME, *plan.chunks]


def _hand_over(run: Run) -> None:
    """The new state gets the old one's memory, under tensor objects that are not marked."""
    run.before_write()
    for key in run.plan.chunks:
        if run.new[key] is not run.old[key]:
            run.old[key].copy_(run.new[key])
        run.new[key] = run.old[key] if observed() else run.old[key].detach()
