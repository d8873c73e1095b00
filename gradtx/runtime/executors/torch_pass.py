"""One group's part of a pass, on plain torch."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.compiler import program as p
from gradtx.layout.geometry import expanded, reduced
from gradtx.layout.layout import Leaf
from gradtx.runtime.executors.execution import Execution
from gradtx_kernels.internals import added, observed
from gradtx_kernels.ir import Elements
from gradtx_kernels.kernel import Cell, Kernel, Step
from gradtx_kernels.norms import widest
from gradtx_kernels.packing import Packing
from gradtx_kernels.torch_backend.integers import gathered, spread
from gradtx_kernels.torch_backend.scalars import Numbers, as_tensor
from gradtx_kernels.torch_backend.shortcuts import shortened
from gradtx_kernels.torch_backend.statistics import BLOCK, measure
from gradtx_kernels.torch_backend.steps import Evaluator

Read = Callable[[Cell], Numbers]


class _Piece(NamedTuple):
    index: int  # type: ignore[assignment]  # In each column.
    leaf: int
    start: int
    size: int


class TorchPass:
    """One leaf group's part of a pass, made on a program's first run and called on each.

    If `functional`, it writes to no tensor.
    """

    def __init__(self, kernel: Kernel, part: p.Part, run: Execution, functional: bool) -> None:
        self.kernel, self.part = kernel, part
        self.group = group = run.plan.layout.groups[part.elements.group]
        self.layout, self.home = run.plan.layout, run.plan.layout.home
        self.compute = self.layout.dtype_of(part.elements)
        sizes, targets = self.layout.sizes(part.elements), {c for _, c in kernel.stores}
        self.fresh = targets if functional or kernel.reduces else set()
        plain = not (kernel.spreads or part.elements.shapes)
        self.spans = [view.buffer.span for view in part.columns]
        # If all leaves fit in one batch, those that lie end to end are handled as one tensor.
        self.runs = functional and plain and sum(sizes) <= BLOCK and max(self.spans, default=1) == 1
        self.cuts = {c: _runs(part.columns[c].buffer.packing) for c in targets if self.runs}
        self.bases = self._bases(run.program) if functional else {}

        steps, wanted = kernel.steps, [step for step, _ in (*kernel.stores, *kernel.measures)]
        for k, (_, term) in self.bases.items():
            wanted[k] = term
        if functional and not group.compute.is_complex:
            steps, wanted = shortened(steps, tuple(wanted))
        self.evaluator = Evaluator(steps, wanted, self.compute.to_real(), group.device)
        self.used = ({step.attr for step in steps if step.op == "read"} | targets) - self.fresh

        # On the CPU, leaves are split into pieces that stay in the cache.
        self.splits = (
            not (self.fresh or functional or kernel.measures) and group.device.type == "cpu"
        )
        places = [
            (leaf, at, min(BLOCK, n - at) if self.splits else n)
            for leaf, n in enumerate(sizes)
            for at in (range(0, max(n, 1), BLOCK) if self.splits else [0])
        ]
        self.pieces = [_Piece(i, *place) for i, place in enumerate(places)]
        self.batches = list(_batches(self.pieces))

    def __call__(self, run: Execution, read: Read) -> dict[int, Tensor]:
        """Stores into the run's buffers, and returns the measures."""
        kernel, part = self.kernel, self.part
        columns = [
            self._column(run, view) if c in self.used else [] for c, view in enumerate(part.columns)
        ]
        if self.splits:
            columns = [
                [x for leaf in column for x in leaf.split(BLOCK // span)]
                for column, span in zip(columns, self.spans, strict=True)
            ]
        tables: list[list[Tensor]] = [[] for _ in kernel.measures]
        for batch in self._unguarded(read):
            lengths = [piece.size for piece in batch]
            load = partial(self._load, columns, read, batch)
            values = [
                x if x.ndim else x.expand(sum(lengths)) for x in self.evaluator(load, lengths)
            ]
            measured = values[len(kernel.stores) :]
            for table, (_, ord), x in zip(tables, kernel.measures, measured, strict=True):
                table.append(measure(x, lengths, abs(ord)).to(self.home, widest(self.home)))
            stores = zip(kernel.stores, values, strict=False)
            for c, pieces in [(c, self._stored(i, c, x, load, lengths)) for (i, c), x in stores]:
                if c in self.fresh:
                    columns[c] += pieces
                else:
                    for piece, x in zip(batch, pieces, strict=True):
                        columns[c][piece.index].copy_(x)
        self._bind(run.buffers, columns)
        return dict(zip(part.measures, (joined(table, 1) for table in tables), strict=True))

    def _column(self, run: Execution, view: p.View) -> list[Tensor]:
        found, layout, elements = flats(run, view, self.runs), self.layout, self.part.elements
        if view.summary is None:
            return found
        triples = zip(found, view.summary.shapes or (), layout.sizes(elements), strict=True)
        # A leaf without this summary reads ones, which keep the unused result's derivative finite.
        return [
            x.new_ones(()).expand(n)
            if shape is None
            else expanded(layout, elements, i, x.view(shape))
            for i, (x, shape, n) in enumerate(triples)
        ]

    def _load(self, columns: list[Any], read: Read, batch: list[_Piece], step: Step) -> Numbers:
        group, (op, _, attr, _) = self.group, step
        if op == "read":
            column, span = columns[attr], self.spans[attr]
            x = joined(column if self.runs else [spread(column[i], n, span) for i, *_, n in batch])
            if x.dtype is self.compute:
                return x
            return x.to(self.compute if x.is_floating_point() or x.is_complex() else torch.int32)
        if op == "position":
            ranges = [torch.arange(at, at + n, device=group.device) for *_, at, n in batch]
            return joined(ranges).int()
        cell, positions = self.part.scalars[attr]
        value = read(cell)
        if op == "factor" and isinstance(value, float) and not observed():
            return value
        if op == "word":
            value = as_tensor(value, widest(self.home), self.home).long()
            value = value.to(group.device, torch.int32)
        else:
            value = as_tensor(value, self.compute.to_real(), group.device)
        if positions is None:
            return value
        return joined([value[positions[piece.leaf]].expand(piece.size) for piece in batch])

    def _stored(self, step: int, c: int, x: Tensor, load: Any, lengths: list[int]) -> list[Tensor]:
        """The value of a step, as the column's pieces."""
        kernel, dtype = self.kernel, self.part.columns[c].buffer.dtype
        if kernel.guard is not None:
            is_open = load(Step("scalar", attr=kernel.guard)) != 0
            x = torch.where(is_open, x, load(Step("read", attr=c)))
        # Copy a value that is only a read of a column, as another store may overwrite that column.
        if (copy := not (c in self.fresh or kernel.steps[step].args)) or x.dtype != dtype:
            x = x.to(dtype, copy=copy)
        cuts = self.cuts[c].sizes if self.runs else lengths
        pieces = x.split_with_sizes(cuts) if len(cuts) > 1 else [x]
        return [gathered(piece, self.spans[c]) for piece in pieces]

    def _bind(self, buffers: dict[p.Buffer, Any], columns: list[list[Tensor]]) -> None:
        for k, (_, c) in enumerate(self.kernel.stores):
            buffer = self.part.columns[c].buffer
            leaves = map(Leaf.shaped, self.group.leaves, columns[c])
            if summary := self.part.columns[c].summary:
                buffers[buffer] = buffer.packing.pack(self._reduced(columns[c], summary))
            elif c in self.fresh and buffer.shapes is not None:
                buffers[buffer] = _with_part(buffers.get(buffer), self.part.columns[c], columns[c])
            elif k in self.bases:
                buffers[buffer] = added(buffers[self.bases[k][0]], list(leaves))
            elif c in self.fresh and buffer.shaped:
                buffers[buffer] = list(map(Tensor.clone, leaves))
            elif c in self.fresh:
                buffers[buffer] = self.cuts.get(c, buffer.packing).pack(columns[c])

    def _reduced(self, leaves: list[Tensor], summary: Elements) -> list[Tensor]:
        layout, elements, how = self.layout, self.part.elements, self.kernel.reduces or ""
        return [
            x[:0] if shape is None else reduced(layout, elements, i, x, shape, how)
            for i, (x, shape) in enumerate(zip(leaves, summary.shapes or (), strict=True))
        ]

    def _bases(self, program: p.Program) -> dict[int, tuple[p.Buffer, int]]:
        """For each store of `parameters + step`, the parameters' buffer and that step.

        Adding leaf by leaf saves joining the parameters, and copying each new one out again.
        """
        steps, columns, found = self.kernel.steps, self.part.columns, {}
        for k, (step, c) in enumerate(self.kernel.stores):
            if steps[step].op == "add" and (first := steps[steps[step].args[0]]).op == "read":
                source, target = columns[first.attr].buffer, columns[c].buffer
                wide = source.dtype == target.dtype == self.group.compute
                if source in program.parameters and target.shaped and wide:
                    found[k] = source, steps[step].args[1]
        return found

    def _unguarded(self, read: Read) -> Sequence[list[_Piece]]:
        """The batches to run. On the CPU, a leaf whose guard is 0 is not even read."""
        guard = None if self.kernel.guard is None else self.part.scalars[self.kernel.guard]
        if not (self.splits and guard and guard.positions and self.home.type == "cpu"):
            return self.batches
        is_open = read(guard.cell).tolist()
        return list(_batches([x for x in self.pieces if is_open[guard.positions[x.leaf]]]))


def flats(run: Execution, view: p.View, runs: bool = False) -> list[Tensor]:
    """A view's flat tensors: one for each leaf, or with `runs` for each gapless run of leaves."""
    buffer, packing, _ = view
    group, tensors = run.plan.layout.groups[buffer.group], run.buffers[buffer]
    if buffer.shaped:
        zero = partial(torch.zeros, (), dtype=buffer.dtype, device=group.device)
        triples = zip(group.leaves, tensors, buffer.packing.sizes, strict=True)
        tensors = [zero().expand(n) if x is None else leaf.flat(x) for leaf, x, n in triples]
    if buffer.shapes is not None:
        tensors = [x.view(-1) if x.is_contiguous() else x.reshape(-1) for x in tensors]
    if packing is not buffer.packing:
        places = zip(packing.homes, packing.offsets, packing.sizes, strict=True)
        return [tensors[home].narrow(0, at, n) for home, at, n in places]
    if buffer.shaped or (packing := _runs(packing) if runs else packing).sizes == packing.lengths:
        return list(tensors)
    return packing.unpack(tensors)


def _with_part(earlier: Sequence[Tensor] | None, view: p.View, parts: list[Tensor]) -> list[Tensor]:
    """New copies of a stage's own tensors, with `parts` in the region that the view covers."""
    (buffer, packing, _), found = view, []
    members = [i for i, size in enumerate(packing.sizes) if size]
    for home, (i, shape) in enumerate(zip(members, buffer.shapes or (), strict=True)):
        part, at, length = parts[i], packing.offsets[i], packing.lengths[home]
        if len(part) < length:
            rest = earlier[home].reshape(-1) if earlier else part.new_zeros(length)
            part = torch.cat([rest[:at], part, rest[at + len(part) :]])
        found.append(part.reshape(shape).clone())
    return found


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _batches(pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
    """The pieces in batches: small ones joined to save operations, large alone to save memory."""
    batch: list[_Piece] = []
    total = 0
    for piece in pieces:
        if batch and total + piece.size > BLOCK:
            yield batch
            batch, total = [], 0
        batch.append(piece)
        total += piece.size
    yield from [batch] if batch else ()


@lru_cache(maxsize=256)
def _runs(packing: Packing) -> Packing:
    """The packing with each gapless run of leaves merged into one leaf."""
    runs: list[list[int]] = []
    for size, home, at in zip(packing.sizes, packing.homes, packing.offsets, strict=True):
        if runs and runs[-1][1] == home and runs[-1][2] + runs[-1][0] == at:
            runs[-1][0] += size
        else:
            runs.append([size, home, at])
    sizes, homes, offsets = zip(*runs, strict=True)
    return Packing(sizes, homes, offsets, packing.lengths)
