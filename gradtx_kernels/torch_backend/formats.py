"""A format's functions on flat tensors, a piece at a time, so that no wide copy is made."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from gradtx_kernels import ir
from gradtx_kernels.formats import Format
from gradtx_kernels.kernel import Step, lower
from gradtx_kernels.torch_backend.integers import gathered, spread
from gradtx_kernels.torch_backend.shortcuts import Steps
from gradtx_kernels.torch_backend.steps import Evaluator
from gradtx_kernels.words import Word

_PIECE = 1 << 17


def decode(format: Format, parts: Sequence[Tensor]) -> Tensor:
    """The values that a format's `parts` hold. A part that is simply the values is not copied."""
    if not format.parts[0].name:
        return parts[0]
    values = torch.empty_like(parts[0], dtype=format.dtype)
    for piece, own in _pieces(format, values, parts):
        columns = [
            spread(x, len(piece), part.span) for x, part in zip(own, format.parts, strict=True)
        ]
        piece.copy_(_run(_steps(format)[0], [x.int() for x in columns])[0])
    return values


def encode(format: Format, values: Tensor, parts: Sequence[Tensor]) -> None:
    """Write `values` into `parts`, rounded to the nearest that the format has."""
    if not format.parts[0].name:
        parts[0].copy_(values)
        return
    half = torch.full((), -(2**31), dtype=torch.int32, device=values.device)
    for piece, own in _pieces(format, values, parts):
        found = _run(_steps(format)[1], [piece, half])
        for target, x, part in zip(own, found, format.parts, strict=True):
            target.copy_(gathered(x, part.span))


def _pieces(
    format: Format, values: Tensor, parts: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    pieces = (x.split(_PIECE // part.span) for x, part in zip(parts, format.parts, strict=True))
    return zip(values.split(_PIECE), zip(*pieces, strict=True), strict=True)


@cache
def _steps(format: Format) -> tuple[Steps, ...]:
    first, second = (ir.node("argument", attr=i, extent=ir.Elements(0)) for i in range(2))
    decoded = format.decode([first, second][: len(format.parts)])
    return tuple(
        lower(roots, lambda n: not n.args, lambda n: Step(n.op, attr=n.attr))
        for roots in ([decoded], format.encode(first, Word(second)))
    )


def _run(steps: Steps, given: Sequence[Tensor]) -> list[Tensor]:
    return Evaluator(*steps, torch.float32, given[0].device)(lambda step: given[step.attr])
