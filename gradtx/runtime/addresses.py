"""The caller's addresses: entering them in a frame's table, and a quick look for overlaps."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from operator import add, lt
from struct import Struct
from typing import Any

import numpy as np
from torch import Tensor

from gradtx_kernels.tensors import addressable

_FEW = 32  # Leaves for which a call into NumPy costs more than it saves.


def addresses_of(tensors: Sequence[Any]) -> list[int]:
    try:
        return list(map(Tensor.data_ptr, tensors))
    except TypeError:  # Kernels read a missing gradient as zeros.
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Row:
    """Some entries of the address table, which are written only when they change."""

    def __init__(self, entries: np.ndarray, alignment: int) -> None:
        self.entries, self.bytes = entries, entries.data.cast("B") if len(entries) else bytearray()
        self.pack = Struct(f"<{len(entries)}q").pack
        # The low bits of all the addresses are tested at once, as one long integer.
        self.misaligned = int.from_bytes(self.pack(*[alignment - 1] * len(entries)), "little")
        self.addresses: list[int] = []

    def enter(self, tensors: Sequence[Any]) -> bool:
        """False if a kernel cannot follow one of them."""
        if (addresses := addresses_of(tensors)) != self.addresses:
            packed = self.pack(*addresses)
            suspect = not all(addresses) or int.from_bytes(packed, "little") & self.misaligned
            if suspect and not all(addressable(x) for x in tensors if x is not None):
                return False
            self.bytes[:] = packed
            self.addresses = addresses
        return True


class Ranges:
    """The memory that some parameters take up, to hold their gradients' against."""

    def __init__(self, addresses: list[int], nbytes: list[int], gradient_bytes: list[int]) -> None:
        spans = sorted((at, at + n) for at, n in zip(addresses, nbytes, strict=True) if n)
        self.addresses, starts, ends = addresses, [at for at, _ in spans], [end for _, end in spans]
        self.meet = any(map(lt, starts[1:], ends))
        self.few = len(addresses) <= _FEW
        kind: Any = list if self.few else partial(np.array, dtype=np.int64)
        self.starts, self.ends, self.sizes = map(kind, ([*starts, 2**63 - 1], ends, gradient_bytes))

    def may_overlap(self, grads: Row) -> bool:
        """Whether the first parameter to end after a gradient's start starts before its end."""
        if self.few:
            found = map(bisect_right, repeat(self.ends), grads.addresses)
            starts = map(self.starts.__getitem__, found)
            ends = map(add, grads.addresses, self.sizes)
            return self.meet or any(map(lt, starts, ends))
        following = self.starts.take(self.ends.searchsorted(grads.entries, "right"))
        return self.meet or 1 in (following < grads.entries + self.sizes).tobytes()
