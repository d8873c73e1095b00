"""Mapping elements to the entries of a summary, one stretch of the innermost dim at a time."""

from typing import Any

from numba import njit

from gradtx_kernels.numba_backend.prelude import accumulate_square, float64, inf

_compiled = njit(error_model="numpy")


@_compiled
def stretch(shape: Any, dims: int, position: int, most: int) -> tuple[int, int]:
    """The entry of a position, and how many elements from there on differ only in the last dim."""
    rest, along = position // shape[3], position % shape[3]
    entry = shape[1] + along * shape[4]
    for d in range(1, dims):
        entry += rest % shape[3 + 2 * d] * shape[4 + 2 * d]
        rest //= shape[3 + 2 * d]
    return entry, min(most, shape[3] - along)


@_compiled
def expanded(
    values: Any, zeros: Any, summary: Any, shape: Any, dims: int, start: int, n: int
) -> Any:
    """Fill `values` with the summary's entry for each of `n` elements, and return it.

    A leaf without the summary gets `zeros` instead.
    """
    if not shape[2]:
        return zeros
    i, step = 0, shape[4]
    while i < n:
        entry, length = stretch(shape, dims, shape[0] + start + i, n - i)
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
    return values


@_compiled
def squares(values: Any, first: int, last: int, lanes: Any, tiny: float) -> float:
    """The sum of the squares of some values, redone in float64 if it is out of range.

    `lanes` is a zero of the values' type.
    """
    for i in range(first, last):
        lanes = accumulate_square(lanes, values[i])
    if tiny < lanes < inf:
        return float64(lanes)
    total = 0.0
    for i in range(first, last):
        total = accumulate_square(total, float64(values[i]))
    return total
