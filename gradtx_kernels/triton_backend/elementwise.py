"""A `Kernel` printed for Triton."""

import math
from functools import cache, partial
from typing import Any

from gradtx_kernels.backend import Frame, Launch, Operands
from gradtx_kernels.blocks import geometry_at, operand_tables, row_layout
from gradtx_kernels.kernel import IN_PASSING, SCALES, SPAN, Kernel
from gradtx_kernels.source import (
    Spread,
    access,
    block_lines,
    element_lines,
    entry,
    literal,
    nested,
    tiny,
)
from gradtx_kernels.triton_backend.build import build
from gradtx_kernels.triton_backend.frames import LARGEST_BLOCK
from gradtx_kernels.triton_backend.launch import THREADS, prepare

_TAIL_TILE = 64  # Small, as each masked access needs registers for an address and a predicate.
_SLOW_TILE = 256  # Small, so that the slow path's float64 lanes cost the fast path no registers.


def _only_measures(kernel: Kernel) -> bool:
    return not kernel.stores and len(kernel.columns) == len(kernel.measures) == 1


def _is_wide(kernel: Kernel) -> bool:
    return {"float32", "float64"}.issuperset(kernel.columns)


def block(kernel: Kernel) -> int:
    return LARGEST_BLOCK if _only_measures(kernel) else LARGEST_BLOCK // 2


def _tile(kernel: Kernel) -> int:
    """The elements in a tile: few for an update, whose many live values need the registers."""
    if not _only_measures(kernel):
        return 512
    # Half-precision tiles are twice as long, to hold as many bytes as float32 ones.
    return 4096 if kernel.columns[0] in ("float16", "bfloat16") else 2048


def _tile_lines(kernel: Kernel, roots: list[int], name: str, mask: str) -> list[str]:
    """The lines that compute and store one tile. `name` is the prefix of the columns' pointers."""
    scales = [c for c, dtype in enumerate(kernel.columns) if dtype == SCALES]
    load = f"tl.load({name}{{c}} + {{i}}{mask})"
    lines = element_lines(
        kernel, [*roots, *(i for i, _ in kernel.stores)], load, "", "i + at", entries_in(kernel)
    )
    # One thread overwrites a scale that several read, so all must have read it first.
    lines += ["tl.debug_barrier()"] * any(c in scales for _, c in kernel.stores)
    for i, c in kernel.stores:
        chosen = f", mask & (at % {SPAN} == 0)" if c in scales else mask
        lines.append(
            access(kernel, c, f"tl.store({name}{{c}} + {{i}}, {{x}}{chosen})", "i + at", i)
        )
    return lines


def _pass(kernel: Kernel) -> list[str]:
    """A loop over whole tiles of aligned columns, then one with a mask. They share their lanes."""
    tile, roots = _tile(kernel), [i for i, _ in kernel.measures]
    wide = [c for c, x in enumerate(kernel.columns) if x != SCALES and c not in kernel.spreads]
    bits = " | ".join(f"c{c}.to(tl.int64)" for c in wide) or "start"
    before = [
        f"at = tl.arange(0, {tile})",
        f"mask = tl.full([{tile}], True, tl.int1)",
        f"whole = tl.where(({bits}) % 16 == 0, n // {tile} * {tile}, 0)",
        *(
            f"w{c} = vectors(c{c})" if c in wide else f"w{c} = c{c}"
            for c in range(len(kernel.columns))
        ),
    ]
    body, tail = _tile_lines(kernel, roots, "w", ""), _tile_lines(kernel, roots, "c", ", mask")
    for m, (i, ord) in enumerate(kernel.measures):
        dtype = "float64" if ord == IN_PASSING else kernel.dtype
        before += [f"{name}{m} = tl.zeros([{tile}], {dtype})" for name in ("lanes", "peaks")]
        gather = [f"peaks{m} = larger(peaks{m}, x{m})"]
        if ord == IN_PASSING:
            gather = [f"lanes{m} += x{m}.to(tl.float64) * x{m}.to(tl.float64)"]
        elif ord in (1, 2):
            gather.append(f"lanes{m} += x{m} * x{m}" if ord == 2 else f"lanes{m} += tl.abs(x{m})")
        body += [f"x{m} = v{i}", *gather]
        tail += [f"x{m} = tl.where(mask, v{i}, 0.0)", *gather]
    lines = [*before, *nested(f"for i in range(0, whole, {tile}):", body)]
    # With no lanes to share, the masked loop can take a smaller tile.
    if not kernel.measures and not _is_wide(kernel):
        tile = _TAIL_TILE
        lines += [f"at = tl.arange(0, {tile})", f"mask = tl.full([{tile}], True, tl.int1)"]
    return lines + nested(f"for i in range(whole, n, {tile}):", ["mask = i + at < n", *tail])


def _partial(kernel: Kernel, m: int, word: int) -> list[str]:
    """The lines that store a block's measure, rereading the block only if `_pass` falls short."""
    i, ord = kernel.measures[m]
    stores = [
        f"part = frame + tl.load(row + {word}) + start // {block(kernel)} * 3",
        "tl.store(part, norm)",
        "tl.store(part + 1, nans.to(tl.float64))",
        "tl.store(part + 2, infs.to(tl.float64))",
    ]
    if ord == IN_PASSING:
        return [f"norm, nans, infs = tl.sqrt(tl.sum(lanes{m})), n * 0, n * 0", *stores]
    in_range = f"(total > {literal(tiny(kernel.dtype))}) & (total < inf)"
    norm, settled = {
        1.0: ("total", "total < inf"),
        2.0: ("tl.sqrt(total)", f"{in_range} | (peak == 0)"),
        math.inf: ("peak", "peak < inf"),
    }.get(ord, ("peak", "peak == 0"))
    order = 1.0 if ord == math.inf else float(ord)  # The sum is not used if the order is inf.
    body = [
        "inside = i + few < n",
        *element_lines(
            kernel, [i], "tl.load(c{c} + {i}, inside)", "", "i + few", entries_in(kernel)
        ),
        f"x = tl.where(inside, tl.abs(v{i}), 0.0).to(tl.float64)",
        "nan_lanes += (x != x).to(tl.int32)",
        "inf_lanes += (x == inf).to(tl.int32)",
        f"scaled += raised(x / peak, {order})",
    ]
    careful = [
        f"few, scaled = tl.arange(0, {_SLOW_TILE}), tl.zeros([{_SLOW_TILE}], tl.float64)",
        "nan_lanes, inf_lanes = few * 0, few * 0",
        *nested(f"for i in range(0, n, {_SLOW_TILE}):", body),
        "nans, infs = tl.sum(nan_lanes), tl.sum(inf_lanes)",
        f"norm = tl.where(peak < inf, peak * root(tl.sum(scaled), {order}), peak)",
        "norm = tl.where(nans > 0, float('nan'), norm)",
    ]
    return [
        f"peak, total = tl.max(peaks{m}).to(tl.float64), tl.sum(lanes{m}.to(tl.float64))",
        f"norm, nans, infs = {norm}, n * 0, n * 0",
        *nested(f"if ~({settled}):", careful),
        *stores,
    ]


def scalar_of(kernel: Kernel, s: int) -> str:
    return f"tl.load(frame + tl.load(row + {row_layout(kernel)[1] + s}))"


def column_lines(kernel: Kernel) -> list[str]:
    """Point `c0`, `c1`, ... at the element `start`, or at a summary's first entry."""
    lines, offsets = [], row_layout(kernel)[0]
    for c, dtype in enumerate(kernel.columns):
        first = "0" if c in kernel.spreads else entry(dtype, "start")
        place = f"tl.load(row + {c}), tl.load(row + {offsets + c}) + {first}"
        lines.append(f"c{c} = column(frame, {place}, {dtype})")
    shapes = (f"shape{c} = row + {geometry_at(kernel, i)}" for i, c in enumerate(kernel.spreads))
    return [*lines, *shapes]


def entries_in(kernel: Kernel) -> Spread:
    return lambda c, index: f"entry_of(shape{c}, start + {index}, {kernel.dims})"


@cache
def _printed(kernel: Kernel) -> Any:
    (*_, partials, width), scalar = row_layout(kernel), partial(scalar_of, kernel)
    body = [
        "block = blocks + 3 * tl.program_id(0).to(tl.int64)",
        f"row = leaves + {width} * tl.load(block)",
        "start, n = tl.load(block + 1), tl.load(block + 2).to(tl.int32)",
    ]
    if kernel.guard is not None:
        body += nested(f"if {scalar(kernel.guard)} == 0:", ["return"])
    body += column_lines(kernel)
    body += block_lines(kernel, scalar) + _pass(kernel)
    for m in range(len(kernel.measures)):
        body += _partial(kernel, m, partials + m)
    name = "update_kernel" if kernel.stores else "measure_kernel"
    return build(name, "blocks, leaves", kernel.dtype, body)


def elementwise(kernel: Kernel, operands: Operands, frame: Frame) -> Launch:
    blocks, leaves = operand_tables(operands, block(kernel))
    # Each thread needs 16 bytes of every column's tile.
    least = 4 if _is_wide(kernel) else 8
    threads = min(THREADS, _tile(kernel) // least)
    return prepare(_printed(kernel), len(blocks), frame, blocks, leaves, threads=threads)
