"""Symmetric matrices, as the strips of rows that cover their upper triangles.

A large Gram matrix then takes little over half the memory, and half the multiplications.
"""

from itertools import pairwise

import torch
from torch import Tensor

HALVES = torch.float16, torch.bfloat16
# A thinner strip multiplies slowly, and each is a launch.
_THINNEST, _MOST = 128, 8
# Half-precision products are several times as fast, and copies are not. So they are cut only in
# two, and only from this many multiplications.
_WORTH_HALVING = 1 << 28


def _cut(n: int, count: int) -> list[tuple[int, int]]:
    """The first row of each strip, and the row after its last."""
    count = min(count, _MOST)
    return list(pairwise(n * i // count for i in range(count + 1)))


def _strips(n: int) -> list[tuple[int, int]]:
    """Those of a stored triangle, and so of checkpoints. Two would not pay for joining them."""
    return _cut(n, n // _THINNEST if n >= 3 * _THINNEST else 1)


def _sizes(n: int) -> list[int]:
    return [(end - first) * (n - first) for first, end in _strips(n)]


def triangle_size(n: int) -> int:
    return sum(_sizes(n))


def towards_gram(triangles: Tensor, x: Tensor, rate: Tensor) -> Tensor:
    """`triangles.lerp(x @ x.mH, rate)`, for a batch. A triangle has its strips end to end."""
    if len(strips := _strips(n := x.shape[1])) == 1:
        return triangles.lerp(x.bmm(x.mH).flatten(1), rate[:, 0])
    pairs = zip(triangles.split(_sizes(n), 1), strips, strict=True)
    new = [old.lerp(x[:, i:j].bmm(x[:, i:].mH).flatten(1), rate[:, 0]) for old, (i, j) in pairs]
    return torch.cat(new, 1)


def unfolded(triangles: Tensor, n: int) -> Tensor:
    """The whole n by n matrices."""
    if triangles.shape[1] == n * n:
        return triangles.view(-1, n, n)
    whole = triangles.new_empty(len(triangles), n, n)
    for flat, (i, j) in zip(triangles.split(_sizes(n), 1), _strips(n), strict=True):
        _mirror(whole, flat.view(-1, j - i, n - i))
    return whole


def symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a batch, where that is symmetric, so that a CPU can copy much of a large one."""
    (batch, n, inner), half = a.shape, a.dtype in HALVES
    count = 1 + (n * n * inner >= _WORTH_HALVING) if half else n // _THINNEST
    if count < 2 or not a.is_cpu:
        return a.bmm(b)
    whole = a.new_empty(batch, n, n)
    # In half precision they go one by one, as `bmm` would first copy operands that are slices.
    for some in range(batch) if half else [slice(None)]:
        for i, j in _cut(n, count):
            _mirror(whole[some], a[some, i:j] @ b[some, :, i:])
    return whole


def _mirror(whole: Tensor, strip: Tensor) -> None:
    """Write a strip, and its image below the diagonal."""
    height, width = strip.shape[-2:]
    i = whole.shape[-1] - width
    whole[..., i : i + height, i:] = strip
    whole[..., i + height :, i : i + height] = strip[..., height:].mH
