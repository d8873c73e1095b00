"""The loop of a kernel that goes span by span, since it reads or computes one value for each."""

from gradtx_kernels.kernel import SCALES, SPAN, Kernel
from gradtx_kernels.source import access, line, nested, varying

LOAD, STORE = "read({c}, c{c}, {i})", "write({c}, c{c}, {i}, {x})"


def span_loop(kernel: Kernel) -> list[str]:
    """Two loops over each span, before and after its maxima. Only words pass between them."""
    steps, moving = kernel.steps, varying(kernel)
    late: set[int] = set()  # Those that wait for a maximum.
    each: set[int] = set()  # Those that differ within a span.
    for i in sorted(moving):
        op, args, attr, _ = steps[i]
        if op == "span_max" or late.intersection(args):
            late.add(i)
        if (
            op != "span_max" and each.intersection(args)
            if args
            else not _is_scale(kernel, op, attr)
        ):
            each.add(i)
    maxima = [(i, steps[i].args[0]) for i in sorted(late) if steps[i].op == "span_max"]
    carried = sorted({arg for i in late & each for arg in steps[i].args} & each - late)

    def lines(chosen: set[int], index: str) -> list[str]:
        return [line(kernel, i, LOAD, index) for i in sorted(chosen) if steps[i].op != "span_max"]

    def stores(scales: bool, waiting: set[bool], index: str) -> list[str]:
        chosen = ((i, c) for i, c in kernel.stores if (kernel.columns[c] == SCALES) == scales)
        return [access(kernel, c, STORE, index, i) for i, c in chosen if (i in late) in waiting]

    first = [
        *lines(each - late, "(first + i)"),
        *(f"v{i} = imax(v{i}, v{arg})" for i, arg in maxima),
        *(f"write({-1 - i}, kept{i}, i, v{i})" for i in carried),
        *stores(False, {False}, "(first + i)"),
    ]
    second = [
        *(f"v{i} = read({-1 - i}, kept{i}, i)" for i in carried),
        *lines(each & late, "(first + i)"),
        *stores(False, {True}, "(first + i)"),
    ]
    span = [
        f"count = imin(n - first, {SPAN})",
        *lines(moving - each - late, "first"),
        *(f"v{i} = word(0)" for i, _ in maxima),
        *nested("for i in range(count):", first),
        *lines(late - each, "first"),
        *nested("for i in range(count):", second),
        *stores(True, {False, True}, "first"),
    ]
    return [
        *(f"kept{i} = scratch()" for i in carried),
        *nested(f"for first in range(0, n, {SPAN}):", span),
    ]


def _is_scale(kernel: Kernel, op: str, column: int) -> bool:
    return op == "read" and kernel.columns[column] == SCALES
