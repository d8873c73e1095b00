"""Linking: a program's places become words of a frame, and its kernels become launches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.layout.geometry import geometries, padded
from gradtx.layout.layout import Layout
from gradtx_kernels.backend import Backend, Launch, Operands
from gradtx_kernels.kernel import Cell, Kernel
from gradtx_kernels.memory import upload


class Linked:
    """A program laid out in a frame: the address table, the workspace, then passes' measures."""

    def __init__(self, program: p.Program, layout: Layout, backend: Backend) -> None:
        self.layout, self.backend = layout, backend
        # The caller's tensors come first, in the order in which a replay lists them.
        given = [*program.state.values(), *program.gradients]
        given += program.parameters if program.uses_params else []
        used = p.buffers_in(program.instructions)
        self.entries: dict[p.Buffer, int] = {}
        self.workspace = p.NEW_NUMBERS + 1
        for buffer in dict.fromkeys([*given, *used, *program.results]):
            self.entries[buffer] = self.workspace
            self.workspace += len(buffer.packing.lengths)
        words = self.workspace + program.words
        # By measure, a row for each leaf: the first word of its partials, and its number of blocks.
        self.partials: dict[int, np.ndarray] = {}
        for launch in (x for x in program.instructions if isinstance(x, p.Pass)):
            for part in launch.parts:
                blocks = -(-self._sizes(part) // backend.block(launch.kernel))
                for measure in part.measures:
                    firsts = words + 3 * (np.cumsum(blocks) - blocks)
                    self.partials[measure] = np.stack([firsts, blocks], axis=1)
                    words += 3 * int(blocks.sum())
        inputs = sum(1 if c.length is None else c.length for c in program.inputs.values())
        self.frame = backend.frame(self.workspace + inputs, words, layout.home)
        self.frame.head[p.WORKSPACE] = self.frame.memory.data_ptr() + 8 * self.workspace
        for cell, values in program.constants.items():
            self.read(cell).copy_(upload(np.array(values, dtype=np.float64), layout.home))

    def read(self, cell: Cell) -> Tensor:
        """A view of a cell of the workspace."""
        at, memory = self.workspace + cell.offset, self.frame.memory
        return memory[at] if cell.length is None else memory[at : at + cell.length]

    def region(self, cells: Sequence[Cell]) -> Tensor:
        last = cells[-1]
        end = last.offset + (1 if last.length is None else last.length)
        return self.read(Cell(p.WORKSPACE, cells[0].offset, end - cells[0].offset))

    @torch.no_grad()
    def launches_of(self, instruction: p.Instruction) -> list[Launch]:
        """The compiled launches of an instruction, or none if it is not a kernel."""
        backend, frame = self.backend, self.frame
        match instruction:
            case p.Pass(kernel, parts):
                tables = zip(*(self._operands(part)[:-1] for part in parts), strict=True)
                operands = Operands(*map(np.concatenate, tables))
                if kernel.spreads:
                    kernel, operands = self._with_geometry(kernel, parts, operands)
                if kernel.reduces:
                    return backend.reduction(kernel, operands, frame)
                return [backend.elementwise(kernel, operands, frame)]
            case p.Fold(ord, rows):
                return [backend.fold(ord, np.concatenate(list(map(self._leaves, rows))), frame)]
            case p.Scalars(kernel):
                return [backend.scalars(kernel, frame)]
        return []

    def _with_geometry(
        self, kernel: Kernel, parts: Sequence[p.Part], operands: Operands
    ) -> tuple[Kernel, Operands]:
        def summary(part: Any, column: int) -> Any:
            return part.columns[column].summary

        columns = [
            [row for x in parts for row in geometries(self.layout, x.elements, summary(x, c))]
            for c in kernel.spreads
        ]
        # At least two dims, so that vectors and matrices share their kernels.
        dims = max(2, *((len(row) - 3) // 2 for rows in columns for row in rows))
        geometry, sizes = np.stack([padded(rows, dims) for rows in columns], 1), operands.sizes
        if kernel.reduces:  # A leaf that has no such summary is not read.
            sizes = sizes * (geometry[:, kernel.spreads.index(kernel.stores[0][1]), 2] > 0)
        return kernel._replace(dims=dims), operands._replace(sizes=sizes, geometry=geometry)

    def launches(self, kernel: Kernel, part: p.Part, pieces: Iterable[list[int]]) -> list[Launch]:
        """A launch of the kernel for each of `pieces`, which are lists of one group's leaves."""
        tables: Any = self._operands(part)[:-1]
        cut = (Operands(*(table[leaves] for table in tables)) for leaves in pieces)
        return [self.backend.elementwise(kernel, operands, self.frame) for operands in cut]

    def _sizes(self, part: p.Part) -> np.ndarray:
        return np.array(self.layout.sizes(part.elements))

    def _columns(self, views: Sequence[p.View], leaves: int) -> tuple[np.ndarray, np.ndarray]:
        entries = [np.add(view.packing.homes, self.entries[view.buffer]) for view in views]
        return _table(entries, leaves), _table([view.packing.offsets for view in views], leaves)

    def _operands(self, part: p.Part) -> Operands:
        sizes = self._sizes(part)
        count = len(sizes)
        words = [np.add(at or [0] * count, self.workspace + c.offset) for c, at in part.scalars]
        partials = _table([self.partials[measure][:, 0] for measure in part.measures], count)
        return Operands(sizes, *self._columns(part.columns, count), _table(words, count), partials)

    def _leaves(self, row: p.Row) -> np.ndarray:
        leaves = row.cells[0].length or 0
        table = np.zeros((leaves, 5), dtype=np.int64)
        table[:, 2:] = np.arange(leaves)[:, None] + [self.workspace + c.offset for c in row.cells]
        for measure, positions in row.measures:
            table[list(positions), :2] = self.partials[measure]
        return table


def _table(columns: Sequence[Sequence[int] | np.ndarray], rows: int) -> np.ndarray:
    return np.array(columns, dtype=np.int64).reshape(len(columns), rows).T.copy()
