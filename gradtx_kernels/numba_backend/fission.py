"""Loop fission for kernels that compute with words.

One loop over all their steps spills registers, and is too long for the CPU to overlap its
iterations, so it waits on each span's chain of results. Several short loops do neither.
"""

from gradtx_kernels.kernel import SCALES, Kernel
from gradtx_kernels.source import needed, varying

_SHORTEST = 4  # A loop of fewer steps costs more in loads and stores than it saves.
_LONGEST_WHOLE = 32  # A kernel of up to this many steps fits the registers as it is.


def loops(kernel: Kernel) -> list[list[int]]:
    """The steps that vary, as loops to run in turn."""
    steps, left = kernel.steps, varying(kernel)
    if len(left) <= _LONGEST_WHOLE:
        return [sorted(left)]
    found: list[list[int]] = [[]]
    for ends in (*([i] for i in sorted(_cuts(kernel))), list(left)):
        loop = needed(steps, ends, left.__contains__)
        left.difference_update(loop)
        if found[-1] and len(loop) >= _SHORTEST:
            found.append([])
        found[-1] += loop
    return found


def _cuts(kernel: Kernel) -> set[int]:
    """The steps that end a loop: slow ones, values to encode, and codes that needed a maximum."""
    steps = kernel.steps
    cuts = {i for i, step in enumerate(steps) if step.op in ("sqrt", "span_max")}
    cuts |= {s.args[0] for s in steps if s.op == "bits" and steps[s.args[0]].op != "read"}
    return cuts | {i for i, c in kernel.stores if kernel.columns[c] in ("uint8", SCALES)}


def per_element(kernel: Kernel) -> set[int]:
    """The steps that differ within a span."""
    found: set[int] = set()
    for i, (op, args, attr, _) in enumerate(kernel.steps):
        loaded = op == "position" or (op == "read" and kernel.columns[attr] != SCALES)
        if loaded or (op != "span_max" and found.intersection(args)):
            found.add(i)
    return found
