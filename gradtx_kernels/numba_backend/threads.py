"""Running a kernel on as many threads as torch uses.

Numba's own pools either abort in a forked worker or cannot take two callers, and any second pool
has to fight torch's idle threads, which spin. So kernels borrow torch's OpenMP threads.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.dispatch import forked
from gradtx_kernels.internals import TORCH_LIBRARY

_PER_THREAD = 1 << 16  # The fewest elements that are worth waking a thread for.
_UNTYPED = ctypes.CFUNCTYPE(None)

try:
    _parallel: Any = ctypes.CDLL(TORCH_LIBRARY).GOMP_parallel
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
except (OSError, AttributeError):
    _parallel = None


class Call:
    """A launch. The kernel gets [counter, tasks, the frame's address, *the tables' addresses].

    The first table has a row for each task, and threads claim tasks until none is left.
    """

    def __init__(self, kernel: Any, elements: int, frame: Frame, *tables: np.ndarray) -> None:
        words = [0, len(tables[0]), int(frame.head[0]), *(table.ctypes.data for table in tables)]
        self.args = (ctypes.c_int64 * len(words))(*words)
        self.owners: Any = (frame, kernel), tables  # Addresses alone would not keep them alive.
        self.address = kernel.address
        # With declared argument types, ctypes would take longer to call than a small kernel to run.
        self.alone = partial(_UNTYPED(kernel.address), ctypes.byref(self.args))
        self.counter = memoryview(self.args).cast("B").cast("q")
        self.most = min(elements // _PER_THREAD, len(tables[0]))  # The most threads worth using.

    def __call__(self) -> None:
        self.counter[0] = 0
        if self.most < 2 or (threads := min(torch.get_num_threads(), self.most)) < 2:
            self.alone()
        elif _parallel and not forked():
            _parallel(self.address, self.args, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:  # Leaving it waits, also on an interrupt.
                list(pool.map(lambda _: self.alone(), range(threads)))


def is_atomic(launch: Launch) -> bool:
    """Python handles signals only between native calls, and a small launch is a single one."""
    return isinstance(launch, Call) and launch.most < 2
