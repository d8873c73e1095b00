"""The caller's addresses: entering them in a frame's table, and a quick look for overlaps."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_, lt
from struct import Struct
from typing import Any

import numpy as np
from torch import Tensor

from gradtx_kernels.tensors import addressable

Sizes = tuple[list[int], list[int]]
_FEW = 16  # Up to this many leaves, a call into NumPy costs more than it saves.
_address = Tensor.data_ptr


def addresses_of(tensors: Sequence[Any]) -> list[int]:
    """The tensors' addresses. None gets the address 0, for which kernels read zeros."""
    return [0 if tensor is None else _address(tensor) for tensor in tensors]


class Table:
    """The entries of the address table that hold the state, the gradients and the parameters."""

    def __init__(
        self, entries: np.ndarray, alignment: int, first: int, nbytes: Sizes | None
    ) -> None:
        """`first` is the entry of the first gradient.

        `nbytes` has the gradients' and the parameters' sizes, or is None unless the step overwrites
        the parameters.
        """
        self.bytes, self.pack = entries.data.cast("B"), Struct(f"<{len(entries)}q").pack
        # The low bits of all the addresses are tested at once, as one long integer.
        self.misaligned = int.from_bytes(self.pack(*[alignment - 1] * len(entries)), "little")
        self.nbytes, self.end = nbytes, first + len(nbytes[0] if nbytes else ())
        self.first, self.gradients = first, entries[first : self.end]
        self.ranges = Ranges([], [], [])

    def enter(self, tensors: Sequence[Any], missing: bool, on_overlap: Callable[[], None]) -> bool:
        """Write the tensors' addresses, and return False if a kernel cannot follow one of them."""
        try:
            addresses = addresses_of(tensors) if missing else list(map(_address, tensors))
        except TypeError:  # A gradient that backward has yet to make, or has freed.
            addresses = addresses_of(tensors)
        self.bytes[:] = packed = self.pack(*addresses)
        nulls = not all(addresses) and addresses.count(0) > sum(map(is_, tensors, repeat(None)))
        suspect = nulls or int.from_bytes(packed, "little") & self.misaligned
        if suspect and not all(addressable(x) for x in tensors if x is not None):
            return False
        if self.nbytes:
            if (own := addresses[self.end :]) != self.ranges.addresses:
                self.ranges = Ranges(own, self.nbytes[1], self.nbytes[0])
            if self.ranges.may_overlap(addresses[self.first : self.end], self.gradients):
                on_overlap()
        return True


class Ranges:
    """The parameters' address ranges, sorted for a quick test of overlap with the gradients."""

    def __init__(self, addresses: list[int], nbytes: list[int], gradient_bytes: list[int]) -> None:
        spans = sorted((at, at + n) for at, n in zip(addresses, nbytes, strict=True) if n)
        self.addresses, starts, ends = addresses, [at for at, _ in spans], [end for _, end in spans]
        self.meet = any(map(lt, starts[1:], ends))
        self.few = len(addresses) <= _FEW
        kind: Any = list if self.few else np.array
        self.starts, self.ends, self.sizes = map(kind, ([*starts, 2**63 - 1], ends, gradient_bytes))

    def may_overlap(self, grads: list[int], entries: np.ndarray) -> bool:
        """Whether a parameter overlaps another, or one of the gradients at these addresses.

        Of each gradient it asks if the first parameter to end after its start starts before its
        end.
        """
        if self.few:
            starts, ends = self.starts, self.ends
            for at, size in zip(grads, self.sizes):  # noqa: B905  # A keyword slows the call.
                if starts[bisect_right(ends, at)] < at + size:
                    return True
            return self.meet
        following = self.starts[self.ends.searchsorted(entries, "right")]
        return self.meet or 1 in (following < entries + self.sizes).tobytes()  # `any` is slower.
