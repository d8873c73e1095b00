"""Buffers for exchanges, kept from step to step."""

import threading
import weakref

import torch
from torch import Tensor

from gradtx_kernels.memory import empty

_WORTHWHILE = 1 << 20  # Bytes.


class BufferPool:
    """Reuses large CPU buffers, as page faults on fresh memory cost more than sending it.

    GPUs need no pool, as torch's allocator caches their memory.
    """

    def __init__(self) -> None:
        self._free: dict[int, Tensor] = {}
        self._lock = threading.Lock()

    def take(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A flat tensor, whose memory returns to the pool when nothing refers to it any more."""
        size = length * dtype.itemsize
        if device.type != "cpu" or size < _WORTHWHILE:
            return empty(length, dtype, device)
        with self._lock:
            fitting = [b for b in list(self._free.values()) if size <= len(b) <= 2 * size]
            block = min(fitting, key=len) if fitting else empty(size, torch.uint8, device)
            self._free.pop(id(block), None)
        lease = block.numpy()[:size]
        weakref.finalize(lease, self._free.__setitem__, id(block), block)
        return torch.from_numpy(lease).view(dtype)
