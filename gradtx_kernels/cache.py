"""Generated source as modules. Triton and Numba both need it in a file."""

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

lock = threading.RLock()  # Neither compiler promises to be safe from two threads.


def load(source: str) -> ModuleType:
    """Run `source` as a module whose file is in the cache, named by its hash.

    The code comes from memory, so a damaged or foreign file is never run.
    """
    name = "gradtx_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:32]
    with lock:
        if name not in sys.modules:
            try:
                path = _store(_directory() / f"{name}.py", source)
            except (OSError, RuntimeError):  # Read-only, full, or no home directory.
                path = _store(_scratch() / f"{name}.py", source)
            module = ModuleType(name)
            module.__file__ = str(path)
            exec(compile(source, path, "exec"), module.__dict__)
            sys.modules[name] = module
        return sys.modules[name]


def _directory() -> Path:
    if chosen := os.environ.get("GRADTX_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradtx"


@cache
def _scratch() -> Path:
    path, owner = Path(tempfile.mkdtemp(prefix="gradtx-")), os.getpid()
    # A forked worker that exits must not delete its parent's folder.
    atexit.register(lambda: shutil.rmtree(path, True) if os.getpid() == owner else None)
    return path


def _store(path: Path, source: str) -> Path:
    if not path.is_file() or path.read_bytes() != source.encode():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renaming is atomic, so ranks that start together never see half a file.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", delete=False) as draft:
            draft.write(source.encode())
        os.replace(draft.name, path)
    return path
