"""Replay: fill in the addresses and numbers, and launch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not, itemgetter
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.chain import PRESENT
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.wrapper import lag_slot
from gradtx.runtime.donation import check_writable
from gradtx.runtime.executors.addresses import Overlaps, Table, addresses_of
from gradtx.runtime.executors.allocation import makers
from gradtx.runtime.executors.execution import Execution
from gradtx.runtime.executors.link import Linked
from gradtx.runtime.executors.routes import Routes
from gradtx_kernels.backend import Backend
from gradtx_kernels.internals import note_writes

Action = Callable[[], Any]
# A buffer, what makes its tensors, what writes their addresses, and at which byte of the head.
_Allocation = tuple[p.Buffer, list[Callable[[], Tensor]], Callable[..., None], int]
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
        self.bytes = self.head.data.cast("B")
        self.words = self.bytes.cast("q")  # Quicker to write to than an array.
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
        self.is_atomic = len(self.writing) == 1 and backend.is_atomic(self.writing[0])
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
        self.on_device: Sequence[tuple[Tensor, Tensor]] = ()
        self.places = {
            i: at if n is None else slice(at, at + n) for i, (_, at, n) in program.inputs.items()
        }
        self.own_places = [(i, at) for i, at in self.places.items() if 0 <= i < numbers]
        self.last_numbers: Any = None
        self.last_present: Any = None
        # The address table lists the state, then the gradients, then the parameters.
        first, leaves = len(self.keys), len(gradient_bytes)
        entries = self.head[p.OVERRIDDEN :][: first + leaves * (1 + program.uses_params)]
        self.table = Table(entries, 1 if plan.layout.home.type == "cpu" else alignment)
        sizes, overwrites = (gradient_bytes, parameter_bytes), program.kind.overwrites
        self.overlaps = Overlaps(entries, first, *sizes) if overwrites else None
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
            case p.Allocate(buffers):
                return partial(self._allocate, [self._allocation(buffer) for buffer in buffers])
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

    def _allocation(self, buffer: p.Buffer) -> _Allocation:
        own = makers(buffer, self.layout)
        return buffer, own, Struct(f"<{len(own)}q").pack_into, 8 * self.linked.entries[buffer]

    def _allocate(self, allocations: list[_Allocation]) -> None:
        buffers, head = self.run.buffers, self.bytes
        for buffer, own, enter, at in allocations:
            buffers[buffer] = tensors = [make() for make in own]
            enter(head, at, *map(Tensor.data_ptr, tensors))
        self.upload()

    def _call_back(self, instruction: p.Callback, run: Execution) -> None:
        run.call_back(instruction, self.linked.read)
        if (i := instruction.hook.answer) in self.places:
            answer = self.linked.read(self.program.inputs[i]), run.inputs[i]
            self.on_device = *self.on_device, answer

    def enter(self, run: Execution) -> bool:
        """Fill in the frame. False if kernels cannot follow the caller's addresses."""
        self.run, tensors = run, (*self.state(run.old), *run.grads, *run.params)
        if (addresses := self.table.enter(tensors, bool(run.missing))) is None:
            return False
        if self.overlaps and self.overlaps.may_hold(addresses):
            check_writable(self.layout, run.params, run.grads)
        if run.numbers is not self.last_numbers:
            for i, place in self.own_places:
                self.floats[place] = run.numbers[i]
            self.last_numbers = run.numbers
        self.on_device = self._enter_inputs(run) if run.inputs else ()
        return True

    def _enter_inputs(self, run: Execution) -> list[tuple[Tensor, Tensor]]:
        """Returns those that are on the device, each after the cell that it must be copied to."""
        program, floats, places = self.program, self.floats, self.places
        on_device = []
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
        return on_device

    def check(self) -> None:
        run = self.run
        if self.on_host:
            run.begin()
        if not self.program.kind.donates:
            run.new[NUMBERS] = numbers = torch.empty_like(run.old[NUMBERS])
            self.words[p.NEW_NUMBERS] = numbers.data_ptr()
        if self.uploads and (self.on_device or self.frame.is_remote):
            self.upload()
        if self.on_host:
            _without_grad(self.checking)
        else:
            for action in self.checking:
                action()

    def write(self) -> None:
        program, run = self.program, self.run
        if program.kind.donates:  # First, so that Ctrl-C cannot leave a write unknown to autograd.
            written = list(map(run.old.get, program.written))
            if program.kind.steps and program.results:
                moved = run.params
                if run.missing and self.skips:
                    moved = compress(moved, map(is_not, run.grads, repeat(None)))
                written += moved
            note_writes(written)
        if self.on_host:
            _without_grad(self.writing)
        else:
            for action in self.writing:
                action()
        self.run = None
        self.idle.append(self)

    def upload(self) -> None:
        self.frame.upload()
        for cell, value in self.on_device:
            cell.copy_(value, non_blocking=True)


@torch.no_grad()
def _without_grad(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
