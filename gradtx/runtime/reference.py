"""The reference executor: a program on plain torch, for `vmap`, `grad` and any device."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.hyperparams import as_scalar
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.layout.layout import Group, Leaf
from gradtx.runtime.execution import Execution
from gradtx_kernels.internals import observed
from gradtx_kernels.kernel import Cell, Kernel, ScalarKernel, Step
from gradtx_kernels.norms import widest
from gradtx_kernels.packing import Packing
from gradtx_kernels.torch_backend.integers import gathered, spread
from gradtx_kernels.torch_backend.scalars import Numbers, as_tensor, at_hand, compute
from gradtx_kernels.torch_backend.shortcuts import pruned, shortened
from gradtx_kernels.torch_backend.statistics import BLOCK, measure, unit_rms
from gradtx_kernels.torch_backend.steps import evaluate


def run_on_torch(run: Execution, functional: bool) -> None:
    """With `functional`, no tensor is ever written to."""
    executor = _Executor(run, functional)
    run.bind_given()
    for instruction in run.program.checking:
        executor.execute(instruction)
    run.use_up()
    for instruction in run.program.writing:
        executor.execute(instruction)


def _batches(sizes: Sequence[int]) -> Iterator[range]:
    """Small leaves are joined, to save operations. Large ones go alone, to save memory."""
    first, total = 0, 0
    for i, size in enumerate(sizes):
        if total + size > BLOCK and i > first:
            yield range(first, i)
            first, total = i, 0
        total += size
    yield range(first, len(sizes))


@lru_cache(maxsize=256)
def _runs(packing: Packing) -> Packing:
    """The packing in which leaves that have no gap between them are one."""
    runs: list[list[int]] = []
    for size, home, at in zip(packing.sizes, packing.homes, packing.offsets, strict=True):
        if runs and runs[-1][1] == home and runs[-1][2] + runs[-1][0] == at:
            runs[-1][0] += size
        else:
            runs.append([size, home, at])
    sizes, homes, offsets = zip(*runs, strict=True)
    return Packing(sizes, homes, offsets, packing.lengths)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _Executor:
    def __init__(self, run: Execution, functional: bool) -> None:
        self.run, self.functional = run, functional
        self.groups, self.home = run.plan.layout.groups, run.plan.layout.home
        self.wide = widest(self.home)
        self.cells: dict[Cell, Numbers] = {}
        self.small = {
            p.OVERRIDDEN: at_hand(run.old[OVERRIDES]),
            p.OLD_NUMBERS: at_hand(run.old[NUMBERS]),
        }
        self.measures: dict[int, Tensor] = {}
        self.inputs = {cell: i for i, cell in run.program.inputs.items()}

    def execute(self, instruction: p.Instruction) -> None:
        run = self.run
        match instruction:
            case p.Pass(kernel, parts):
                for part in parts:
                    self._pass(kernel, part)
            case p.Fold(_, rows):
                for row in rows:
                    self._fold(row)
            case p.Scalars(kernel):
                self._scalars(kernel)
            case p.UnitRms(source, target, axes):
                group = self.groups[target.group]
                triples = zip(group.leaves, self._flats(source), axes, strict=True)
                found = [x.flat(unit_rms(x.shaped(flat.contiguous()), a)) for x, flat, a in triples]
                run.buffers[target] = target.packing.pack([x.to(target.dtype) for x in found])
            case p.Collective(exchange, cells=cells) if cells:
                joined = torch.cat([self.read(cell).reshape(-1) for cell in cells])
                exchange.run([[joined]])
                for cell in cells:
                    self.cells[cell] = _within(
                        joined, cell._replace(offset=cell.offset - cells[0].offset)
                    )
            case p.Collective():
                run.exchange(instruction)
            case p.Callback():
                run.call_back(instruction, self.read)
            case p.Commit():
                run.commit(instruction, self.read)
            case p.Allocate(buffers):
                for buffer in () if self.functional else buffers:
                    run.allocate(buffer)
            case p.Free():
                run.free(instruction)

    def read(self, cell: Cell) -> Tensor:
        return as_tensor(self._value(cell), self.wide, self.home)

    def _value(self, cell: Cell) -> Numbers:
        if (value := self.cells.get(cell)) is None:
            run = self.run
            if cell.buffer != p.WORKSPACE:
                value = _within(self.small[cell.buffer], cell)
            elif (i := self.inputs.get(cell)) is None:
                value = np.array(run.program.constants.get(cell, ()), dtype=float)
            elif isinstance(given := run.inputs[i] if i in run.inputs else run.numbers[i], Tensor):
                value = at_hand(as_scalar(given, self.home))
            else:
                value = np.float64(given)
            self.cells[cell] = value
        return value

    def _load(self, step: Step) -> Numbers:
        if step.op == "load":
            return self._value(step.attr)
        source, places = step.attr
        return self._value(source)[self._value(places).astype(int).tolist()]

    def _scalars(self, kernel: ScalarKernel) -> None:
        run, (steps, wanted, cells, last) = self.run, _changes(kernel)
        values = compute(steps, wanted, self._load, self.wide, self.home)
        changed = {}
        for cell, value in zip(cells, values, strict=True):
            if cell.length is not None and value.ndim == 0:
                host = not isinstance(value, Tensor)
                value = np.full(cell.length, value) if host else value.expand(cell.length)
            if cell.buffer == p.NEW_NUMBERS:
                changed[cell] = value
            else:  # A copy, if it may be a view of the state that is about to be overwritten.
                copy = run.program.kind.donates and isinstance(value, Tensor)
                self.cells[cell] = value.clone() if copy else value
        if last and run.program.kind.donates:
            run.old[NUMBERS].copy_(self._numbers_with(changed))
        elif last:
            run.new[NUMBERS] = self._numbers_with(changed)

    def _numbers_with(self, changed: dict[Cell, Numbers]) -> Tensor:
        """A copy of the small state, with new values in these cells."""
        old, parts, at = self.small[p.OLD_NUMBERS], [], 0
        for cell in sorted(changed):
            parts += [old[at : cell.offset]] if cell.offset > at else []
            parts.append(changed[cell][None] if cell.length is None else changed[cell])
            at = cell.offset + (cell.length or 1)
        parts.append(old[at:])
        if not any(isinstance(part, Tensor) for part in parts):
            return as_tensor(np.concatenate(parts), self.wide, self.home)
        return torch.cat([as_tensor(part, self.wide, self.home) for part in parts])

    def _fold(self, row: p.Row) -> None:
        positions = [at for _, places in row.measures for at in places]
        tables, length = [self.measures[m] for m, _ in row.measures], row.cells[0].length or 0
        if positions != list(range(length)) or not tables:
            # Stacked, not indexed: Inductor miscompiles index_add under vmap.
            leaves = (leaf for table in tables for leaf in table.split(1, 1))
            found, zero = dict(zip(positions, leaves, strict=True)), self._zeros((3, 1))
            tables = [zero[:, :0], *(found.get(at, zero) for at in range(length))]
        norms, nans, infs = _joined(tables, 1)
        self.cells.update(zip(row.cells, (norms, nans.detach(), infs.detach()), strict=True))

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, dtype=self.wide, device=self.home)

    def _flats(self, view: p.View, runs: bool = False) -> list[Tensor]:
        """One tensor for each leaf, or with `runs` for as many as lie end to end."""
        buffer, packing, group = view.buffer, view.packing, self.groups[view.buffer.group]
        tensors = self.run.buffers[buffer]
        if buffer.shaped:
            zero = (
                torch.zeros((), dtype=buffer.dtype, device=group.device)
                if _lacks(tensors)
                else None
            )
            triples = zip(group.leaves, tensors, buffer.packing.sizes, strict=True)
            tensors = [zero.expand(n) if x is None else leaf.flat(x) for leaf, x, n in triples]  # type: ignore[union-attr]
        if packing is buffer.packing:
            packing = _runs(packing) if runs else packing
            whole = buffer.shaped or packing.sizes == packing.lengths
            return list(tensors) if whole else packing.unpack(tensors)
        places = zip(packing.homes, packing.offsets, packing.sizes, strict=True)
        return [tensors[home].narrow(0, at, n) for home, at, n in places]

    def _pass(self, kernel: Kernel, part: p.Part) -> None:
        group, buffers = self.groups[part.elements.group], self.run.buffers
        sizes = group.packed(part.elements.sliced).sizes
        fresh = {c for _, c in kernel.stores if part.columns[c].buffer not in buffers}
        # Leaves that are all joined need not be taken apart where they lie together.
        spans = [view.buffer.span for view in part.columns]
        runs = self.functional and sum(sizes) <= BLOCK and max(spans, default=1) == 1
        steps, wanted = kernel.steps, [step for step, _ in (*kernel.stores, *kernel.measures)]
        bases = self._bases(kernel, part) if self.functional else {}
        for k, (_, term) in bases.items():
            wanted[k] = term
        if self.functional and not group.compute.is_complex:
            steps, wanted = shortened(steps, tuple(wanted))
        used = {step.attr for step in steps if step.op == "read"} | {c for _, c in kernel.stores}
        columns = [
            self._flats(view, runs) if c in used - fresh else []
            for c, view in enumerate(part.columns)
        ]
        places: Sequence[int] = range(len(sizes))
        starts = [0] * len(sizes)
        if not (self.functional or kernel.measures) and group.device.type == "cpu":
            # Pieces stay in the cache.
            columns = [
                [x for leaf in column for x in leaf.split(BLOCK // span)]
                for column, span in zip(columns, spans, strict=True)
            ]
            places = [i for i, n in enumerate(sizes) for _ in range(0, max(n, 1), BLOCK)]
            starts = [at for n in sizes for at in range(0, max(n, 1), BLOCK)]
            sizes = tuple(min(BLOCK, sizes[i] - at) for i, at in zip(places, starts, strict=True))
            kept = self._unguarded(kernel, part, places)
            if not kept:
                return
            columns = [[column[i] for i in kept] for column in columns]
            places, starts = [places[i] for i in kept], [starts[i] for i in kept]
            sizes = tuple(sizes[i] for i in kept)
        tables: list[list[Tensor]] = [[] for _ in kernel.measures]
        for batch in _batches(sizes):
            lengths = [sizes[i] for i in batch]

            def load(step: Step, batch: range = batch) -> Tensor:
                if step.op == "read":
                    column, span = columns[step.attr], spans[step.attr]
                    own = column if runs else [spread(column[i], sizes[i], span) for i in batch]
                    x = _joined(own)
                    dtype = (
                        group.compute if x.is_floating_point() or x.is_complex() else torch.int32
                    )
                    return x if x.dtype is dtype else x.to(dtype)
                if step.op == "position":
                    ranges = ((starts[i], starts[i] + sizes[i]) for i in batch)
                    return _joined([torch.arange(*x, device=group.device) for x in ranges]).int()
                pieces = ((places[i], sizes[i]) for i in batch)
                return self._scalar(part.scalars[step.attr], step.op, group, pieces)

            values = evaluate(steps, wanted, load, group.compute.to_real(), group.device, lengths)
            values = [x if x.ndim else x.expand(sum(lengths)) for x in values]
            for table, (_, ord), x in zip(
                tables, kernel.measures, values[len(kernel.stores) :], strict=True
            ):
                table.append(measure(x, lengths, ord).to(self.home, self.wide))
            stored = []
            for (step, c), x in zip(kernel.stores, values, strict=False):
                if kernel.guard is not None:
                    is_open = load(Step("scalar", attr=kernel.guard)) != 0
                    x = torch.where(is_open, x, load(Step("read", attr=c)))
                # What was only read may be overwritten by another store.
                buffer = part.columns[c].buffer
                if (copy := not (c in fresh or kernel.steps[step].args)) or x.dtype != buffer.dtype:
                    x = x.to(buffer.dtype, copy=copy)
                cuts = _runs(buffer.packing).sizes if runs else lengths
                whole = x.split_with_sizes(cuts) if len(cuts) > 1 else [x]
                stored.append((c, [gathered(piece, spans[c]) for piece in whole]))
            for c, pieces in stored:
                if c in fresh:
                    columns[c] += pieces
                else:
                    for i, piece in zip(batch, pieces, strict=True):
                        columns[c][i].copy_(piece)
        self.measures.update(zip(part.measures, (_joined(t, 1) for t in tables), strict=True))
        for k, (_, c) in enumerate(kernel.stores):
            buffer, leaves = part.columns[c].buffer, map(Leaf.shaped, group.leaves, columns[c])
            if k in bases:
                buffers[buffer] = list(map(torch.add, buffers[bases[k][0]], leaves))
            elif c in fresh and buffer.shaped:
                buffers[buffer] = list(map(Tensor.clone, leaves))
            elif c in fresh:
                packing = _runs(buffer.packing) if runs else buffer.packing
                buffers[buffer] = packing.pack(columns[c])

    def _bases(self, kernel: Kernel, part: p.Part) -> dict[int, tuple[p.Buffer, int]]:
        """By store, the parameters and the step whose sum it is.

        Adding leaf by leaf saves joining the parameters, and copying each new one out again.
        """
        program, steps, found = self.run.program, kernel.steps, {}
        for k, (step, c) in enumerate(kernel.stores):
            if steps[step].op == "add" and (first := steps[steps[step].args[0]]).op == "read":
                source, target = part.columns[first.attr].buffer, part.columns[c].buffer
                wide = source.dtype == target.dtype == self.groups[source.group].compute
                if source in program.parameters and target.shaped and wide:
                    found[k] = source, steps[step].args[1]
        return found

    def _unguarded(self, kernel: Kernel, part: p.Part, leaves: Sequence[int]) -> Sequence[int]:
        """Which of these leaves' pieces are written to. One without a gradient is not even read."""
        guard = None if kernel.guard is None else part.scalars[kernel.guard]
        if guard is None or guard.positions is None or self.home.type != "cpu":
            return range(len(leaves))
        is_open = self._value(guard.cell).tolist()
        return [i for i, leaf in enumerate(leaves) if is_open[guard.positions[leaf]]]

    def _scalar(
        self, scalar: p.Scalar, op: str, group: Group, pieces: Iterable[tuple[int, int]]
    ) -> Numbers:
        value = self._value(scalar.cell)
        if op == "factor" and isinstance(value, float) and not observed():
            return value
        if op == "word":
            value = self.read(scalar.cell).long().to(group.device, torch.int32)
        else:
            value = as_tensor(value, group.compute.to_real(), group.device)
        if scalar.positions is None:
            return value
        return _joined([value[scalar.positions[leaf]].expand(n) for leaf, n in pieces])


def _lacks(tensors: Sequence[Any]) -> bool:
    return any(tensor is None for tensor in tensors)


@lru_cache(maxsize=256)
def _changes(kernel: ScalarKernel) -> tuple[tuple[Step, ...], list[int], list[Cell], bool]:
    """The kernel without what only copies small state, and whether it is the one to write that."""
    stores = [
        (step, cell)
        for step, cell in kernel.stores
        if cell.buffer != p.NEW_NUMBERS
        or kernel.steps[step][::2] != ("load", cell._replace(buffer=p.OLD_NUMBERS))
    ]
    last = any(cell.buffer == p.NEW_NUMBERS for _, cell in kernel.stores)
    return *pruned(kernel.steps, [step for step, _ in stores]), [cell for _, cell in stores], last


def _within(numbers: Numbers, cell: Cell) -> Numbers:
    _, at, length = cell
    return numbers[at if length is None else slice(at, at + length)]
