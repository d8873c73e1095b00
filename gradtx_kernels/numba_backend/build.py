"""Compiling Numba kernels through the disk cache."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from gradtx_kernels import cache as source_cache


@cache
def _fingerprint() -> str:
    """A hash of this back end's source, as Numba's cache misses changes in a kernel's helpers."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def build(source: str) -> Any:
    """Compile the function `kernel` of `source`, as a C function of one pointer."""
    header = f"# {_fingerprint()}\nfrom gradtx_kernels.numba_backend.prelude import *\n"
    module = source_cache.load(header + source)
    signature, options = "void(CPointer(int64))", {"error_model": "numpy"}
    with source_cache.lock:
        try:
            stem = Path(FunctionCache(module.kernel).cache_path) / module.__name__
            _remove(file for file in _files(stem, "nbc") if not _is_intact(file))
            kernel = numba.cfunc(signature, cache=True, **options)(module.kernel)
        # A damaged cache fails in many ways. A real error is raised again by the uncached compile.
        except Exception:
            with suppress(OSError):
                stem = Path(str(module.__file__)).parent / "__pycache__" / module.__name__
                _remove(_files(stem, "nb[ic]"))
            return numba.cfunc(signature, **options)(module.kernel)
        with suppress(OSError):
            for file in (file for file in _files(stem, "nbc") if not _seal(file).exists()):
                _seal(file).write_bytes(_digest(file))
        return kernel


def _files(stem: Path, suffix: str) -> list[Path]:
    return list(stem.parent.glob(f"{stem.name}.*.{suffix}"))


def _seal(file: Path) -> Path:
    return file.with_suffix(".sha256")


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def _is_intact(file: Path) -> bool:
    """Whether cached machine code matches the hash beside it. Numba runs whatever it finds."""
    return _seal(file).exists() and _seal(file).read_bytes() == _digest(file)


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
        _seal(file).unlink(missing_ok=True)
