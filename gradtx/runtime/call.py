"""The prepared call: the one way into a step.

    call, *found = prepared(request)    one guard shows that an earlier call's decisions hold
    call.run(request, *found)           fill in the inputs, check, and write

`update`, `step`, `grad_step`, `gx.Optimizer` and the custom operator all come through here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.cache import program_for
from gradtx.compiler.graph import Kind
from gradtx.core.chain import PARAMS
from gradtx.core.state import State
from gradtx.layout.paths import flatten
from gradtx.runtime import tracking
from gradtx.runtime.changes import refuse_new_peers, refuse_parted
from gradtx.runtime.donation import check_writable, finish_donation
from gradtx.runtime.executors.capture import captured_replay
from gradtx.runtime.executors.custom_op import through_op
from gradtx.runtime.executors.execution import Execution, Executor
from gradtx.runtime.executors.reference import Reference
from gradtx.runtime.executors.replay import Replay
from gradtx.runtime.growth import watch
from gradtx.runtime.guard import Guard, Leaves
from gradtx.runtime.inputs import Filler, Inputs, Variants, check_keywords, variants_of
from gradtx.runtime.interrupts import uninterrupted
from gradtx.runtime.leaves import PARAMETER, piece_of, warn_of_partial
from gradtx.runtime.request import Pieces, Request, weighting_of, without
from gradtx_kernels import dispatch
from gradtx_kernels.internals import (
    any_requires_grad,
    differentiating,
    eager,
    observed,
    transformed,
)
from gradtx_kernels.tensors import lies_in

_KINDS_KEPT, _GUARDS_KEPT = 32, 4  # Kinds of request for a plan, and guards for a kind.
_COUNTS = {"weight", "count", "flush"}


def run(request: Request) -> tuple[Pieces, State]:
    """Run a request, and return the resulting pieces and the new state.

    There are no pieces if the call is held, or writes the parameters in place.
    """
    call, leaves, inputs = prepared(request)
    return call.run(request, leaves, inputs)


def prepared(request: Request) -> tuple["Call", Leaves, Inputs]:
    """The call that serves a request, the request's leaves, and the inputs of users' rules."""
    chain, plan, extra = request.chain, request.state._plan, request.extra
    variants, inputs = variants_of(chain, plan) if chain.retraced else ((), {})
    # A guard cannot check traced or `torch.func` tensors, so the call is not cached.
    if not eager():
        guard, leaves = Guard.of(request, reusable=False)
        return Call(request, guard, variants), leaves, inputs
    key = (
        chain.key,
        request.grads and request.grads.match,
        request.params and request.params.match,
        request.steps,
        request.donates,
        request.held,
        request.scaler is None,
        (weighting_of(extra), *extra) if extra else (),
        variants,
    )
    for call in (known := plan.calls.get(key, ())):
        if leaves := call.guard.check(request):
            return call, leaves, inputs
    guard, leaves = Guard.of(request, reusable=True)
    call = Call(request, guard, variants)
    guard.learn(request, call.uses_params)
    if len(plan.calls) >= _KINDS_KEPT:
        plan.calls.clear()
    plan.calls[key] = call, *known[: _GUARDS_KEPT - 1]
    return call, leaves, inputs


class Call:
    """A prepared call: the program and every other decision that holds while one guard passes."""

    def __init__(self, request: Request, guard: Guard, variants: Variants) -> None:
        chain, extra, plan = request.chain, request.extra, request.state._plan
        # Keep the chain alive, as its key holds the ids of its functions.
        self.chain, self.plan, self.layout, self.guard = chain, plan, plan.layout, guard
        self.numbers = chain.numbers_for(plan)
        check_keywords(chain, extra)
        asked = request.held, request.steps, request.donates, request.params is not None
        how = request.grads is None, request.scaler is not None
        kind = Kind(*asked, weighting_of(extra), guard.dtypes, variants, *how)
        self.program = program_for(chain, plan, kind)
        self.uses_params = self.program.uses_params
        self.traced, self.transformed = observed(), transformed()
        own = (request.state._tensors[key] for keys in self.program.state for key in keys)
        fused = guard.plain and plan.layout.fusable and all(lies_in(x, ()) for x in own)
        self.backend = dispatch.choose(plan.layout.home) if fused else None
        self.filler = Filler(
            self.program, chain, plan, guard.plain and plan.layout.home.type == "cpu"
        )
        ignored = tuple(extra.keys() & chain.ignored)
        # A keyword that requires grad makes the step keep a graph. The loss is exempt, as it may
        # still have the graph that its gradients came from.
        unasking = {*ignored, *(["value"] if chain.needs_value else [])}
        self.asking = [] if chain.searches else list(extra.keys() - unasking)
        self.nests = not _COUNTS.issuperset(self.asking)  # A user's keyword may hold a tree.
        # A user's code may turn out to use a tensor that requires grad.
        self.watches = (bool(chain.retraced) or self.program.calls_back) and not chain.searches
        self.may_track = self.transformed or guard.may_ask_for_a_graph or bool(self.asking)
        self.overwrites, self.writes_early = kind.overwrites, self.program.writes_early
        layout, tied = plan.layout, request.params and request.params.match.shared
        self.finishes = self.overwrites and (tied or layout.has_dtensors)
        partials = layout.has_dtensors and request.held and request.grads and guard.odd_grads
        # The work on each request that the guard cannot do, and whether this kind needs it.
        work: list[tuple[Callable[[Any], None], Any]] = [
            (partial(_drop_keywords, ignored), ignored),
            (lambda _: refuse_new_peers(), layout.topology.started_alone),
            (lambda request: refuse_parted(layout, request.params), tied),
            (lambda request: warn_of_partial(layout, request.grads), partials),
        ]
        self.checks = [check for check, needed in work if needed]

    def run(self, request: Request, leaves: Leaves, inputs: Inputs) -> tuple[Pieces, State]:
        tracked = self.check(request, leaves, inputs)
        if self.traced and not tracked:
            pieces, state = through_op(self.program, request, *leaves[:2], run)
            if self.finishes:
                finish_donation(self.layout, request.params)
            return pieces, state
        try:
            result = self._run(request, leaves, inputs, tracked)
        except tracking.Differentiated:  # Nothing is written before the last callback has returned.
            return self._run(request, leaves, inputs, True)
        if tracked and not (self.traced or differentiating()):
            watch(request, *result)
        return result

    def _is_tracked(self, request: Request) -> bool:
        """Whether the step is differentiated or vmapped, and so must run as plain torch."""
        if self.transformed:
            return True
        if not torch.is_grad_enabled():
            return False
        if self.guard.may_ask_for_a_graph and tracking.leaves_ask_for_a_graph(request):
            return True
        tensors = request.tensors
        if not (tensors or self.asking):
            return False
        given = [*map(request.extra.get, self.asking), *tensors.values()]
        return any_requires_grad(flatten(given)[0] if self.nests else given)

    def check(self, request: Request, leaves: Leaves, inputs: Inputs) -> bool:
        """Make the checks that the guard cannot, and add the caller's numbers to `inputs`.

        Returns whether the step is tracked.
        """
        for check in self.checks:
            check(request)
        if (tracked := request.tracked) is None:
            tracked = self._is_tracked(request) if self.may_track or request.tensors else False
        if (tracked or self.traced) and self.chain.searches:
            tracking.refuse_tracked_search()
        if request.tensors:
            inputs.update(request.tensors)
        if self.filler.takes_given:
            self.filler.add_given(inputs, request, leaves[2])
        return tracked

    def execution(
        self, request: Request, leaves: Leaves, inputs: Inputs, tracked: bool
    ) -> tuple[Execution, bool]:
        """The request's `Execution`, and whether it is tracked.

        An untracked call becomes tracked here if a schedule's value requires grad.
        """
        chain, filler, extra = request.chain, self.filler, request.extra
        grads, params, missing = leaves
        if filler.schedules and filler.add_schedules(inputs, request, tracked):
            tracked = tracked or (request.tracked is None and torch.is_grad_enabled())
        if filler.compares:
            filler.add_fingerprint(inputs, request, params)
        if tracked:
            tracking.check_trackable(request, [*grads, *inputs.values()], params)
        if chain.searches:
            extra = {**extra, PARAMS: request.params}
        numbers, params = request.numbers, params if self.uses_params else ()
        if numbers is None:
            numbers = self.numbers if chain is self.chain else chain.numbers_for(self.plan)
        run = Execution(self.program, request.state, grads, params, missing, numbers, inputs, extra)
        if self.watches and not tracked and request.tracked is None and torch.is_grad_enabled():
            run.on_graph = partial(tracking.start_again, request)
            captured = inputs and chain.retraced and [x for i, x in inputs.items() if i >= 0]
            if captured and any_requires_grad(captured):
                run.on_graph()
        return run, tracked

    def replay(self, request: Request, run: Execution) -> Replay | None:
        """A `Replay` filled in for this run, or None if kernels cannot serve it."""
        if not self.backend:
            return None
        home = self.layout.home
        if dispatch.capturing(home):
            replay = captured_replay(request, run)
        else:  # Take an idle replay of the current stream, or make one.
            idle = self.program.replays[self.backend, self.backend.stream(home)]
            try:
                found = idle.pop()
            except IndexError:
                found = None
            replay = found or Replay(run, self.backend, idle)
        return replay if replay.enter(run) else None

    def _run(
        self, request: Request, leaves: Leaves, inputs: Inputs, tracked: bool
    ) -> tuple[Pieces, State]:
        run, tracked = self.execution(request, leaves, inputs, tracked)
        odd = self.guard.odd_params and run.params and not tracked
        originals = self._originals(request, run) if odd else {}
        executor: Executor | None = None
        if request.intake:
            executor = request.intake.resumed(run)
        elif not tracked:
            executor = self.replay(request, run)
        executor = executor or Reference(run, functional=tracked)
        if self.writes_early:
            return uninterrupted(self._check_and_write, request, run, executor, originals)
        executor.check()
        # Ctrl-C must wait for a donation, unless that is one native call with nothing to follow.
        if request.donates and (
            not executor.is_atomic or originals or self.finishes or request.then or request.intake
        ):
            return uninterrupted(self._write, request, run, executor, originals)
        return self._write(request, run, executor, originals)

    def _check_and_write(
        self, request: Request, run: Execution, executor: Executor, originals: dict[int, Tensor]
    ) -> tuple[Pieces, State]:
        try:
            executor.check()
        except BaseException:
            run.proposals.own_up()
            raise
        return self._write(request, run, executor, originals)

    def _write(
        self, request: Request, run: Execution, executor: Executor, originals: dict[int, Tensor]
    ) -> tuple[Pieces, State]:
        old = request.state
        # `gx.Optimizer` runs a chain derived from its groups, but the state keeps the user's chain.
        chain = request.chain if request.numbers is None else old._chain
        if request.donates:
            old._use_up((chain, run.new) if executor.is_atomic else None)
        executor.write()
        pieces = run.results()
        if originals:
            self._restore_orders(originals, run, pieces)
        if self.finishes:
            finish_donation(self.layout, request.params)
        new = old._followed_by(chain, run.new, request.position, request.donates)
        if request.then:
            request.then(new)
        return pieces, new

    def _originals(self, request: Request, run: Execution) -> dict[int, Tensor]:
        """By leaf, the caller's parameters that had to be copied into the leaf's memory order."""
        layout, params = self.layout, request.params
        assert params
        pieces = {i: piece_of(layout, i, params, PARAMETER) for i in self.guard.odd_params}
        originals = {i: x for i, x in pieces.items() if not lies_in(x, layout.leaves[i].order)}
        if originals and self.overwrites:
            check_writable(layout, [originals.get(*x) for x in enumerate(run.params)], run.grads)
        return originals

    def _restore_orders(
        self, originals: dict[int, Tensor], run: Execution, pieces: list[Tensor]
    ) -> None:
        for i, original in originals.items():
            if self.overwrites:
                original.detach().copy_(run.params[i].detach())
            elif pieces:
                pieces[i] = torch.empty_like(original, dtype=pieces[i].dtype).copy_(pieces[i])


def _drop_keywords(ignored: Sequence[str], request: Request) -> None:
    request.extra = without(request.extra, ignored)
