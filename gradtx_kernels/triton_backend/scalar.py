"""A `ScalarKernel` printed for Triton, as one program.

Numbers stay in registers. A vector is computed from loads by a loop that writes it to scratch
memory, from where it is reduced or, once nothing more is to be loaded, copied to its cell.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.kernel import Cell, ScalarKernel, Step
from gradtx_kernels.source import assignment, needed, nested
from gradtx_kernels.triton_backend.build import build
from gradtx_kernels.triton_backend.launch import prepare

_TILE = 256
_BARRIER = "tl.debug_barrier()"


def _place(cell: Cell) -> str:
    return f"b{cell.buffer} + {cell.offset}"


def _line(i: int, step: Step) -> str:
    each = "" if step.length is None else " + i + at, mask, 0"
    if step.op == "load":
        return f"v{i} = tl.load({_place(step.attr)}{each})"
    if step.op == "take":
        source, positions = map(_place, step.attr)
        mask = "" if step.length is None else ", mask, 0"
        return f"v{i} = tl.load({source} + tl.load({positions}{each}).to(tl.int64){mask})"
    return assignment(i, step)


def _loop(length: int, body: list[str]) -> list[str]:
    return nested(f"for i in range(0, {length}, {_TILE}):", [f"mask = i + at < {length}", *body])


class _Printer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.words = steps, 0
        self.lines: list[str] = []
        self.staged: dict[int, str] = {}

    def stage(self, vectors: Sequence[int]) -> None:
        """Writes vectors to scratch memory, in one loop for each length."""
        fresh = sorted(set(vectors) - set(self.staged))
        for length in sorted({self.steps[i].length or 0 for i in fresh}):
            roots = [i for i in fresh if self.steps[i].length == length]
            behind = needed(self.steps, roots, lambda i: self.steps[i].length is not None)
            body = [_line(i, self.steps[i]) for i in behind]
            for i in roots:
                self.staged[i], self.words = f"scratch + {self.words}", self.words + length
                body.append(f"tl.store({self.staged[i]} + i + at, v{i}, mask)")
            self.lines += _loop(length, body)
        self.lines.append(_BARRIER)

    def number(self, i: int, step: Step) -> None:
        if step.op not in ("sum", "norm"):
            self.lines.append(_line(i, step))
            return
        vector = self.steps[step.args[0]]
        if vector.op != "load":
            self.stage(step.args)
        place = _place(vector.attr) if vector.op == "load" else self.staged[step.args[0]]
        order = f", float('{step.attr}')" if step.op == "norm" else ""
        self.lines.append(f"v{i} = vector_{step.op}({place}, {vector.length}, 1{order})")

    def store(self, stores: Sequence[tuple[int, Cell]]) -> None:
        self.stage([i for i, _ in stores if self.steps[i].length is not None])
        bodies: dict[int, list[str]] = {}
        for i, cell in stores:
            value = f"tl.load({self.staged[i]} + i + at, mask)" if i in self.staged else f"v{i}"
            if cell.length is None:
                self.lines.append(f"tl.store({_place(cell)}, {value})")
            else:
                line = f"tl.store({_place(cell)} + i + at, {value}, mask)"
                bodies.setdefault(cell.length, []).append(line)
        for length, body in bodies.items():
            self.lines += _loop(length, body)


@lru_cache(maxsize=256)
def _printed(kernel: ScalarKernel) -> tuple[Any, int]:
    """The kernel, and the words of scratch memory that it needs."""
    printer, cells = _Printer(kernel.steps), [cell for _, cell in kernel.stores]
    for i, step in enumerate(kernel.steps):
        cells += [step.attr] if step.op == "load" else step.attr if step.op == "take" else []
        if step.length is None:
            printer.number(i, step)
    printer.store(kernel.stores)
    buffers = sorted({cell.buffer for cell in cells} - {0})
    body = [
        f"b0, at = frame, tl.arange(0, {_TILE})",
        *(f"b{b} = address(frame, {b}).to(frame.dtype)" for b in buffers),
        *printer.lines,
    ]
    return build("scalar_kernel", "scratch", "float64", body), printer.words


def scalars(kernel: ScalarKernel, frame: Frame) -> Launch:
    printed, words = _printed(kernel)
    return prepare(printed, 1, frame, np.zeros(words + 1))
