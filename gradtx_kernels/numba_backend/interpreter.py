"""Arithmetic on numbers and vectors, by one kernel that interprets a table of instructions.

An instruction is (op, length, result, x, x's stride, y, y's stride, z, z's stride), where results
and operands are addresses. A stride of 0 broadcasts a number.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.ir import POINTWISE
from gradtx_kernels.kernel import Cell, ScalarKernel
from gradtx_kernels.numba_backend.build import build
from gradtx_kernels.numba_backend.threads import Call
from gradtx_kernels.source import spell

_OPS = ["call", "load", "take", "store", "sum", "norm", *sorted(POINTWISE)]
_ARITY = dict.fromkeys(["add", "sub", "mul", "div", "pow", "lt", "le", "eq"], 2) | {"where": 3}

# A cell's address is known only at the launch. So for "load", "take" and "store", z and its stride
# hold the cell's entry in the address table and its offset.
_TEMPLATE = """
cast = float64

def kernel(args):
    addresses, row = pointer(args[2], 0, int64), 0
    while row < args[1]:
        code = pointer(args[3], 9 * row, int64)
        op, n, out = code[0], code[1], pointer(code[2], 0, float64)
        xs, ys = pointer(code[3], 0, float64), pointer(code[5], 0, float64)
        row, i = row + 1, 0
        if op > {norm}:
            zs = pointer(code[7], 0, float64)
            while i < n:
                x, y, z = xs[i * code[4]], ys[i * code[6]], zs[i * code[8]]
                {cases}
                i += 1
        elif op == {call}:
            invoke(code[3], code[2])
        elif op <= {store}:
            cell = pointer(addresses[code[7]], code[8], float64)
            while i < n:
                if op == {store}:
                    cell[i] = xs[i * code[4]]
                else:
                    out[i] = cell[int64(xs[i]) if op == {take} else i]
                i += 1
        else:
            total, top = 0.0, int64(0)
            while i < n:
                x = xs[i * code[4]]
                total, top, i = total + x, larger(top, x), i + 1
            if op == {norm}:
                ord, total, peak = ys[0], 0.0, peak_float64(top)
                if n > 1 and ord < inf and 0 < peak < inf:
                    # Dividing by the peak rounds, so do it only if a power could overflow.
                    unit = 1.0 if ord == 1 or (ord == 2 and 1e-140 < peak < 1e140) else peak
                    while i > 0:
                        i -= 1
                        x = absolute(xs[i * code[4]]) / unit
                        total += x * x if ord == 2 else x if ord == 1 else power(x, ord)
                    total = unit * (sqrt(total) if ord == 2 else power(total, 1.0 / ord))
                else:
                    total = peak
            out[0] = total
"""


@cache
def _interpreter() -> Any:
    codes = {op: code for code, op in enumerate(_OPS)}
    cases = [
        f"if op == {codes[op]}: out[i] = {spell(op, 'xyz'[: _ARITY.get(op, 1)])}"
        for op in sorted(POINTWISE)
    ]
    return build(_TEMPLATE.format(cases="\n                el".join(cases), **codes))


def _count(length: int | None) -> int:
    return 1 if length is None else length


def scalars(kernel: ScalarKernel, frame: Frame) -> Launch:
    steps, rows = kernel.steps, []
    # Each step has words of its own, and one more for the order of a norm.
    starts = np.cumsum([0, *(_count(step.length) + 1 for step in steps)]).tolist()
    scratch = np.zeros(starts[-1])
    places = [scratch.ctypes.data + 8 * start for start in starts]
    operands = [(places[i], int(step.length is not None)) for i, step in enumerate(steps)]

    def emit(op: str, length: int | None, i: int, *args: tuple[int, int]) -> None:
        x, y, z = [*args, args[0], args[0]][:3]
        rows.append((_OPS.index(op), _count(length), places[i], *x, *y, *z))

    def move(op: str, length: int | None, i: int, cell: Cell) -> None:
        emit(op, length, i, operands[i], operands[i], (cell.buffer, cell.offset))

    for i, (op, args, attr, length) in enumerate(steps):
        if op == "constant":
            scratch[starts[i] : starts[i + 1]] = float(attr)
        elif op == "load":
            move(op, length, i, attr)
        elif op == "take":  # Each position is replaced by the entry that it names.
            move("load", length, i, attr[1])
            move(op, length, i, attr[0])
        elif op in ("sum", "norm"):
            scratch[starts[i] + 1] = attr or 0
            emit(op, steps[args[0]].length, i, operands[args[0]], (places[i] + 8, 0))
        else:
            emit(op, length, i, *(operands[arg] for arg in args))
    for i, cell in kernel.stores:
        move("store", cell.length, i, cell)
    return Call(_interpreter(), 0, frame, np.array(rows, dtype=np.int64), scratch)


def fold(ord: float, leaves: np.ndarray, frame: Frame) -> Launch:
    base, order = int(frame.head[0]), np.array([ord], dtype=np.float64)
    rows = np.zeros((len(leaves), 3, 9), dtype=np.int64)
    rows[..., 0] = [_OPS.index(op) for op in ("norm", "sum", "sum")]
    rows[..., 1], rows[..., 2] = leaves[:, 1:2], base + 8 * leaves[:, 2:]
    rows[..., 3], rows[..., 4] = base + 8 * (leaves[:, :1] + np.arange(3)), 3
    rows[..., 5] = order.ctypes.data
    return Call(_interpreter(), 0, frame, rows.reshape(-1, 9), order)


def joined(launches: Sequence[Any], frame: Frame) -> list[Launch]:
    """The launches, with each run of single-threaded ones merged into one that calls them all."""
    result: list[Launch] = []
    for small, some in groupby(launches, lambda x: isinstance(x, Call) and x.most < 2):
        calls = list(some)
        if small and len(calls) > 1:
            rows = np.zeros((len(calls), 9), dtype=np.int64)
            rows[:, 2:4] = [(ctypes.addressof(call.args), call.address) for call in calls]
            result.append(both := Call(_interpreter(), 0, frame, rows))
            both.owners += tuple(calls)
        else:
            result += calls
    return result
