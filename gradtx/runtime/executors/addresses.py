"""The caller's addresses: entering them in a frame's table, and a quick look for overlaps."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import repeat
from operator import is_, lt
from struct import Struct
from typing import Any

import numpy as np
from torch import Tensor

from gradtx_kernels.tensors import addressable

_FEW = 16  # Up to this many leaves, a call into NumPy costs more than it saves.
_address = Tensor.data_ptr


def addresses_of(tensors: Sequence[Any], missing: bool = False) -> list[int]:
    """The tensors' addresses. None gets the address 0, for which kernels read zeros.

    `missing` says that some are known to be None, which saves finding that out.
    """
    if not missing:
        try:
            return [*map(_address, tensors)]
        except TypeError:  # Such as a gradient that backward has yet to make, or has freed.
            pass
    return [0 if tensor is None else _address(tensor) for tensor in tensors]


class Table:
    """The entries of the address table that hold the state, the gradients and the parameters."""

    def __init__(self, entries: np.ndarray, alignment: int) -> None:
        self.bytes, self.pack = entries.data.cast("B"), Struct(f"<{len(entries)}q").pack
        # The low bits of all the addresses are tested at once, as one long integer.
        self.misaligned = int.from_bytes(self.pack(*[alignment - 1] * len(entries)), "little")

    def enter(self, tensors: Sequence[Any], missing: bool) -> list[int] | None:
        """Write the tensors' addresses and return them, or None if a kernel cannot follow one."""
        addresses = addresses_of(tensors, missing)
        self.bytes[:] = packed = self.pack(*addresses)
        if (
            (not all(addresses) and addresses.count(0) > sum(map(is_, tensors, repeat(None))))
            or (self.misaligned and int.from_bytes(packed, "little") & self.misaligned)
        ) and not all(addressable(x) for x in tensors if x is not None):
            return None
        return addresses


class Overlaps:
    """A quick test of whether a parameter shares memory with another, or with a gradient."""

    def __init__(self, table: np.ndarray, first: int, grads: list[int], params: list[int]) -> None:
        """From the table's entry `first` come the gradients and the parameters, of these bytes."""
        self.of_grads = slice(first, end := first + len(grads))
        self.of_params, self.entries = slice(end, None), table[self.of_grads]
        self.few, self.nbytes = len(params) <= _FEW, params
        self.sizes: Any = grads if self.few else np.array(grads)
        self._sort([0] * len(params))

    def _sort(self, params: list[int]) -> None:
        spans = sorted((at, at + n) for at, n in zip(params, self.nbytes, strict=True) if n)
        starts, ends = [*(at for at, _ in spans), 2**63 - 1], [end for _, end in spans]
        kind: Any = list if self.few else np.array
        self.meet = any(map(lt, starts[1:], ends))
        self.starts, self.ends, self.params = kind(starts), kind(ends), params

    def may_hold(self, addresses: list[int]) -> bool:
        """Whether the first parameter to end after a gradient's start starts before its end."""
        if addresses[self.of_params] != self.params:
            self._sort(addresses[self.of_params])
        starts, ends = self.starts, self.ends
        if self.few:
            # `strict=` would slow the call.
            for at, size in zip(addresses[self.of_grads], self.sizes):  # noqa: B905
                if starts[bisect_right(ends, at)] < at + size:
                    return True
            return self.meet
        following = starts[ends.searchsorted(self.entries, "right")]
        return self.meet or 1 in (following < self.entries + self.sizes).tobytes()  # `any` is slow.
