"""Replay: fill in the addresses and numbers, and launch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.chain import PRESENT
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.wrapper import lag_slot
from gradtx.runtime.donation import check_writable
from gradtx.runtime.executors.addresses import Table, addresses_of
from gradtx.runtime.executors.execution import Execution
from gradtx.runtime.executors.link import Linked
from gradtx.runtime.executors.routes import Routes
from gradtx_kernels.backend import Backend
from gradtx_kernels.internals import note_writes

Action = Callable[[], Any]
# Tested first, as `isinstance(x, Tensor)` takes longer than storing a number.
_NUMBERS = {int, float, np.ndarray}
_LAUNCHES = (p.Pass, p.Fold, p.Scalars)


class Replay:
    """A program with its launches built. It serves one call at a time, on one stream."""

    def __init__(self, run: Execution, backend: Backend, idle: list["Replay"]) -> None:
        """`idle` is the list of free replays, to which this one returns after each call."""
        program, plan, numbers = run.program, run.plan, len(run.numbers)
        self.program, self.layout, self.idle = program, plan.layout, idle
        self.linked = linked = Linked(program, plan.layout, backend)
        self.frame, self.head = linked.frame, linked.frame.head
        self.floats = self.head[linked.workspace :].view(np.float64)
        self.keys = [OVERRIDES, NUMBERS, NUMBERS, *(key for keys in program.state for key in keys)]
        self.state = itemgetter(*self.keys)
        rest = program.checking + program.writing
        self.on_host = not all(isinstance(x, (*_LAUNCHES, p.Allocate)) for x in rest)
        self.routes = Routes(program, linked, self._actions) if program.intake else None
        # Launches cannot fail, so those that end the checks can be joined with those that write.
        cut = len(program.checking)
        while cut and isinstance(program.checking[cut - 1], _LAUNCHES):
            cut -= 1
        self.checking, self.writing = (
            backend.joined([action for x in part for action in self._actions(x)], self.frame)
            for part in (rest[:cut], rest[cut:])
        )
        alignment = max((buffer.dtype.itemsize for buffer in linked.entries), default=1)
        gradient_bytes, parameter_bytes = (
            [n * buffer.dtype.itemsize for buffer in buffers for n in buffer.packing.sizes]
            for buffers in (program.gradients, program.parameters)
        )
        # In a window, in a wrapper or across ranks, a leaf without a gradient may still move.
        wraps = any(key.endswith(f"/{lag_slot(0)}") for key in plan.entries)
        self.skips = plan.skips_missing and not (
            plan.windowed or wraps or plan.layout.topology.process_group
        )
        # An `Allocate` uploads the frame itself.
        self.uploads = not isinstance(rest[0], p.Allocate)
        self.run: Any = None
        self.on_device: list[tuple[Tensor, Tensor]] = []
        self.places = {
            i: at if n is None else slice(at, at + n) for i, (_, at, n) in program.inputs.items()
        }
        self.own_places = [(i, at) for i, at in self.places.items() if 0 <= i < numbers]
        self.last_numbers: Any = None
        self.last_present: Any = None
        # The address table lists the state, then the gradients, then the parameters.
        first, leaves = len(self.keys), len(gradient_bytes)
        entries = self.head[p.OVERRIDDEN :][: first + leaves * (1 + program.kind.has_params)]
        nbytes = (gradient_bytes, parameter_bytes) if program.kind.overwrites else None
        self.table = Table(entries, alignment, first, nbytes)
        self.gradient_entries = entries[first : first + leaves]

    def _actions(self, instruction: p.Instruction) -> list[Action]:
        if isinstance(instruction, _LAUNCHES):
            return self.linked.launches_of(instruction)
        return [self._on_host(instruction)]

    def _on_host(self, instruction: p.Instruction) -> Action:
        linked = self.linked
        made: Sequence[p.Buffer] = ()
        act: Callable[[Execution], Any]
        match instruction:
            case p.Allocate(made):
                act = lambda run: [run.allocate(buffer) for buffer in made]  # noqa: E731
            case p.Collective(exchange, cells=cells) if cells:
                region = [[linked.region(cells)]]
                return lambda: exchange.run(region)
            case p.Collective(_, _, made):
                act = lambda run: run.exchange(instruction)  # noqa: E731
            case p.Callback(outputs=outputs):
                made = [buffer for buffers in outputs for buffer in buffers]
                act = partial(self._call_back, instruction)
            case p.Wait():
                return lambda: self.run.wait(instruction)
            case p.Commit():
                return lambda: self.run.proposals.commit(instruction, linked.read)
            case _:
                return lambda: self.run.free(instruction)

        def with_addresses() -> None:
            act(self.run)
            for buffer in made:
                at, tensors = linked.entries[buffer], self.run.buffers[buffer]
                self.head[at : at + len(tensors)] = addresses_of(tensors)
            self.upload()

        return with_addresses

    def _call_back(self, instruction: p.Callback, run: Execution) -> None:
        run.call_back(instruction, self.linked.read)
        if (i := instruction.hook.answer) in self.places:
            self.on_device.append((self.linked.read(self.program.inputs[i]), run.inputs[i]))

    def enter(self, run: Execution) -> bool:
        """Fill in the frame. False if kernels cannot follow the caller's addresses."""
        program, floats, places, self.run = self.program, self.floats, self.places, run
        tensors = *self.state(run.old), *run.grads, *run.params
        if not self.table.enter(tensors, bool(run.missing), self._check_writable):
            return False
        if run.numbers is not self.last_numbers:
            for i, place in self.own_places:
                floats[place] = run.numbers[i]
            self.last_numbers = run.numbers
        self.on_device = on_device = []
        for i, value in run.inputs.items():
            if i not in places:
                continue
            if i == PRESENT:  # Storing an array is slow, and calls that miss nothing share one.
                if value is not self.last_present:
                    floats[places[i]] = self.last_present = value
            elif type(value) in _NUMBERS or not isinstance(value, Tensor):
                floats[places[i]] = value
            elif value.is_cpu:
                floats[places[i]] = value.tolist()
            else:
                on_device.append((self.linked.read(program.inputs[i]), value.detach()))
                # The device's copy of this word gets the tensor's value. NaN here makes any later
                # number differ from the last upload, so that it is uploaded.
                floats[places[i]] = np.nan
        return True

    def _check_writable(self) -> None:
        check_writable(self.layout, self.run.params, self.run.grads)

    def check(self) -> None:
        run = self.run
        if self.on_host:
            run.begin()
        if not self.program.kind.donates:
            run.new[NUMBERS] = numbers = torch.empty_like(run.old[NUMBERS])
            self.head[p.NEW_NUMBERS] = numbers.data_ptr()
        if self.uploads and (self.on_device or self.frame.is_remote):
            self.upload()
        if self.on_host:
            _without_grad(self.checking)
        else:
            for action in self.checking:
                action()

    def write(self) -> None:
        program, run = self.program, self.run
        if self.on_host:
            _without_grad(self.writing)
        else:
            for action in self.writing:
                action()
        self.run = None
        self.idle.append(self)
        if program.kind.donates:
            written = list(map(run.old.get, program.written))
            if program.kind.steps and program.results:
                moved = run.params
                if run.missing and self.skips:
                    moved = compress(moved, map(is_not, run.grads, repeat(None)))
                written += moved
            note_writes(written)

    def upload(self) -> None:
        self.frame.upload()
        for cell, value in self.on_device:
            cell.copy_(value, non_blocking=True)


@torch.no_grad()
def _without_grad(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
