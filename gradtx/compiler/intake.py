"""The intake: the start of a program, as far as it can run on one leaf or bucket at a time."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from gradtx.compiler import program as p


def intake_length(
    code: Sequence[p.Instruction],
    checking: int,
    gradients: Collection[p.Buffer],
    windows: Collection[p.Buffer],
) -> int:
    """The number of instructions at the start of `code` that form the intake.

    It is 0 unless they send gradients or add them to the window, and are some gradient's last use.
    """
    start = list(takewhile(_is_piecewise, code[:checking]))
    while start and isinstance(start[-1], p.Allocate | p.Scalars):
        start.pop()
    delivers = any(map(sends, start)) or not p.buffers_in(start).isdisjoint(windows)
    return len(start) if delivers and set(gradients) - p.buffers_in(code[len(start) :]) else 0


def _is_piecewise(instruction: p.Instruction) -> bool:
    """Whether the instruction can run on some leaves before the other gradients exist."""
    if isinstance(instruction, p.Collective):
        return instruction.exchange.data_sum
    if isinstance(instruction, p.Pass):
        return not (instruction.kernel.spreads or instruction.parts[0].elements.shapes)
    return isinstance(instruction, p.Scalars | p.Allocate | p.Free)


def sends(instruction: p.Instruction) -> bool:
    return isinstance(instruction, p.Collective) and bool(instruction.sent)


def fills_window(program: p.Program) -> bool:
    return not p.buffers_in(program.intake).isdisjoint(program.new_state.values())
