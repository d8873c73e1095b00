"""Reductions along a leaf's dims, in Triton.

A program takes a tile of the summary's entries, and a run of the elements that belong to each.
Where an entry has several runs, each writes a partial summary, and a second launch joins those.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from gradtx_kernels.backend import Frame, Launch, Operands
from gradtx_kernels.blocks import block_table, identity_of, operand_rows, row_layout, table
from gradtx_kernels.kernel import Kernel
from gradtx_kernels.source import block_lines, element_lines, literal, nested
from gradtx_kernels.triton_backend.build import build
from gradtx_kernels.triton_backend.elementwise import column_lines, entries_in, scalar_of
from gradtx_kernels.triton_backend.launch import prepare
from gradtx_kernels.triton_backend.prelude import column, highest, inf

# Tilings, as (entries in a tile, members in a tile, members in a run). An entry's members are the
# elements that reduce to it. Accesses coalesce along the tile's longer side.
_ROWS, _COLUMNS = (4, 128, 1 << 13), (64, 8, 1 << 9)
JOINED = tl.constexpr(256)


@cache
def _printed(kernel: Kernel, entries: int, members: int) -> Any:
    (step, c), dims = kernel.stores[0], kernel.dims
    is_max, identity = kernel.reduces == "max", literal(identity_of(kernel))
    across = ("[:, None]", "[None, :]") if members > entries else ("[None, :]", "[:, None]")
    axis, x = int(members > entries), f"v{step}.to(tl.float64)"
    term = f"{x} * {x}" if kernel.reduces == "squares" else x
    loop = [
        f"m = (first + tl.arange(0, {members})){across[1]}",
        f"i = at + entry_of(within, m, {dims})",
        "mask = live & (m < end) & (i >= 0) & (i < n)",
        *element_lines(kernel, [step], "tl.load(c{c} + {i}, mask)", "", "i", entries_in(kernel)),
        f"x = tl.where(mask, {term}, {identity})",
        "lanes = highest(lanes, x)" if is_max else "lanes += x",
    ]
    total = f"tl.max(lanes, {axis})" if is_max else f"tl.sum(lanes, {axis})"
    has_nan = f"tl.sum((lanes != lanes).to(tl.int32), {axis}) > 0"
    side = 3 + 2 * dims
    body = [
        "task = tasks + 7 * tl.program_id(0).to(tl.int64)",
        f"row, start = leaves + {row_layout(kernel)[3]} * tl.load(task), tl.load(task) * 0",
        f"places = walks + {3 * side} * tl.load(task)",
        f"within, targets, n = places + {side}, places + {2 * side}, tl.load(task + 5)",
        *column_lines(kernel),
        *block_lines(kernel, partial(scalar_of, kernel)),
        f"own = tl.load(task + 1) + tl.arange(0, {entries})",
        f"live, end = (own < tl.load(task + 2)){across[0]}, tl.load(task + 4)",
        f"at = entry_of(places, own, {dims}){across[0]}",
        f"lanes = tl.zeros({[members, entries][:: -1 if axis else 1]}, tl.float64) + {identity}",
        *nested(f"for first in range(tl.load(task + 3), end, {members}):", loop),
        f"total = tl.where({has_nan}, float('nan'), {total})",
        "part = tl.load(task + 6)",
        f"summary = tl.where(part == 0, c{c}.to(tl.int64), part).to(tl.pointer_type(tl.float64))",
        f"tl.store(summary + entry_of(targets, own, {dims}), total, own < tl.load(task + 2))",
    ]
    return build("reduction_kernel", "tasks, leaves, walks", kernel.dtype, body)


@triton.jit
def join_kernel(frame, blocks, leaves, MAX: tl.constexpr):
    block = blocks + 3 * tl.program_id(0).to(tl.int64)
    row, at = leaves + 5 * tl.load(block), tl.arange(0, JOINED)
    entries, mask = tl.load(block + 1) + at, at < tl.load(block + 2)
    parts = tl.load(row + 2).to(tl.pointer_type(tl.float64)) + entries
    total = tl.full([JOINED], -inf if MAX else 0, tl.float64)
    for part in range(0, tl.load(row + 3)):
        x = tl.load(parts + part * tl.load(row + 4), mask)
        total = highest(total, x) if MAX else total + x
    tl.store(column(frame, tl.load(row), tl.load(row + 1), tl.float64) + entries, total, mask)


def _walks(shape: np.ndarray) -> np.ndarray:
    """Three geometries: from an entry's number to its first element, from a member's number to
    its distance from that, and from the entry's number to its place in the summary."""
    lengths, steps = shape[3::2], shape[4::2]
    strides, kept = np.cumprod(lengths) // lengths, steps != 0
    walks = np.zeros((3, len(shape)), dtype=np.int64)
    walks[:, 1] = -shape[0], 0, shape[1]
    walks[:, 3::2] = np.where([kept, ~kept, kept], lengths, 1)
    walks[:, 4::2] = strides, strides, steps
    return walks


def _along(walk: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    digits = np.unravel_index(numbers, walk[3::2], order="F")
    return walk[1] + sum(digit * step for digit, step in zip(digits, walk[4::2], strict=True))


def _tasks(walks: np.ndarray, size: int, tile: int, run: int) -> tuple[np.ndarray, int]:
    """The tasks that touch this rank's `size` elements, and the number of runs in an entry.

    A task is a row of (first entry, end, first member, end).
    """
    entries, members = walks[:2, 3::2].prod(1)
    own, first = (x.ravel() for x in np.mgrid[0:entries:tile, 0:members:run])
    ends = np.minimum(own + tile, entries), np.minimum(first + run, members)
    low = _along(walks[0], own) + _along(walks[1], first)
    high = _along(walks[0], ends[0] - 1) + _along(walks[1], ends[1] - 1)
    rows = table(own, ends[0], first, ends[1])
    return rows[(high >= 0) & (low < size) & (size > 0)], -(-members // run)


def reduction(kernel: Kernel, operands: Operands, frame: Frame) -> list[Launch]:
    assert operands.geometry is not None
    c = kernel.stores[0][1]
    shapes = operands.geometry[:, kernel.spreads.index(c)]
    walks, entries = np.stack(list(map(_walks, shapes))), shapes[:, 2]
    tilings = [_COLUMNS if shape[4] else _ROWS for shape in shapes]
    found = [
        _tasks(walk, size, tile, run)
        for walk, size, (tile, _, run) in zip(walks, operands.sizes, tilings, strict=True)
    ]
    runs = np.array([count if len(tasks) else 0 for tasks, count in found])
    # Only a leaf whose tasks write each entry exactly once can do without a partial summary.
    direct = (runs == 1) & np.equal([(x[:, 1] - x[:, 0]).sum() for x, _ in found], entries)
    room = np.where(direct, 0, runs * entries)
    with torch.inference_mode(False):
        parts = frame.memory.new_full((int(room.sum()),), identity_of(kernel))
    firsts = parts.data_ptr() + 8 * (np.cumsum(room) - room)
    tables: dict[tuple[int, int, int], list[np.ndarray]] = {}
    for i, (tiling, (tasks, _)) in enumerate(zip(tilings, found, strict=True)):
        part = (firsts[i] + 8 * entries[i] * (tasks[:, 2] // tiling[2])) * (not direct[i])
        same = np.ones(len(tasks), dtype=np.int64)
        tables.setdefault(tiling, []).append(table(i * same, tasks, operands.sizes[i] * same, part))
    rows, launches = operand_rows(operands), []
    for (tile, members, _), some in tables.items():
        tasks = np.concatenate(some)
        launches.append(
            prepare(_printed(kernel, tile, members), len(tasks), frame, tasks, rows, walks)
        )
    blocks = block_table(np.where(direct, 0, entries), JOINED.value)
    leaves = table(operands.entries[:, c], operands.offsets[:, c], firsts, runs, entries)
    join = prepare(join_kernel, len(blocks), frame, blocks, leaves, kernel.reduces == "max")
    return [*launches, partial(_holding, join, parts)]


def _holding(launch: Launch, _: torch.Tensor) -> None:
    """Launch, keeping the partial summaries alive: the kernels know only their address."""
    launch()
