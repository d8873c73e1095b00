"""The reference executor: a program on plain torch, for `vmap`, `grad` and any device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.hyperparams import as_scalar
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.runtime.donation import check_writable
from gradtx.runtime.executors.allocation import makers
from gradtx.runtime.executors.execution import Execution
from gradtx.runtime.executors.torch_pass import TorchPass, joined
from gradtx_kernels.kernel import Cell, ScalarKernel, Step
from gradtx_kernels.norms import widest
from gradtx_kernels.torch_backend.scalars import Calculator, Numbers, Source, as_tensor
from gradtx_kernels.torch_backend.shortcuts import pruned


class Reference:
    """Runs a program's instructions one by one, as ordinary torch operations."""

    is_atomic = False

    def __init__(self, run: Execution, functional: bool) -> None:
        """With `functional`, no tensor is ever written to."""
        self.run, self.functional = run, functional
        self.groups, self.home = run.plan.layout.groups, run.plan.layout.home
        self.wide = widest(self.home)
        self.cells: dict[Cell, Numbers] = {}
        self.small = {
            p.OVERRIDDEN: Source(run.old[OVERRIDES]),
            p.OLD_NUMBERS: Source(run.old[NUMBERS]),
        }
        self.measures: dict[int, Tensor] = {}
        inputs = run.program.inputs
        self.inputs = self._linked(inputs, lambda: {cell: i for i, cell in inputs.items()})

    def check(self) -> None:
        run = self.run
        run.begin()
        if run.program.kind.overwrites:
            check_writable(run.plan.layout, run.params, run.grads)
        self._execute_all(run.program.checking)

    def write(self) -> None:
        self._execute_all(self.run.program.writing)

    def _execute_all(self, instructions: Sequence[p.Instruction]) -> None:
        with torch.set_grad_enabled(self.functional and torch.is_grad_enabled()):
            for instruction in instructions:
                self._execute(instruction)

    def _execute(self, instruction: p.Instruction) -> None:
        run = self.run
        match instruction:
            case p.Pass(kernel, parts):
                for part in parts:
                    make = partial(TorchPass, kernel, part, run, self.functional)
                    self.measures |= self._linked(part, make)(run, self._value)
            case p.Fold(_, rows):
                for row in rows:
                    self._fold(row)
            case p.Scalars():
                self._scalars(instruction)
            case p.Collective(exchange, cells=cells) if cells:
                sums = torch.cat([self.read(cell).reshape(-1) for cell in cells])
                exchange.run([[sums]])
                first = cells[0].offset
                for cell in cells:
                    self.cells[cell] = sums[_place(cell._replace(offset=cell.offset - first))]
            case p.Collective():
                run.exchange(instruction)
            case p.Wait():
                run.wait(instruction)
            case p.Callback():
                run.call_back(instruction, self.read)
            case p.Commit():
                run.proposals.commit(instruction, self.read)
            case p.Allocate(buffers):
                for buffer in () if self.functional else buffers:
                    run.buffers[buffer] = [make() for make in makers(buffer, run.plan.layout)]
            case p.Free():
                run.free(instruction)

    def _linked(self, owner: Any, make: Callable[[], Any]) -> Any:
        """The result of `make()`, cached on the program for one of its instructions or parts."""
        known, key = self.run.program.on_torch, (id(owner), self.functional)
        return known[key] if key in known else known.setdefault(key, make())

    def read(self, cell: Cell) -> Tensor:
        return as_tensor(self._value(cell), self.wide, self.home)

    def _value(self, cell: Cell) -> Numbers:
        if (value := self.cells.get(cell)) is None:
            run = self.run
            if cell.buffer != p.WORKSPACE:
                value = self.small[cell.buffer][_place(cell)]
            elif (i := self.inputs.get(cell)) is None:
                value = np.array(run.program.constants.get(cell, ()), dtype=float)
            elif isinstance(given := run.inputs[i] if i in run.inputs else run.numbers[i], Tensor):
                value = Source(as_scalar(given, self.home))[()]
            else:
                value = np.float64(given)
            self.cells[cell] = value
        return value

    def _load(self, step: Step) -> Numbers:
        if step.op == "load":
            return self._value(step.attr)
        source, places = step.attr
        return self._value(source)[self._value(places).astype(int).tolist()]

    def _scalars(self, instruction: p.Scalars) -> None:
        run, donates = self.run, self.run.program.kind.donates
        calculator, cells, last = self._linked(
            instruction, lambda: _changes(instruction.kernel, self.wide, self.home)
        )
        changed = {}
        for cell, value in zip(cells, calculator(self._load), strict=True):
            if cell.length is not None and value.ndim == 0:
                host = not isinstance(value, Tensor)
                value = np.full(cell.length, value) if host else value.expand(cell.length)
            if cell.buffer == p.NEW_NUMBERS:
                changed[cell] = value
            else:  # A copy, if it may be a view of the state that is about to be overwritten.
                self.cells[cell] = value.clone() if donates and isinstance(value, Tensor) else value
        if last and donates:
            run.old[NUMBERS].copy_(self._numbers_with(changed))
        elif last:
            run.new[NUMBERS] = self._numbers_with(changed)

    def _numbers_with(self, changed: dict[Cell, Numbers]) -> Tensor:
        """A copy of the small state, with new values in these cells."""
        old, parts, at = self.small[p.OLD_NUMBERS].own, [], 0
        if not any(isinstance(x, Tensor) for x in (old, *changed.values())):
            new = old.copy()
            for cell, value in changed.items():
                new[_place(cell)] = value
            return as_tensor(new, self.wide, self.home)
        for cell in sorted(changed):
            parts.append(old[at : cell.offset])
            parts.append(changed[cell][None] if cell.length is None else changed[cell])
            at = cell.offset + (cell.length or 1)
        parts.append(old[at:])
        # Inductor reads from a null pointer in the derivative of an empty slice.
        return torch.cat([as_tensor(part, self.wide, self.home) for part in parts if len(part)])

    def _fold(self, row: p.Row) -> None:
        positions = [at for _, places in row.measures for at in places]
        tables, length = [self.measures[m] for m, _ in row.measures], row.cells[0].length or 0
        if positions != list(range(length)) or not tables:
            # Stacked, not indexed: Inductor miscompiles index_add under vmap.
            leaves = (leaf for table in tables for leaf in table.split(1, 1))
            found, zero = dict(zip(positions, leaves, strict=True)), self._zeros((3, 1))
            tables = [zero[:, :0], *(found.get(at, zero) for at in range(length))]
        norms, nans, infs = joined(tables, 1)
        self.cells.update(zip(row.cells, (norms, nans.detach(), infs.detach()), strict=True))

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, dtype=self.wide, device=self.home)


def _changes(
    kernel: ScalarKernel, wide: torch.dtype, device: torch.device
) -> tuple[Calculator, list[Cell], bool]:
    """A calculator for the kernel, the cells it stores, and whether it writes the new small state.

    Stores that only copy an old number unchanged are left out.
    """
    stores = [
        (step, cell)
        for step, cell in kernel.stores
        if cell.buffer != p.NEW_NUMBERS
        or kernel.steps[step][::2] != ("load", cell._replace(buffer=p.OLD_NUMBERS))
    ]
    last = any(cell.buffer == p.NEW_NUMBERS for _, cell in kernel.stores)
    calculator = Calculator(*pruned(kernel.steps, [step for step, _ in stores]), wide, device)
    return calculator, [cell for _, cell in stores], last


def _place(cell: Cell) -> int | slice:
    _, at, length = cell
    return at if length is None else slice(at, at + length)
