"""The operations on words, as int32 tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradtx_kernels.internals import differentiated, observed, transformed
from gradtx_kernels.kernel import SPAN

_LACKS_RULE = torch.__version__ < "2.12"


def _unsigned(x: Tensor) -> Tensor:
    return x.long() & 0xFFFFFFFF


def _times(x: Tensor, y: Tensor | int) -> Tensor:
    """`x * y`, avoiding a Python factor of a 0-d `x`: under vmap Inductor rounds it to float32."""
    if isinstance(y, int) and not x.ndim:
        y = torch.full((), y, dtype=x.dtype, device=x.device)
    return x * y


def _shifted_right(x: Tensor, by: int) -> Tensor:
    """A logical right shift. torch's own copies the sign bit."""
    return (x >> by) & ((1 << (32 - by)) - 1)


class _BatchedView(torch.autograd.Function):
    """`Tensor.view(dtype)`, which `vmap` has no rule for in torch 2.11."""

    @staticmethod
    def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, dims: tuple[int, None], x: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        return _viewed(x, dtype), dims[0]


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _BatchedView.apply(x, dtype) if _LACKS_RULE and transformed() else x.view(dtype)


def _truncated(x: Tensor, unrounded: Tensor, mask: int) -> Tensor:
    value = _viewed(x & mask, torch.float32)
    if not (observed() or differentiated(unrounded)):
        return value
    # Subtract a 0 that carries the derivative: adding it would lose the sign of a zero. The `where`
    # avoids inf - inf, which is NaN.
    return value - (unrounded.detach() - unrounded).where(unrounded.isfinite(), 0)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "iadd": operator.add,
    "isub": operator.sub,
    "imul": _times,
    "idiv": lambda x, y: (_unsigned(x) // _unsigned(y)).int(),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": _shifted_right,
    "imin": lambda x, y: x.clamp(max=y),
    "imax": lambda x, y: x.clamp(min=y),
    "bits": lambda x: _viewed(x.detach().float(), torch.int32),
    "from_bits": lambda x: _viewed(x, torch.float32),
    "truncated": _truncated,
    "number": lambda x: x,
}


def spread(entries: Tensor, length: int, span: int) -> Tensor:
    """From one entry for each `span` of elements to one for each of `length` elements."""
    return entries if span == 1 else entries[:, None].expand(-1, span).reshape(-1)[:length]


def gathered(values: Tensor, span: int) -> Tensor:
    """The inverse of `spread`: one entry for each `span` of elements."""
    return values if span == 1 else values[::span]


def span_max(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """The maximum of each element's span. `x` holds pieces of `lengths`; each starts a span."""
    x = x if x.ndim else x.expand(sum(lengths))
    if not any(length % SPAN for length in lengths[:-1]):
        lengths = [len(x)]
    peaks = (
        pad(piece, (0, -len(piece) % SPAN)).view(-1, SPAN).amax(1) for piece in x.split(lengths)
    )
    return torch.cat([spread(peak, n, SPAN) for peak, n in zip(peaks, lengths, strict=True)])
