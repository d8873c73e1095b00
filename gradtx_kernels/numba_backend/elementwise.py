"""A `Kernel` printed for Numba."""

import math
from functools import cache
from typing import Any

from gradtx_kernels.backend import Frame, Launch, Operands
from gradtx_kernels.blocks import geometry_at, operand_tables, row_layout
from gradtx_kernels.ir import INTEGER
from gradtx_kernels.kernel import IN_PASSING, Kernel
from gradtx_kernels.numba_backend.build import build
from gradtx_kernels.numba_backend.frames import BLOCK
from gradtx_kernels.numba_backend.threads import Call
from gradtx_kernels.numba_backend.unswitching import unswitched
from gradtx_kernels.source import block_lines, element_lines, entry, literal, nested, tiny

# The block of a kernel that expands summaries, whose buffers must stay in the cache.
SPREAD_BLOCK = 1 << 11
_RUN = 1024  # Elements summed in float32 lanes at a time: few enough for a relative error of 1e-6.

SUMMARIES = "\nfrom gradtx_kernels.numba_backend.summaries import *"
_IN_SPANS = """
from gradtx_kernels.numba_backend.spans import Kernel, Step, span_loop

loop = span_loop({!r})
"""
_TEMPLATE = """
{head}

def kernel(args):
    addresses, words = pointer(args[2], 0, int64), pointer(args[2], 0, float64)
    while True:
        b = claim(args)
        if b >= args[1]:
            return
        block = pointer(args[3], 3 * b, int64)
        row, start, n = pointer(args[4], {width} * block[0], int64), block[1], block[2]
        {body}
"""


def _needs_peak(kernel: Kernel, ord: float) -> bool:
    """Whether a measure must track its largest magnitude, which costs time.

    The 1-norm and 2-norm of float32 need not: their sums fit in float64 unscaled.
    """
    return kernel.dtype == "float64" or ord not in (1, 2)


def _add(total: str, x: str, ord: float) -> str:
    if ord == 2:
        return f"{total} = accumulate_square({total}, {x})"
    term = f"absolute({x})" if ord == 1 else f"power(absolute({x}), {literal(ord)})"
    return f"{total} = accumulate({total}, {term})"


def _columns_holding(kernel: Kernel, i: int) -> list[int]:
    """The columns that hold the exact values of step `i` after the loop."""
    step, stored = kernel.steps[i], {c: j for j, c in kernel.stores}
    after = ({step.attr: i} if step.op == "read" else {}) | stored
    return [c for c, j in after.items() if j == i and kernel.columns[c] == kernel.dtype]


def _pass(kernel: Kernel) -> list[str]:
    """The loop that stores, and that gathers each measure's `total` and `peak`."""
    if not kernel.measures:
        return nested(
            "for i in range(n):", element_lines(kernel, [], "c{c}[{i}]", "c{c}[{i}] = {x}")
        )
    # `read` and `write` promise that columns do not overlap. Otherwise LLVM would choose a loop by
    # their addresses, and the order of a sum would vary.
    roots = [i for i, _ in kernel.measures]
    body = element_lines(kernel, roots, "read({c}, c{c}, {i})", "write({c}, c{c}, {i}, {x})")
    before, opening, closing = [], [f"last = first + {_RUN} if first + {_RUN} < n else n"], []
    run = "for i in range(first, last):"
    for m, (i, ord) in enumerate(kernel.measures):
        before.append(f"total{m}, peak{m} = 0.0, {kernel.dtype.replace('float', 'int')}(0)")
        peak = f"peak{m} = larger(peak{m}, v{i})"
        if ord == IN_PASSING:
            # Summing in the main loop would leave that loop short of registers. So the run is read
            # again, from a column that holds it or else from a copy.
            homes = _columns_holding(kernel, i)
            values = f"c{homes[0]}, first, last" if homes else f"copy{m}, int64(0), last - first"
            if not homes:
                before.append(f"copy{m} = stack({_RUN}, {kernel.dtype})")
                body.append(f"write({len(kernel.columns) + m}, copy{m}, i - first, v{i})")
            closing.append(f"total{m} += squares({values}, cast(0), {tiny(kernel.dtype)})")
            continue
        if ord in (1, 2):
            opening.append(f"lanes{m} = cast(0)")
            body.append(_add(f"lanes{m}", f"v{i}", ord))
            closing.append(f"total{m} += lanes{m}")
        if _needs_peak(kernel, ord):
            body.append(peak)
        elif ord == 2:  # Tells zeros from squares that underflowed, while the run is in the cache.
            again = nested(run, [*element_lines(kernel, [i], "c{c}[{i}]"), peak])
            closing += nested(f"if lanes{m} == 0:", again)
    runs = opening + nested(run, body) + closing
    return before + nested(f"for first in range(0, n, {_RUN}):", runs)


def _partial(kernel: Kernel, m: int, word: int) -> list[str]:
    """The lines that store a block's measure, rereading the block only if `_pass` falls short."""
    (i, ord), shift = kernel.measures[m], block(kernel).bit_length() - 1
    part = f"part = pointer(args[2], row[{word}] + 3 * (start >> {shift}), float64)"
    if ord == IN_PASSING:
        return [part, f"part[0], part[1], part[2] = sqrt(total{m}), 0, 0"]
    norm, settled = {
        1.0: (f"total{m}", f"total{m} < inf"),
        2.0: (f"sqrt(total{m})", f"{tiny(kernel.dtype)} < total{m} < inf or total{m} + peak == 0"),
        math.inf: ("peak", "peak < inf"),
    }.get(ord, ("peak", "peak == 0"))
    body = [
        *element_lines(kernel, [i], "c{c}[{i}]"),
        f"x = absolute(float64(v{i}))",
        "nans += x != x",
        "infs += x == inf",
        _add("total", "div(x, peak)", ord),
    ]
    careful = [
        f"total, peak = 0.0, {'peak' if _needs_peak(kernel, ord) else 1.0}",
        *nested("for i in range(n):", body),
        f"norm = peak * power(total, {literal(1 / ord)}) if peak < inf else peak",
    ]
    return [
        f"peak = float64(peak_{kernel.dtype}(peak{m}))",
        f"norm, nans, infs = {norm}, 0, 0",
        *nested(f"if not ({settled}):", careful),
        part,
        "part[0], part[1], part[2] = norm, nans, infs",
    ]


def column_lines(kernel: Kernel) -> list[str]:
    """Point `c0`, `c1`, ... at the `n` elements from `start`. A summary goes through a buffer."""
    lines, offsets, stored = [], row_layout(kernel)[0], {c for _, c in kernel.stores}
    for c, dtype in enumerate(kernel.columns):
        first = "0" if c in kernel.spreads else entry(dtype, "start")
        column = f"column(addresses, row[{c}], row[{offsets + c}] + {first}, {dtype})"
        if c not in kernel.spreads:
            lines.append(f"c{c} = {column}")
        elif c not in stored:
            buffer, zeros = f"stack({SPREAD_BLOCK}, {dtype})", f"pointer(addresses[1], 0, {dtype})"
            lines.append(
                f"c{c} = expanded({buffer}, {zeros}, {column}, {geometry(kernel, c)}, start, n)"
            )
    return lines


def geometry(kernel: Kernel, c: int) -> str:
    """The arguments that describe a summary."""
    at = f"{row_layout(kernel)[3]} * block[0] + {geometry_at(kernel, kernel.spreads.index(c))}"
    return f"pointer(args[4], {at}, int64), int64({kernel.dims})"


@cache
def compiled(kernel: Kernel) -> Any:
    _, scalars, partials, width = row_layout(kernel)
    body = []
    if kernel.guard is not None:
        body += nested(f"if words[row[{scalars + kernel.guard}]] == 0:", ["continue"])
    body += column_lines(kernel)
    head = f"cast = {kernel.dtype}"
    if kernel.measures or INTEGER.isdisjoint(step.op for step in kernel.steps):
        body += block_lines(kernel, lambda s: f"words[row[{scalars + s}]]")
        # Other kernels wait for memory, whatever they compute.
        body += unswitched(kernel, _pass) if kernel.measures or kernel.spreads else _pass(kernel)
    else:
        head = _IN_SPANS.format(kernel)
        columns = "".join(f"c{c}, " for c in range(len(kernel.columns)))
        numbers = "".join(f"words[row[{scalars + s}]], " for s in range(kernel.scalars))
        body.append(f"loop(start, n, ({columns}), ({numbers}))")
    for m in range(len(kernel.measures)):
        body += _partial(kernel, m, partials + m)
    if kernel.spreads:  # Threads that claimed such short blocks would read memory in turns.
        each = f"for start in range(block[1], block[1] + block[2], {SPREAD_BLOCK}):"
        body = nested(each, [f"n = min({SPREAD_BLOCK}, block[1] + block[2] - start)", *body])
    head += SUMMARIES if kernel.spreads or IN_PASSING in (ord for _, ord in kernel.measures) else ""
    return build(_TEMPLATE.format(head=head, width=width, body="\n        ".join(body)))


def block(kernel: Kernel) -> int:
    return SPREAD_BLOCK if kernel.spreads else BLOCK


def elementwise(kernel: Kernel, operands: Operands, frame: Frame) -> Launch:
    elements = int(operands.sizes.sum())
    return Call(compiled(kernel), elements, frame, *operand_tables(operands, BLOCK))
