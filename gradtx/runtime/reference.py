"""The reference executor: a program on plain torch, for `vmap`, `grad` and any device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.hyperparams import as_scalar
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.layout.layout import Group
from gradtx.runtime.execution import Execution
from gradtx_kernels.kernel import Cell, Kernel, Step
from gradtx_kernels.norms import widest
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


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _Executor:
    def __init__(self, run: Execution, functional: bool) -> None:
        self.run, self.functional = run, functional
        self.groups, self.home = run.plan.layout.groups, run.plan.layout.home
        self.wide = widest(self.home)
        self.cells: dict[Cell, Tensor] = {}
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
                wanted = [step for step, _ in kernel.stores]
                values = evaluate(kernel.steps, wanted, self._load, self.wide, self.home)
                self._store([cell for _, cell in kernel.stores], values)
            case p.UnitRms(source, target, axes):
                group = self.groups[target.group]
                triples = zip(group.leaves, self._flats(source), axes, strict=True)
                found = [x.flat(unit_rms(x.shaped(flat.contiguous()), a)) for x, flat, a in triples]
                run.buffers[target] = target.packing.pack([x.to(target.dtype) for x in found])
            case p.Collective(exchange, cells=cells) if cells:
                joined = torch.cat([self.cells[cell].reshape(-1) for cell in cells])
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
        if cell not in self.cells:
            run, value = self.run, None
            if cell.buffer != p.WORKSPACE:
                value = _within(
                    run.old[OVERRIDES if cell.buffer == p.OVERRIDDEN else NUMBERS], cell
                )
            elif (i := self.inputs.get(cell)) is None:
                value = self._vector(run.program.constants.get(cell, ()))
            else:
                given = run.inputs[i] if i in run.inputs else run.numbers[i]
                value = as_scalar(given, self.home) if cell.length is None else self._vector(given)
            self.cells[cell] = value
        return self.cells[cell]

    def _vector(self, values: Any) -> Tensor:
        return torch.tensor(list(map(float, values)), dtype=self.wide, device=self.home)

    def _load(self, step: Step) -> Tensor:
        if step.op == "load":
            return self.read(step.attr)
        return self.read(step.attr[0])[self.read(step.attr[1]).long()]

    def _store(self, cells: Sequence[Cell], values: Sequence[Tensor]) -> None:
        run, state = self.run, []
        for cell, value in zip(cells, values, strict=True):
            if cell.length is not None and value.ndim == 0:
                value = value.expand(cell.length)
            if cell.buffer == p.NEW_NUMBERS:
                state.append((cell, value))
            else:  # A copy, if it may be a view of the state that is about to be overwritten.
                self.cells[cell] = value.clone() if run.program.kind.donates else value
        if state and run.program.kind.donates:
            for cell, value in [(cell, value.clone()) for cell, value in state]:
                _within(run.old[NUMBERS], cell).copy_(value)
        elif state:
            run.new[NUMBERS] = torch.cat([value.reshape(-1) for _, value in state])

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

    def _flats(self, view: p.View) -> list[Tensor]:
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
            return list(tensors) if buffer.shaped else packing.unpack(tensors)
        places = zip(packing.homes, packing.offsets, packing.sizes, strict=True)
        return [tensors[home].narrow(0, at, n) for home, at, n in places]

    def _pass(self, kernel: Kernel, part: p.Part) -> None:
        group, buffers = self.groups[part.elements.group], self.run.buffers
        sizes = group.packed(part.elements.sliced).sizes
        columns = [self._flats(view) if view.buffer in buffers else [] for view in part.columns]
        fresh = {c for _, c in kernel.stores if not columns[c]}
        places: Sequence[int] = range(len(sizes))
        starts = [0] * len(sizes)
        if (
            not (fresh or kernel.measures) and group.device.type == "cpu"
        ):  # Pieces stay in the cache.
            columns = [[x for leaf in column for x in leaf.split(BLOCK)] for column in columns]
            places = [i for i, n in enumerate(sizes) for _ in range(0, max(n, 1), BLOCK)]
            starts = [at for n in sizes for at in range(0, max(n, 1), BLOCK)]
            kept = self._unguarded(kernel, part, places)
            if not kept:
                return
            columns = [[column[i] for i in kept] for column in columns]
            places, starts = [places[i] for i in kept], [starts[i] for i in kept]
            sizes = tuple(map(len, columns[0]))
        wanted = [step for step, _ in (*kernel.stores, *kernel.measures)]
        tables: list[list[Tensor]] = [[] for _ in kernel.measures]
        for batch in _batches(sizes):
            lengths = [sizes[i] for i in batch]

            def load(step: Step, batch: range = batch) -> Tensor:
                if step.op == "read":
                    return _joined([columns[step.attr][i] for i in batch]).to(group.compute)
                if step.op == "position":
                    spans = ((starts[i], starts[i] + sizes[i]) for i in batch)
                    return _joined([torch.arange(*x, device=group.device) for x in spans]).int()
                pieces = [(places[i], sizes[i]) for i in batch]
                return self._scalar(part.scalars[step.attr], step.op == "word", group, pieces)

            values = evaluate(kernel.steps, wanted, load, group.compute.to_real(), group.device)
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
                x = x.to(part.columns[c].buffer.dtype, copy=not kernel.steps[step].args)
                stored.append((c, x.split(lengths) if len(batch) > 1 else [x]))
            for c, pieces in stored:
                if c in fresh:
                    columns[c] += pieces
                else:
                    for i, piece in zip(batch, pieces, strict=True):
                        columns[c][i].copy_(piece)
        self.measures.update(zip(part.measures, (_joined(t, 1) for t in tables), strict=True))
        for c in fresh:
            buffer, pairs = part.columns[c].buffer, zip(group.leaves, columns[c], strict=True)
            shaped = (leaf.shaped(flat).clone() for leaf, flat in pairs)
            buffers[buffer] = list(shaped) if buffer.shaped else buffer.packing.pack(columns[c])

    def _unguarded(self, kernel: Kernel, part: p.Part, leaves: Sequence[int]) -> Sequence[int]:
        """Which of these leaves' pieces are written to. One without a gradient is not even read."""
        guard = None if kernel.guard is None else part.scalars[kernel.guard]
        if guard is None or guard.positions is None or self.functional or self.home.type != "cpu":
            return range(len(leaves))
        is_open = self.read(guard.cell).tolist()
        return [i for i, leaf in enumerate(leaves) if is_open[guard.positions[leaf]]]

    def _scalar(
        self, scalar: p.Scalar, word: bool, group: Group, pieces: list[tuple[int, int]]
    ) -> Tensor:
        value, dtype = self.read(scalar.cell), torch.int32 if word else group.compute.to_real()
        value = (value.long() if word else value).to(group.device, dtype)
        if scalar.positions is None:
            return value
        return _joined([value[scalar.positions[leaf]].expand(n) for leaf, n in pieces])


def _lacks(tensors: Sequence[Any]) -> bool:
    return any(tensor is None for tensor in tensors)


def _within(numbers: Tensor, cell: Cell) -> Tensor:
    return (
        numbers[cell.offset] if cell.length is None else numbers.narrow(0, cell.offset, cell.length)
    )
