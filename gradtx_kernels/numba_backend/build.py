"""Compiling Numba kernels through the disk cache."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from gradtx_kernels import cache as source_cache


@cache
def _fingerprint() -> str:
    """Numba's cache does not notice a change in the helpers that a kernel calls."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def build(source: str) -> Any:
    """Compile the function `kernel` of `source`, as a C function of one pointer."""
    header = f"# {_fingerprint()}\nfrom gradtx_kernels.numba_backend.prelude import *\n"
    module = source_cache.load(header + source)
    signature, options = "void(CPointer(int64))", {"error_model": "numpy"}
    with source_cache.lock:
        try:
            return numba.cfunc(signature, cache=True, **options)(module.kernel)
        except Exception:  # A damaged cache fails in many ways. A real error comes again below.
            for file in (Path(str(module.__file__)).parent / "__pycache__").glob(
                f"{module.__name__}.*.nb[ic]"
            ):
                with suppress(OSError):
                    file.unlink()
            return numba.cfunc(signature, **options)(module.kernel)
