"""Running a kernel on as many threads as torch uses.

Numba's own pools either abort in a forked worker or cannot take two callers, and any second pool
has to fight torch's idle threads, which spin. So kernels borrow torch's OpenMP threads.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gradtx_kernels.dispatch import forked
from gradtx_kernels.internals import TORCH_LIBRARY

_PER_THREAD = 1 << 16  # Elements that repay waking a thread.

try:
    _parallel: Any = ctypes.CDLL(TORCH_LIBRARY).GOMP_parallel
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
except (OSError, AttributeError):
    _parallel = None


def launch(kernel: Any, elements: int, tasks: int, *arrays: np.ndarray) -> None:
    """Threads claim tasks until none is left. The kernel gets [counter, tasks, *addresses]."""
    args = np.array([0, tasks, *(array.ctypes.data for array in arrays)], dtype=np.int64)
    pointer = args.ctypes.data_as(ctypes.POINTER(ctypes.c_int64))
    threads = min(torch.get_num_threads(), elements // _PER_THREAD)
    if threads < 2:
        kernel.ctypes(pointer)
    elif _parallel and not forked():
        _parallel(kernel.address, pointer, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:  # Leaving it waits, also on an interrupt.
            list(pool.map(kernel.ctypes, [pointer] * threads))
