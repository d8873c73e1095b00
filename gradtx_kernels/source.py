"""Steps printed as Python. Each back end's prelude defines the functions that the lines call."""

import struct
from collections.abc import Callable, Iterable, Sequence

from gradtx_kernels.kernel import Kernel, Step

_ON_WORDS = {"iadd": "+", "isub": "-", "imul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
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
    **{op: f"word({{}} {sign} {{}})" for op, sign in _ON_WORDS.items()},
    "from_bits": "cast(from_bits({}))",
    "number": "cast({})",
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
    args = [f"v{arg}" for arg in step.args] + ([] if step.attr is None else [f"{step.attr:d}"])
    return f"v{i} = {spell(step.op, args)}"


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
        if step.op in ("read", "position") or found.intersection(step.args):
            found.add(i)
    return found


def block_lines(kernel: Kernel, scalar: Callable[[int], str]) -> list[str]:
    """The steps that are the same for a whole block. `scalar` prints the load of one."""
    varying, loads = _varying(kernel), {"scalar": "v{} = cast({})", "word": "v{} = word(int64({}))"}
    return [
        loads[step.op].format(i, scalar(step.attr)) if step.op in loads else assignment(i, step)
        for i, step in enumerate(kernel.steps)
        if i not in varying
    ]


def element_lines(
    kernel: Kernel, roots: Iterable[int], load: str, store: str = "", index: str = "i"
) -> list[str]:
    """The other steps behind `roots`, then any stores. The templates take a column and a value.

    `index` is the element's place in the block.
    """
    stores, lines = kernel.stores if store else (), []
    roots = [*roots, *(i for i, _ in stores)]
    for i in needed(kernel.steps, roots, _varying(kernel).__contains__):
        step = kernel.steps[i]
        if step.op == "read":
            lines.append(f"v{i} = cast(from_{kernel.columns[step.attr]}({load.format(step.attr)}))")
        elif step.op == "position":
            lines.append(f"v{i} = word(start + {index})")
        else:
            lines.append(assignment(i, step))
    return lines + [store.format(c, f"to_{kernel.columns[c]}(v{i})") for i, c in stores]


def tiny(dtype: str) -> float:
    """A sum of squares below this may have lost terms to underflow."""
    return 1e-25 if dtype == "float32" else 1e-280


def nested(head: str, body: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in [*body] or ["pass"])]
