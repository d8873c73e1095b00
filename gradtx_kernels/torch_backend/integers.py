"""The operations on words, as int32 tensors."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor


def _unsigned(x: Tensor) -> Tensor:
    return x.long() & 0xFFFFFFFF


def _shifted_right(x: Tensor, by: int) -> Tensor:
    """torch's shift copies the sign."""
    return (x >> by) & ((1 << (32 - by)) - 1)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "iadd": operator.add,
    "isub": operator.sub,
    "imul": operator.mul,
    "idiv": lambda x, y: (_unsigned(x) // _unsigned(y)).int(),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": _shifted_right,
    "imin": lambda x, y: x.clamp(max=y),
    "imax": lambda x, y: x.clamp(min=y),
    "bits": lambda x: x.float().view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "number": lambda x: x,
}
