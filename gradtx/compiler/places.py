"""Where a program keeps its values: numbers in cells, and elements in buffers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from gradtx.compiler.graph import Kind
from gradtx.compiler.program import OLD_NUMBERS, OVERRIDDEN, WORKSPACE, Buffer, Scalar, View
from gradtx.core.plan import Column, Plan
from gradtx_kernels.ir import Elements, Extent, Node
from gradtx_kernels.kernel import Cell
from gradtx_kernels.packing import Packing


def length_of(extent: Extent) -> int | None:
    return len(extent) if isinstance(extent, tuple) else None


def update_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a parameter's updates. float16 is widened: it cannot hold unscaled gradients."""
    return torch.float32 if dtype == torch.float16 else dtype


class Places:
    """The cells and buffers of one program, which are handed out while it is scheduled."""

    def __init__(self, plan: Plan, kind: Kind, inputs: Sequence[Node]) -> None:
        self.plan, self.groups, self.words = plan, plan.layout.groups, 0
        self.donates = kind.donates
        self.cells = {n: self.new_cell(n.extent) for n in sorted(inputs, key=lambda n: n.attr)}
        self.inputs = {n.attr: cell for n, cell in self.cells.items()}
        self.constants: dict[tuple[float, ...], Cell] = {}
        # For nodes that are stored, such as the results of collectives and callbacks.
        self.buffers: dict[Node, Buffer] = {}
        self.gradients = self._leaves(kind.dtypes)
        self.parameters = self._leaves([group.dtype for group in self.groups])
        self.state = {c: self._column(c) for chunks in plan.chunks for c in chunks.columns}
        self.written = self.state if kind.donates else {c: self._column(c) for c in self.state}
        # Under donation a value's place is the one that it came from.
        dtypes = [group.dtype if kind.steps else update_dtype(group.dtype) for group in self.groups]
        self.results = self.parameters if kind.donates and kind.steps else self._leaves(dtypes)
        # By their keys, the old and new buffers of the tensors that hold kept summaries.
        self.kept: dict[tuple[str, ...], tuple[Buffer, Buffer]] = {}
        self._index = lru_cache(None)(lambda extent: {n: i for i, n in enumerate(extent)})

    def _leaves(self, dtypes: Sequence[torch.dtype]) -> list[Buffer]:
        return [self.separate(Elements(i), dtype, shaped=True) for i, dtype in enumerate(dtypes)]

    def _column(self, column: Column) -> Buffer:
        return Buffer(column.group, column.part.dtype, column.packing, span=column.part.span)

    def packed(
        self, elements: Elements, dtype: torch.dtype | None = None, pool: Any = None
    ) -> Buffer:
        layout, packing = self.plan.layout, self.groups[elements.group].packed(elements.sliced)
        if elements.shapes is not None:
            packing = Packing.end_to_end(layout.sizes(elements))
        return Buffer(elements.group, dtype or layout.dtype_of(elements), packing, pool=pool)

    def stacked(self, elements: Elements, order: Sequence[int]) -> Buffer:
        packing = Packing.end_to_end(self.plan.layout.sizes(elements), order)
        return Buffer(elements.group, self.groups[elements.group].compute, packing)

    def kept_view(self, n: Node, new: bool = False) -> View:
        """Where a kept summary lies, or where its new value goes."""
        assert isinstance(n.extent, Elements)
        keys = tuple(key for key in n.attr.keys if key)
        if keys not in self.kept:
            shapes, dtypes, _ = zip(*map(self.plan.tensors.__getitem__, keys), strict=True)
            packing = Packing.separate([shape.numel() for shape in shapes])
            old = Buffer(n.extent.group, dtypes[0], packing, shapes=tuple(map(tuple, shapes)))
            self.kept[keys] = old, old if self.donates else replace(old)
        buffer, homes = self.kept[keys][new], iter(range(len(keys)))
        places = tuple(next(homes) if key else 0 for key in n.attr.keys), n.attr.offsets
        return View(
            buffer, Packing(self.plan.layout.sizes(n.extent), *places, buffer.packing.lengths)
        )

    def separate(self, elements: Elements, dtype: torch.dtype | None, shaped: bool) -> Buffer:
        group = self.groups[elements.group]
        packing = Packing.separate(group.packed(elements.sliced).sizes)
        return Buffer(elements.group, dtype or group.compute, packing, shaped)

    def view(self, n: Node) -> View | None:
        """Where a node's elements lie, or None if they are not in memory."""
        if not isinstance(n.extent, Elements):
            return None
        if n.op == "spread":
            stored = n.args[0]
            return whole(self.buffers[stored])._replace(summary=stored.extent)  # type: ignore[arg-type]
        if n.op == "kept":
            return self.kept_view(n)
        if n.op == "slice":
            return self.slice_of(self.view(n.args[0]).buffer)  # type: ignore[union-attr]
        given = {"gradient": self.gradients, "parameter": self.parameters}.get(n.op)
        if given:
            return whole(given[n.extent.group])
        buffer = self.state[n.attr] if n.op == "chunks" else self.buffers.get(n)
        return whole(buffer) if buffer else None

    def slice_of(self, buffer: Buffer) -> View:
        group = self.groups[buffer.group]
        return View(buffer, buffer.packing.narrowed(group.starts, group.slice.sizes))

    def new_cell(self, extent: Extent) -> Cell:
        cell = Cell(WORKSPACE, self.words, length_of(extent))
        self.words += 1 if cell.length is None else cell.length
        return cell

    def constant(self, values: tuple[float, ...]) -> Cell:
        if values not in self.constants:
            self.constants[values] = self.new_cell(tuple(range(len(values))))
        return self.constants[values]

    def cell(self, n: Node) -> Cell | None:
        """Where a number or vector lies, if it is in memory."""
        if n in self.cells:
            return self.cells[n]
        if n.op == "entry":
            return Cell(OLD_NUMBERS, self.plan.entries[n.attr].offset, length_of(n.extent))
        if n.op == "override":
            return Cell(OVERRIDDEN, n.attr)
        return self.constant(n.attr) if n.op == "vector" else None

    def positions(self, extent: Extent, numbers: Sequence[int]) -> tuple[int, ...]:
        """The indices of these leaves in a vector over `extent`."""
        return tuple(map(self._index(extent).__getitem__, numbers))

    def scalar(self, n: Node, numbers: Sequence[int]) -> Scalar:
        return Scalar(
            self.cells[n], None if n.extent is None else self.positions(n.extent, numbers)
        )


def whole(buffer: Buffer) -> View:
    return View(buffer, buffer.packing)
