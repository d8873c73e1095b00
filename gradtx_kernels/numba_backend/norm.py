"""The norm of one run of memory, in Numba. `widen` turns a stored element into a float."""

from typing import Any

import numpy as np
from numba import njit

from gradtx_kernels.numba_backend.prelude import from_bits, to_bits

_RUN = 1024  # Short enough for float32 lanes to hold a relative 1e-6.
_options: dict[str, Any] = {"error_model": "numpy", "forceinline": True}


def measurer(widen: Any, lanes: Any) -> Any:
    """A function `(values, n, ord) -> (norm, nans, infs)` that sums in the type `lanes`."""
    tiny = 1e-25 if lanes is np.float32 else 1e-280

    @njit(fastmath={"reassoc", "contract"}, **_options)
    def powers(values: Any, start: int, stop: int, squares: bool) -> float:
        total = lanes(0)
        if squares:
            for i in range(start, stop):
                x = lanes(widen(values[i]))
                total += x * x
        else:
            for i in range(start, stop):
                total += abs(lanes(widen(values[i])))
        return total

    @njit(**_options)
    def careful(values: Any, n: int, ord: float) -> tuple[float, int, int]:
        nans = infs = top = 0
        for i in range(n):
            x = abs(np.float64(widen(values[i])))
            nans += x != x
            infs += x == np.inf
            # Magnitudes order as their bits do, and an integer maximum vectorises.
            top = max(top, to_bits(x))
        peak = from_bits(top)
        if nans or infs or peak == 0 or ord == np.inf:
            return peak, nans, infs
        total = 0.0
        for i in range(n):
            x = abs(np.float64(widen(values[i]))) / peak
            total += x * x if ord == 2 else x**ord
        return peak * total ** (1 / ord), 0, 0

    @njit(**_options)
    def measure(values: Any, n: int, ord: float) -> tuple[float, int, int]:
        if ord == 1 or ord == 2:
            total = 0.0
            for start in range(0, n, _RUN):
                total += powers(values, start, min(start + _RUN, n), ord == 2)
            if tiny < total < np.inf:
                return (np.sqrt(total) if ord == 2 else total), 0, 0
        return careful(values, n, ord)

    return measure
