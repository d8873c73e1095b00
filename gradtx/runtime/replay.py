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
from gradtx.core.plan import NUMBERS, OVERRIDES, Plan
from gradtx.core.wrapper import lag_slot
from gradtx.runtime.addresses import Ranges, Table, addresses_of
from gradtx.runtime.collector import without_collection
from gradtx.runtime.execution import Execution
from gradtx.runtime.inputs import check_writable
from gradtx.runtime.link import Linked
from gradtx.runtime.routes import Routes
from gradtx_kernels.backend import Backend

Action = Callable[[], Any]
_LAUNCHES = (p.Pass, p.Fold, p.Scalars)


class Replay:
    """A linked program. It serves one call at a time, on one stream."""

    def __init__(self, program: p.Program, plan: Plan, backend: Backend, numbers: int) -> None:
        self.program, self.layout = program, plan.layout
        self.linked = linked = Linked(program, plan.layout, backend)
        self.frame, self.head = linked.frame, linked.frame.head
        self.floats = self.head[linked.workspace :].view(np.float64)
        self.keys = [OVERRIDES, NUMBERS, NUMBERS, *(key for keys in program.state for key in keys)]
        self.state = itemgetter(*self.keys)
        rest = program.checking + program.writing
        self.on_host = not all(isinstance(x, (*_LAUNCHES, p.Allocate)) for x in rest)
        self.routes = Routes(program, linked, self._action) if program.intake else None
        # Launches cannot fail, so those at the end of the checks may join the ones that write.
        actions = list(map(self._action, rest))
        cut = len(program.checking)
        while cut and isinstance(program.checking[cut - 1], _LAUNCHES):
            cut -= 1
        self.checking, self.writing = (
            backend.joined(part, self.frame) for part in (actions[:cut], actions[cut:])
        )
        alignment = max((buffer.dtype.itemsize for buffer in linked.entries), default=1)
        self.gradient_bytes, self.parameter_bytes = (
            [n * buffer.dtype.itemsize for buffer in buffers for n in buffer.packing.sizes]
            for buffers in (program.gradients, program.parameters)
        )
        # In a window, in a wrapper or across ranks, a leaf without a gradient may still move.
        wraps = any(key.endswith(f"/{lag_slot(0)}") for key in plan.entries)
        self.skips = plan.skips_missing and not (
            plan.windowed or wraps or plan.layout.topology.process_group
        )
        self.overwrites = program.kind.donates and program.kind.steps
        if not isinstance(rest[0], p.Allocate):  # That uploads by itself.
            self.checking.insert(0, self.upload)
        self.run: Any = None
        self.on_device: list[tuple[Tensor, Tensor]] = []
        self.places = {
            i: at if n is None else slice(at, at + n) for i, (_, at, n) in program.inputs.items()
        }
        self.own_places = [(i, at) for i, at in self.places.items() if 0 <= i < numbers]
        self.last_numbers: Any = None
        # The address table lists the state, then the gradients, then the parameters.
        first, leaves = len(self.keys), len(self.gradient_bytes)
        self.gradients, self.parameters = slice(first, first + leaves), slice(first + leaves, None)
        count = first + leaves * (1 + program.kind.has_params)
        self.table = Table(self.head[p.OVERRIDDEN :][:count], alignment)
        self.gradient_entries = self.head[p.OVERRIDDEN :][self.gradients]
        self.ranges = Ranges([], [], [])

    def _action(self, instruction: p.Instruction) -> Action:
        linked = self.linked
        if launch := linked.launch(instruction):
            return launch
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
            case p.Commit():
                return lambda: self.run.commit(instruction, linked.read)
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
        program, floats, places = self.program, self.floats, self.places
        if not (addresses := self.table.enter((*self.state(run.old), *run.grads, *run.params))):
            return False
        if self.overwrites:
            if (own := addresses[self.parameters]) != self.ranges.addresses:
                self.ranges = Ranges(own, self.parameter_bytes, self.gradient_bytes)
            if self.ranges.may_overlap(self.gradient_entries):
                check_writable(self.layout, run.params, run.grads)
        if run.numbers is not self.last_numbers:
            for i, place in self.own_places:
                floats[place] = run.numbers[i]
            self.last_numbers = run.numbers
        self.on_device = on_device = []
        for i, value in run.inputs.items():
            if i not in places:
                continue
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device.append((self.linked.read(program.inputs[i]), value.detach()))
                value = np.nan  # So that a number in its place is seen to be new.
            floats[places[i]] = value.item() if isinstance(value, Tensor) else value
        return True

    def __call__(self, run: Execution) -> bool:
        """False, with nothing done, if the call cannot be entered."""
        program = self.program
        if not self.enter(run):
            return False
        if not program.kind.donates:
            run.new[NUMBERS] = numbers = torch.empty_like(run.old[NUMBERS])
            self.head[p.NEW_NUMBERS] = numbers.data_ptr()
        self.run = run
        if self.on_host:
            run.bind_given()
            with torch.no_grad(), without_collection():
                self._launch()
        else:
            self._launch()
        self.run = None
        if program.kind.donates:
            written = list(map(run.old.get, program.written))
            if program.kind.steps and program.results:
                present = map(is_not, run.grads, repeat(None))
                written += compress(run.params, present) if self.skips else run.params
            torch.autograd.graph.increment_version(written)  # type: ignore[arg-type]
        return True

    def enter_gradient(self, i: int, grad: Tensor | None) -> None:
        self.gradient_entries[i] = 0 if grad is None else grad.data_ptr()
        self.upload()

    def upload(self) -> None:
        self.frame.upload()
        for cell, value in self.on_device:
            cell.copy_(value, non_blocking=True)

    def _launch(self) -> None:
        for action in self.checking:
            action()
        self.run.use_up()
        for action in self.writing:
            action()
