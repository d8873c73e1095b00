"""The RMS of each unit of a leaf, in Numba."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gradtx_kernels.backend import Frame, Launch, Units
from gradtx_kernels.blocks import unit_tables
from gradtx_kernels.numba_backend.build import build
from gradtx_kernels.numba_backend.threads import Call

_TILE = 64

# Units that lie side by side, such as columns, are walked together, so that the inner loop always
# follows memory.
_TEMPLATE = """
def kernel(args):
    addresses = pointer(args[2], 0, int64)
    while True:
        b = claim(args)
        if b >= args[1]:
            return
        tile, sums = pointer(args[3], 3 * b, int64), pointer(args[5], {tile} * b, float64)
        row, u, end = pointer(args[4], 12 * tile[0], int64), tile[1], tile[1] + tile[2]
        source, target = addresses[row[0]], addresses[row[1]]
        outer, inner, step = row[8], row[10], row[11]
        while u < end:
            first = u // row[6] * row[5] + u % row[6] * row[7]
            count = min(end - u, row[6] - u % row[6]) if row[7] == 1 else 1
            for k in range(count):
                sums[k] = 0.0
            for i in range(outer if source else 0):
                xs = pointer(source, row[2] + first + i * row[9], {source})
                if count == 1:
                    total = sums[0]
                    for j in range(inner):
                        x = float64(from_{source}(xs[j * step]))
                        total = accumulate_square(total, x)
                    sums[0] = total
                else:
                    for j in range(inner):
                        for k in range(count):
                            x = float64(from_{source}(xs[j * step + k]))
                            sums[k] += x * x
            for k in range(count):
                sums[k] = sqrt(sums[k] / (outer * inner))
            for i in range(outer):
                ys = pointer(target, row[3] + first + i * row[9], {target})
                if count == 1:
                    y = to_{target}(sums[0])
                    for j in range(inner):
                        ys[j * step] = y
                else:
                    for j in range(inner):
                        for k in range(count):
                            ys[j * step + k] = to_{target}(sums[k])
            u += count
"""


@cache
def _compiled(source: str, target: str) -> Any:
    return build(_TEMPLATE.format(source=source, target=target, tile=_TILE))


def unit_rms(dtypes: Sequence[str], units: Units, frame: Frame) -> Launch:
    tiles, leaves = unit_tables(units, _TILE)
    elements = int((units.units[:, ::2] * units.members[:, ::2]).prod(1).sum())
    sums = np.empty((len(tiles), _TILE))
    return Call(_compiled(*dtypes), elements, frame, tiles, leaves, sums)
