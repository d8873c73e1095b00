"""Steps printed as Python. Each back end's prelude defines the functions that the lines call."""

import struct
from collections.abc import Callable, Iterable, Sequence

from gradtx_kernels.kernel import Kernel, Step

# Any other operation is a call of the function of its name.
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "abs": "absolute({})",
    "pow": "power({}, {})",
    "lt": "cast({} < {})",
    "le": "cast({} <= {})",
    "eq": "cast({} == {})",
    "detach": "{}",
    **{f"round_{t}": f"cast(from_{t}(to_{t}({{}})))" for t in ("float16", "bfloat16", "float32")},
}


def spell(op: str, args: Sequence[str]) -> str:
    return _SPELLINGS[op].format(*args) if op in _SPELLINGS else f"{op}({', '.join(args)})"


def literal(value: float) -> str:
    """A float64 by its bits, since compilers round literals, drop the sign of 0 or lack NaN."""
    return f"constant({struct.unpack('q', struct.pack('d', value))[0]:#x})"


def assignment(i: int, step: Step) -> str:
    """The line of a constant or a pointwise step. The value of step `i` is named `v{i}`."""
    if step.op == "constant":
        return f"v{i} = cast({literal(float(step.attr))})  # {step.attr}"
    return f"v{i} = {spell(step.op, [f'v{arg}' for arg in step.args])}"


def needed(steps: Sequence[Step], roots: Iterable[int], among: Callable[[int], bool]) -> list[int]:
    """The steps that `roots` are computed from, in order, as far back as they are `among`."""
    found = set(filter(among, roots))
    for i in reversed(range(len(steps))):
        if i in found:
            found.update(filter(among, steps[i].args))
    return sorted(found)


def _varying(kernel: Kernel) -> set[int]:
    found: set[int] = set()
    for i, step in enumerate(kernel.steps):
        if step.op == "read" or found.intersection(step.args):
            found.add(i)
    return found


def block_lines(kernel: Kernel, scalar: Callable[[int], str]) -> list[str]:
    """The steps that are the same for a whole block. `scalar` prints the load of one."""
    varying = _varying(kernel)
    return [
        f"v{i} = cast({scalar(step.attr)})" if step.op == "scalar" else assignment(i, step)
        for i, step in enumerate(kernel.steps)
        if i not in varying
    ]


def element_lines(kernel: Kernel, roots: Iterable[int], load: str, store: str = "") -> list[str]:
    """The other steps behind `roots`, then any stores. The templates take a column and a value."""
    stores, lines = kernel.stores if store else (), []
    roots = [*roots, *(i for i, _ in stores)]
    for i in needed(kernel.steps, roots, _varying(kernel).__contains__):
        step = kernel.steps[i]
        if step.op == "read":
            lines.append(f"v{i} = cast(from_{kernel.columns[step.attr]}({load.format(step.attr)}))")
        else:
            lines.append(assignment(i, step))
    return lines + [store.format(c, f"to_{kernel.columns[c]}(v{i})") for i, c in stores]


def tiny(dtype: str) -> float:
    """A sum of squares below this may have lost terms to underflow."""
    return 1e-25 if dtype == "float32" else 1e-280


def nested(head: str, body: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in [*body] or ["pass"])]
