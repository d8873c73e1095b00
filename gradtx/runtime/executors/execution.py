"""One run of a program: its buffers' tensors, and the instructions that the host carries out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.context import Arguments, Function, Hook
from gradtx.core.state import State
from gradtx.runtime.executors.proposals import Proposals, Read
from gradtx_kernels.internals import any_requires_grad, observed, transformed
from gradtx_kernels.memory import picked
from gradtx_kernels.tensors import arranged


class Executor(Protocol):
    """Carries out one execution, in two parts."""

    is_atomic: bool  # It writes in one native call, which Ctrl-C cannot cut in two.

    def check(self) -> None:
        """Do all that may fail. Of what the caller holds, only a matrix rule's moments change."""

    def write(self) -> None: ...


class Execution:
    """The tensors and inputs of one run of a program, which an `Executor` works on."""

    on_graph: Callable[[], None] | None = None  # Called if a callback's results require grad.

    def __init__(
        self,
        program: p.Program,
        state: State,
        grads: Sequence[Any],
        params: Sequence[Tensor],
        missing: Sequence[int],  # The leaves that have no gradient.
        numbers: Sequence[Any],  # The chain's own inputs.
        inputs: Mapping[int, Any],  # The inputs that change from call to call.
        keywords: Mapping[str, Any],
    ) -> None:
        self.program, self.state, self.plan = program, state, state._plan
        self.old = state._tensors
        self.new = state._unmarked() if program.kind.donates else self.old.copy()
        self.grads, self.params, self.missing = grads, params, missing
        self.numbers, self.inputs, self.keywords = numbers, inputs, keywords
        self.buffers: dict[p.Buffer, Sequence[Any]] = {}

    def begin(self) -> None:
        """Prepare for instructions that the host carries out. Launches need none of this."""
        program, spans = self.program, self.plan.layout.spans
        self.proposals = Proposals(self.plan, self.old, self.new, program.kind.donates)
        self.waits: dict[p.Collective, Callable[[], Any]] = {}
        for buffers, leaves in (program.gradients, self.grads), (program.parameters, self.params):
            self.buffers.update((b, leaves[span]) for b, span in zip(buffers, spans, strict=True))
        self.buffers.update((b, [self.old[k] for k in keys]) for keys, b in program.state.items())

    def free(self, instruction: p.Free) -> None:
        for buffer in instruction.buffers:
            del self.buffers[buffer]

    def exchange(self, instruction: p.Collective) -> None:
        received = instruction.exchange.run([list(self.buffers[b]) for b in instruction.sent])
        if instruction.exchange.only_starts:
            received, self.waits[instruction] = received
        self.buffers.update(zip(instruction.received, received or (), strict=True))

    def wait(self, instruction: p.Wait) -> None:
        self.waits.pop(instruction.collective)()

    def call_back(self, instruction: p.Callback, read: Read) -> None:
        hook, layout = instruction.hook, self.plan.layout
        numbers = [picked(read(cell), at) for cell, at in instruction.numbers]
        eager = not (observed() or transformed())
        due = numbers.pop() if hook.when_due else None
        if due is not None and eager and not due.any():
            for buffer in (buffer for buffers in instruction.outputs for buffer in buffers):
                self.buffers[buffer] = [None] * len(layout.groups[buffer.group].leaves)
            return
        leaves = [
            [leaf for buffer in buffers for leaf in self._leaves(buffer, hook)]
            for buffers in instruction.inputs
        ]
        state = {
            key: form.wrap(self.old[f"{hook.stage}/{key}"])
            if form
            else self.old[f"{hook.stage}/{key}"]
            for key, form in self.plan.trees.get(hook.stage, {}).items()
        }
        structure = self.plan.specs.get(hook.stage)
        hold, gates = partial(self.proposals.hold, hook.stage), instruction.gates
        propose = partial(self.proposals.add, gates, read) if gates else hold
        given = Arguments(leaves, numbers, state, structure, self.keywords, propose)
        outputs, new = (
            _watched(hook.function, given, self.on_graph) if self.on_graph else hook.function(given)
        )
        hold(new)
        if hook.answer is not None:
            self.inputs = {**self.inputs, hook.answer: outputs[0]}
            return
        if hook.stacking:
            for buffers, flats in zip(instruction.outputs, outputs, strict=True):
                self.buffers.update((b, [flat]) for b, flat in zip(buffers, flats, strict=True))
            return
        # A donated step overwrites the parameters, so outputs that share their memory are copied.
        lent = {x.untyped_storage() for x in self.params} if self.program.kind.donates else ()
        for buffers, values in zip(instruction.outputs, map(iter, outputs), strict=True):
            for buffer in buffers:
                self.buffers[buffer] = tensors = []
                for leaf, x in zip(layout.groups[buffer.group].leaves, values, strict=False):
                    if x is not None:
                        x = x.to(buffer.dtype, copy=bool(lent) and x.untyped_storage() in lent)
                        x = arranged(x, leaf.order if hook.whole else ()) if eager else x
                    tensors.append(x)

    def _leaves(self, buffer: p.Buffer, hook: Hook) -> Sequence[Tensor]:
        if buffer.shaped or hook.stacking:
            return self.buffers[buffer]
        flats = buffer.packing.unpack(self.buffers[buffer])
        group = self.plan.layout.groups[buffer.group]
        return (
            [x.shaped(flat) for x, flat in zip(group.leaves, flats, strict=True)]
            if hook.whole
            else flats
        )

    def results(self) -> list[Tensor]:
        """Completes the new state, and returns a result for each leaf that has a new one."""
        program = self.program
        if not program.kind.donates:
            for keys, buffer in program.new_state.items():
                self.new.update(zip(keys, self.buffers[buffer], strict=True))
        elif program.kind.steps:
            return []
        return [*chain.from_iterable(map(self.buffers.__getitem__, program.results))]


def _watched(function: Function, given: Arguments, on_graph: Callable[[], None]) -> Any:
    """Run a callback with grad enabled, and call `on_graph` if a result requires grad.

    Its arguments are detached first, as leaf parameters and a loss do not make a step tracked.
    """
    leaves = [[*map(_detached, xs)] if any_requires_grad(xs) else xs for xs in given.leaves]
    keywords = {key: _detached(value) for key, value in given.keywords.items()}
    with torch.enable_grad():
        outputs, new = function(given._replace(leaves=leaves, keywords=keywords))
    if any_requires_grad([*new.values(), *(x for xs in outputs if type(xs) is list for x in xs)]):
        on_graph()
    return outputs, new


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x
