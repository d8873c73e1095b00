"""Compiling Numba kernels through the disk cache, and running them on several threads."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from gradtx_kernels import cache as source_cache

BLOCK = 1 << 16
_PER_THREAD = 1 << 17  # Elements that repay waking a thread.


@cache
def _fingerprint() -> str:
    """Numba's cache does not notice a change in the helpers that a kernel calls."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def build(source: str, signature: str) -> Callable[..., None]:
    """Compile the function `kernel` of `source`."""
    header = f"# {_fingerprint()}\nfrom gradtx_kernels.numba_backend.prelude import *\n"
    module = source_cache.load(header + source)
    options = {"nogil": True, "error_model": "numpy"}
    with source_cache.lock:
        try:
            return numba.njit(signature, cache=True, **options)(module.kernel)
        except Exception:  # A damaged cache fails in many ways. A real error comes again below.
            for file in (Path(str(module.__file__)).parent / "__pycache__").glob(
                f"{module.__name__}.*.nb[ic]"
            ):
                with suppress(OSError):
                    file.unlink()
            return numba.njit(signature, **options)(module.kernel)


# Numba's own thread pools either abort in a forked worker or cannot take two callers.
@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gradtx")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def launch(kernel: Callable[..., None], elements: int, owners: Any, *args: np.ndarray) -> None:
    """Let threads claim blocks until none is left. `owners` hold the memory that they reach."""
    counter = np.zeros(1, dtype=np.int64)

    def work(_alive: Any) -> None:  # An interrupted caller must not free what a thread still uses.
        kernel(counter, *args)

    helpers = []
    with suppress(RuntimeError):  # No threads start at interpreter exit; the caller does it all.
        for _ in range(min(torch.get_num_threads(), elements // _PER_THREAD) - 1):
            helpers.append(_pool().submit(work, owners))
    try:
        work(owners)
    finally:
        if running := [helper for helper in helpers if not helper.cancel()]:
            wait(running)
    for helper in running:
        helper.result()
