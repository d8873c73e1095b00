"""Reductions along a leaf's dims, in Numba.

A leaf is cut into a few tasks, however many threads there are, so that its sums do not depend on
that. Each task has a partial summary of its own, and a second launch joins those.
"""

from functools import cache
from typing import Any

import numpy as np

from gradtx_kernels.backend import Frame, Launch, Operands
from gradtx_kernels.blocks import identity_of, operand_rows, row_layout, table
from gradtx_kernels.kernel import Kernel
from gradtx_kernels.numba_backend.build import build
from gradtx_kernels.numba_backend.elementwise import SPREAD_BLOCK, SUMMARIES, column_lines, geometry
from gradtx_kernels.numba_backend.threads import Call
from gradtx_kernels.source import block_lines, element_lines, literal, nested

_TASK, _TASKS = 1 << 17, 16  # The fewest elements in a task, and the most tasks in a leaf.

_TEMPLATE = """{head}
cast = {dtype}

def kernel(args):
    addresses, words = pointer(args[2], 0, int64), pointer(args[2], 0, float64)
    while True:
        b = claim(args)
        if b >= args[1]:
            return
        block = pointer(args[3], 5 * b, int64)
        row, end = pointer(args[4], {width} * block[0], int64), block[1] + block[2]
        summary = column(addresses, row[{c}], row[{offset}], float64)
        if block[3]:
            summary = pointer(block[3], 0, float64)
        for i in range(block[4]):
            summary[i] = {identity}
        {once}
        for start in range(block[1], end, {size}):
            n = min({size}, end - start)
            {body}
"""
_JOIN = """
def kernel(args):
    addresses = pointer(args[2], 0, int64)
    while True:
        b = claim(args)
        if b >= args[1]:
            return
        row = pointer(args[3], 5 * b, int64)
        summary, parts = column(addresses, row[0], row[1], float64), pointer(row[2], 0, float64)
        for i in range(row[4]):
            summary[i] = parts[i]
        for part in range(1, row[3]):
            for i in range(row[4]):
                summary[i] = {join}(summary[i], parts[part * row[4] + i])
"""


@cache
def _compiled(kernel: Kernel) -> Any:
    (offsets, scalars, _, width), ((step, c),) = row_layout(kernel), kernel.stores
    join = {"sum": "accumulate", "squares": "accumulate_square", "max": "highest"}[
        kernel.reduces or ""
    ]

    def loop(total: str) -> list[str]:
        lines = element_lines(kernel, [step], "c{c}[{i}]")
        return nested(
            "for i in range(at, at + length):",
            [*lines, f"{total} = {join}({total}, float64(v{step}))"],
        )

    # One loop for each stride through the summary (0, 1 or other), so that the first two vectorise.
    stretch = [
        "entry, length = stretch(shape, dims, shape[0] + start + at, n - at)",
        *nested(
            "if shape[4] == 0:",
            ["total = summary[entry]", *loop("total"), "summary[entry] = total"],
        ),
        *nested("elif shape[4] == 1:", loop("summary[entry + i - at]")),
        *nested("else:", loop("summary[entry + (i - at) * shape[4]]")),
        "at += length",
    ]
    body = [*column_lines(kernel), f"shape, dims, at = {geometry(kernel, c)}, 0"]
    body += nested("while at < n:", stretch)
    once = block_lines(kernel, lambda s: f"words[row[{scalars + s}]]")
    return build(
        _TEMPLATE.format(
            head=SUMMARIES,
            dtype=kernel.dtype,
            width=width,
            c=c,
            offset=offsets + c,
            identity=literal(identity_of(kernel)),
            size=SPREAD_BLOCK,
            once="\n        ".join(once),
            body="\n            ".join(body),
        )
    )


@cache
def _joining(is_max: bool) -> Any:
    return build(_JOIN.format(join="highest" if is_max else "accumulate"))


def reduction(kernel: Kernel, operands: Operands, frame: Frame) -> list[Launch]:
    assert operands.geometry is not None
    sizes, c = operands.sizes, kernel.stores[0][1]
    entries = operands.geometry[:, kernel.spreads.index(c), 2]
    # Partial summaries stay far smaller than their leaf. A single task needs none.
    counts = np.clip(sizes // np.maximum(_TASK, 16 * entries), 1, _TASKS) * (entries > 0)
    lengths = -(-sizes // (np.maximum(counts, 1) * SPREAD_BLOCK)) * SPREAD_BLOCK
    room = np.where(counts > 1, counts * entries, 0)
    parts = np.empty(room.sum())
    firsts = parts.ctypes.data + 8 * (np.cumsum(room) - room)
    leaf = np.repeat(np.arange(len(sizes)), counts)
    place = np.arange(len(leaf)) - (np.cumsum(counts) - counts)[leaf]
    start = place * lengths[leaf]
    length = np.clip(sizes[leaf] - start, 0, lengths[leaf])
    own = np.where(counts[leaf] > 1, firsts[leaf] + 8 * place * entries[leaf], 0)
    tasks = table(leaf, start, length, own, entries[leaf])
    launches: list[Launch] = [
        Call(_compiled(kernel), int(sizes.sum()), frame, tasks, operand_rows(operands), parts)
    ]
    if len(parts):
        rows = table(operands.entries[:, c], operands.offsets[:, c], firsts, counts, entries)
        launches.append(
            Call(_joining(kernel.reduces == "max"), len(parts), frame, rows[counts > 1])
        )
    return launches
