"""Symmetric matrices, each as the strips of rows that cover its upper triangle, end to end.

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


def towards_gram(triangles: Tensor, x: Tensor, rate: Tensor) -> Tensor:
    """`triangles.lerp(x @ x.mH, rate)`, for a batch."""
    if len(strips := _strips(n := x.shape[1])) == 1:
        return triangles.lerp(x.bmm(x.mH).flatten(1), rate[:, 0])
    pairs = zip(triangles.split(_sizes(n), 1), strips, strict=True)
    new = [old.lerp(x[:, i:j].bmm(x[:, i:].mH).flatten(1), rate[:, 0]) for old, (i, j) in pairs]
    return torch.cat(new, 1)


def unfolded(triangles: Tensor, n: int) -> Tensor:
    """The whole n by n matrices."""
    if triangles.shape[1] == n * n:
        return triangles.view(-1, n, n)
    pairs = zip(triangles.split(_sizes(n), 1), _strips(n), strict=True)
    strips = {(i, j): flat.view(-1, j - i, n - i) for flat, (i, j) in pairs}
    rows = []
    for (i, j), own in strips.items():
        mirrored = (x[..., i - at : j - at].mH for (at, _), x in strips.items() if at < i)
        rows.append(torch.cat([*mirrored, own], 2))
    return torch.cat(rows, 1)
