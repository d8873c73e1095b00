"""Steps printed as Python. Each back end's prelude defines the functions that the lines call."""

import struct
from collections.abc import Callable, Iterable, Sequence

from gradtx_kernels.kernel import SCALES, SPAN, Kernel, Step

Spread = Callable[[int, str], str]  # From a summary's column and an element's index to its entry.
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
    "truncated": "cast(from_bits(word({0} & {2})))",
    "number": "cast({})",
    "span_max": "span_max({}, mask)",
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
    """The steps that `roots` depend on, in order, following only those that pass `among`."""
    found = set(filter(among, roots))
    for i in reversed(range(len(steps))):
        if i in found:
            found.update(filter(among, steps[i].args))
    return sorted(found)


def varying(kernel: Kernel) -> set[int]:
    """The steps that differ within a block."""
    found: set[int] = set()
    for i, step in enumerate(kernel.steps):
        if step.op in ("read", "position", "span_max") or found.intersection(step.args):
            found.add(i)
    return found


def block_lines(kernel: Kernel, scalar: Callable[[int], str]) -> list[str]:
    """The lines of the steps that are constant over a block. `scalar` prints a scalar's load."""
    moving, loads = varying(kernel), {"scalar": "v{} = cast({})", "word": "v{} = word(int64({}))"}
    return [
        loads[step.op].format(i, scalar(step.attr)) if step.op in loads else assignment(i, step)
        for i, step in enumerate(kernel.steps)
        if i not in moving
    ]


def element_lines(
    kernel: Kernel,
    roots: Iterable[int],
    load: str,
    store: str = "",
    index: str = "i",
    spread: Spread | None = None,
) -> list[str]:
    """The lines of the per-element steps that `roots` need, and of the stores if `store` is given.

    `load` and `store` are templates for `access`.
    """
    stores = kernel.stores if store else ()
    steps = needed(kernel.steps, [*roots, *(i for i, _ in stores)], varying(kernel).__contains__)
    lines = [line(kernel, i, load, index, spread) for i in steps]
    return lines + [access(kernel, c, store, index, i) for i, c in stores]


def line(kernel: Kernel, i: int, load: str, index: str, spread: Spread | None) -> str:
    step = kernel.steps[i]
    if step.op == "position":
        return f"v{i} = word(start + {index})"
    if step.op != "read":
        return assignment(i, step)
    index = spread(step.attr, index) if spread and step.attr in kernel.spreads else index
    dtype, value = kernel.columns[step.attr], access(kernel, step.attr, load, index)
    return f"v{i} = cast(from_{dtype}({value}))" if "float" in dtype else f"v{i} = word({value})"


def access(kernel: Kernel, c: int, template: str, index: str, stored: int | None = None) -> str:
    """A load from column `c`, or a store of the step `stored` to it, printed by `template`.

    The template takes the column `{c}`, the entry `{i}` and the stored value `{x}`. `index` is the
    element's place in the block.
    """
    dtype = kernel.columns[c]
    value = f"to_{dtype}(v{stored})" if "float" in dtype else f"v{stored}"
    return template.format(c=c, i=entry(dtype, index), x=value)


def entry(dtype: str, index: str) -> str:
    return f"(({index}) >> {SPAN.bit_length() - 1})" if dtype == SCALES else index


def tiny(dtype: str) -> float:
    """A sum of squares below this may have lost terms to underflow."""
    return 1e-25 if dtype == "float32" else 1e-280


def nested(head: str, body: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in [*body] or ["pass"])]
