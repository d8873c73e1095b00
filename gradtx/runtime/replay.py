"""Replay: fill in the addresses and numbers, and launch."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import add, lt
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.plan import NUMBERS, OVERRIDES, Plan
from gradtx.runtime.execution import Execution
from gradtx.runtime.inputs import check_writable
from gradtx.runtime.link import Linked
from gradtx_kernels.backend import Backend
from gradtx_kernels.tensors import addressable

_address = Tensor.data_ptr
Action = Callable[[Execution], Any]


def _addresses(tensors: Sequence[Any]) -> list[int]:
    try:
        return list(map(_address, tensors))
    except TypeError:  # Kernels read a missing gradient as zeros.
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class _Row:
    """Some entries of the address table, which are written only when they change."""

    def __init__(self, head: np.ndarray, first: int, count: int, alignment: int) -> None:
        self.write = partial(Struct(f"{count}q").pack_into, memoryview(head), 8 * first)  # type: ignore[arg-type]
        self.addresses: list[int] = []
        self.alignment = alignment

    def enter(self, tensors: Sequence[Any]) -> bool:
        """False if a kernel cannot follow one of them."""
        if (addresses := _addresses(tensors)) != self.addresses:
            suspect = not all(addresses) or math.gcd(*addresses) % self.alignment
            if suspect and not all(addressable(x) for x in tensors if x is not None):
                return False
            self.write(*addresses)
            self.addresses = addresses
        return True


class Replay:
    """A linked program. It serves one call at a time, on one stream."""

    def __init__(self, program: p.Program, plan: Plan, backend: Backend) -> None:
        self.program, self.layout = program, plan.layout
        self.linked = linked = Linked(program, plan.layout, backend)
        self.frame, self.head = linked.frame, linked.frame.head
        self.floats = self.head[linked.workspace :].view(np.float64)
        self.keys = [OVERRIDES, NUMBERS, NUMBERS, *(key for keys in program.state for key in keys)]
        self.on_host = any(not isinstance(x, _DEVICE_ONLY) for x in program.instructions)
        self.checking, self.writing = (
            [self._action(x) for x in code] for code in (program.checking, program.writing)
        )
        alignment = max((buffer.dtype.itemsize for buffer in linked.entries), default=1)
        self.gradient_bytes, self.parameter_bytes = (
            [n * buffer.dtype.itemsize for buffer in buffers for n in buffer.packing.sizes]
            for buffers in (program.gradients, program.parameters)
        )
        self.overwrites = program.kind.donates and program.kind.steps
        self.allocates_first = isinstance(program.instructions[0], p.Allocate)
        self.on_device: list[tuple[Tensor, Tensor]] = []
        self.last_numbers: Any = None
        # The address table lists the state, then the gradients, then the parameters.
        leaves = len(self.gradient_bytes)
        counts = len(self.keys), leaves, leaves * program.kind.has_params
        self.rows = [
            _Row(self.head, p.OVERRIDDEN + sum(counts[:i]), n, alignment)
            for i, n in enumerate(counts)
        ]
        self.starts: list[float] = []
        self.ends: list[int] = []
        self.apart: Any = None  # The parameters that those two describe.

    def _action(self, instruction: p.Instruction) -> Action:
        linked = self.linked
        if launch := linked.launch(instruction):
            return lambda _: launch()
        made: Sequence[p.Buffer] = ()
        act: Action
        match instruction:
            case p.Allocate(made):
                act = lambda run: [run.allocate(buffer) for buffer in made]  # noqa: E731
            case p.Collective(exchange, cells=cells) if cells:
                region = [[linked.region(cells)]]
                return lambda _: exchange.run(region)
            case p.Collective(_, _, made):
                act = lambda run: run.exchange(instruction)  # noqa: E731
            case p.Callback(outputs=outputs):
                made = [buffer for buffers in outputs for buffer in buffers]
                act = lambda run: run.call_back(instruction, linked.read)  # noqa: E731
            case p.Commit():
                return lambda run: run.commit(instruction, linked.read)
            case _:
                return lambda run: run.free(instruction)  # type: ignore[arg-type]

        def with_addresses(run: Execution) -> None:
            act(run)
            self._enter(run, made)
            self._upload()

        return with_addresses

    def _enter(self, run: Execution, buffers: Sequence[p.Buffer]) -> None:
        for buffer in buffers:
            at, tensors = self.linked.entries[buffer], run.buffers[buffer]
            self.head[at : at + len(tensors)] = _addresses(tensors)

    def accepts(self, run: Execution) -> bool:
        """Enters the caller's addresses, unless kernels cannot follow them."""
        state, grads, params = self.rows
        if not (
            state.enter(list(map(run.old.__getitem__, self.keys)))
            and grads.enter(run.grads)
            and params.enter(run.params)
        ):
            return False
        if self.overwrites and self._may_overlap(grads.addresses, params.addresses):
            check_writable(self.layout, run.params, run.grads)
        return True

    def _may_overlap(self, grads: list[int], params: list[int]) -> bool:
        """A quick look at the ranges of addresses. Only if two meet is the slow check made."""
        if params is not self.apart:
            spans = sorted(
                (at, at + n) for at, n in zip(params, self.parameter_bytes, strict=True) if n
            )
            self.starts, self.ends = [*(at for at, _ in spans), math.inf], [end for _, end in spans]
            self.apart = None if any(map(lt, self.starts[1:], self.ends)) else params
        following = map(self.starts.__getitem__, map(bisect_right, repeat(self.ends), grads))
        return self.apart is None or any(map(lt, following, map(add, grads, self.gradient_bytes)))

    def __call__(self, run: Execution) -> None:
        program, floats, inputs = self.program, self.floats, self.program.inputs
        if run.numbers is not self.last_numbers:
            for i, cell in inputs.items():
                if i < len(run.numbers):
                    floats[cell.offset] = run.numbers[i]
            self.last_numbers = run.numbers
        self.on_device = on_device = []
        for i, value in run.inputs.items():
            if i not in inputs:
                continue
            cell = inputs[i]
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device.append((self.linked.read(cell), value.detach()))
                value = np.nan  # So that a number in its place is seen to be new.
            if cell.length is None:
                floats[cell.offset] = value.item() if isinstance(value, Tensor) else value
            else:
                floats[cell.offset : cell.offset + cell.length] = value
        if not program.kind.donates:
            run.new[NUMBERS] = numbers = torch.empty_like(run.old[NUMBERS])
            self.head[p.NEW_NUMBERS] = numbers.data_ptr()
        if self.on_host:
            run.bind_given()
            with torch.no_grad():
                self._launch(run)
        else:
            self._launch(run)
        if program.kind.donates:
            written = [run.old[key] for key in program.written]
            if program.kind.steps and program.results:
                pairs = zip(run.params, run.grads, strict=True)
                skips = program.kind.skips_missing and not (run.plan.windowed or self.on_host)
                written += [x for x, grad in pairs if grad is not None] if skips else run.params
            torch.autograd.graph.increment_version(written)

    def _upload(self) -> None:
        self.frame.upload()
        for cell, value in self.on_device:
            cell.copy_(value, non_blocking=True)

    def _launch(self, run: Execution) -> None:
        if not self.allocates_first:
            self._upload()
        for action in self.checking:
            action(run)
        run.use_up()
        for action in self.writing:
            action(run)


_DEVICE_ONLY = (p.Pass, p.Fold, p.Scalars, p.Allocate)
