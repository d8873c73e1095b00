"""A symmetric matrix as the strips of rows that cover its upper triangle, end to end.

A large Gram matrix then takes little over half the memory, and half the multiplications.
"""

from itertools import pairwise

import torch
from torch import Tensor

# A thinner strip multiplies slowly, two save less than joining them costs, and each is a launch.
_THINNEST, _LEAST, _MOST = 128, 3, 8


def _strips(n: int) -> list[tuple[int, int]]:
    """The first row of each, and the row after its last."""
    count = min(n // _THINNEST, _MOST) if n >= _LEAST * _THINNEST else 1
    return list(pairwise(n * i // count for i in range(count + 1)))


def _sizes(n: int) -> list[int]:
    return [(end - first) * (n - first) for first, end in _strips(n)]


def triangle_size(n: int) -> int:
    return sum(_sizes(n))


def towards_gram(triangle: Tensor, x: Tensor, rate: Tensor) -> Tensor:
    """`triangle.lerp(x @ x.mH, rate)`."""
    if len(strips := _strips(n := x.shape[0])) == 1:
        return triangle.lerp(x.mm(x.mH).flatten(), rate)
    pairs = zip(triangle.split(_sizes(n)), strips, strict=True)
    return torch.cat([old.lerp(x[i:j].mm(x[i:].mH).flatten(), rate) for old, (i, j) in pairs])


def unfolded(triangle: Tensor, n: int) -> Tensor:
    """The whole n by n matrix."""
    if triangle.numel() == n * n:
        return triangle.view(n, n)
    pairs = zip(triangle.split(_sizes(n)), _strips(n), strict=True)
    strips = {(i, j): flat.view(j - i, n - i) for flat, (i, j) in pairs}
    rows = [
        torch.cat([*(x[:, i - at : j - at].mH for (at, _), x in strips.items() if at < i), own], 1)
        for (i, j), own in strips.items()
    ]
    return torch.cat(rows)
