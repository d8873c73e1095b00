"""Running a kernel on as many threads as torch uses.

Numba's own pools either abort in a forked worker or cannot take two callers, and any second pool
has to fight torch's idle threads, which spin. So kernels borrow torch's OpenMP threads.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gradtx_kernels.backend import Frame, Launch
from gradtx_kernels.dispatch import forked
from gradtx_kernels.internals import TORCH_LIBRARY

_PER_THREAD = 1 << 16  # Elements that repay waking a thread.

try:
    _parallel: Any = ctypes.CDLL(TORCH_LIBRARY).GOMP_parallel
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
except (OSError, AttributeError):
    _parallel = None


def prepare(kernel: Any, elements: int, frame: Frame, *tables: np.ndarray) -> Launch:
    """The kernel gets [counter, tasks, the frame's address, *the tables' addresses].

    The first table has a row for each task, and threads claim tasks until none is left.
    """
    words = [0, len(tables[0]), int(frame.head[0]), *(table.ctypes.data for table in tables)]
    args: Any = (ctypes.c_int64 * len(words))(*words)
    args.owners = frame, tables  # Addresses alone would not keep them alive.
    call, most = kernel.ctypes, min(elements // _PER_THREAD, len(tables[0]))

    def launch() -> None:
        args[0] = 0
        if most < 2 or (threads := min(torch.get_num_threads(), most)) < 2:
            call(args)
        elif _parallel and not forked():
            _parallel(kernel.address, args, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:  # Leaving it waits, also on an interrupt.
                list(pool.map(call, [args] * threads))

    return launch
