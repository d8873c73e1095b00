"""Between elements and the entries of a summary, one stretch of the innermost dim at a time.

Generated kernels call these on buffers that stay in the cache, so their own loops need not know of
rows. `shape` points to a row of `Operands.geometry`.
"""

from typing import Any

from numba import njit

from gradtx_kernels.numba_backend.prelude import accumulate, accumulate_square, float64, highest

_compiled = njit(error_model="numpy")


@_compiled
def _stretch(shape: Any, dims: int, position: int, most: int) -> tuple[int, int]:
    """The entry of a position, and how many elements from there on differ only in the last dim."""
    rest, along = position // shape[3], position % shape[3]
    entry = shape[1] + along * shape[4]
    for d in range(1, dims):
        entry += rest % shape[3 + 2 * d] * shape[4 + 2 * d]
        rest //= shape[3 + 2 * d]
    return entry, min(most, shape[3] - along)


@_compiled
def expand(values: Any, summary: Any, shape: Any, dims: int, start: int, n: int) -> None:
    """Give each of `n` elements its entry."""
    i, step = 0, shape[4]
    while i < n:
        entry, length = _stretch(shape, dims, shape[0] + start + i, n - i)
        if step == 0:
            x = summary[entry]
            for k in range(length):
                values[i + k] = x
        elif step == 1:
            for k in range(length):
                values[i + k] = summary[entry + k]
        else:
            for k in range(length):
                values[i + k] = summary[entry + k * step]
        i += length


def _reducer(join: Any) -> Any:
    @_compiled
    def reduce(values: Any, summary: Any, shape: Any, dims: int, start: int, n: int) -> None:
        i, step = 0, shape[4]
        while i < n:
            entry, length = _stretch(shape, dims, shape[0] + start + i, n - i)
            if step == 0:
                total = summary[entry]
                for k in range(length):
                    total = join(total, float64(values[i + k]))
                summary[entry] = total
            elif step == 1:
                for k in range(length):
                    summary[entry + k] = join(summary[entry + k], float64(values[i + k]))
            else:
                for k in range(length):
                    at = entry + k * step
                    summary[at] = join(summary[at], float64(values[i + k]))
            i += length

    return reduce


reduce_sum, reduce_squares, reduce_max = map(_reducer, (accumulate, accumulate_square, highest))
