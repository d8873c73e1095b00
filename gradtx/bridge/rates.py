"""Groups whose `lr` is a tensor on the parameters' device, where a step reads it.

So the host does not wait, and a CUDA graph follows what a scheduler writes into the tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradtx_kernels.memory import upload

Shares = Mapping[int, np.ndarray]  # By input of the chain: each leaf's rate over its group's.


class TensorRates:
    """The groups' `lr` tensors, and how each leaf's rate is computed from them."""

    def __init__(self, tensors: Mapping[int, Tensor], shares: Mapping[int, Shares]) -> None:
        """`tensors` and `shares` are both keyed by the group's index."""
        self.tensors, self._shares = tensors, shares
        self._on_device = {
            (group, at): upload(share, tensors[group].device)
            for group in tensors
            for at, share in shares[group].items()
        }
        self._others: dict[int, tuple[np.ndarray, Tensor]] = {}  # The rates of the other groups.

    def inputs(self, numbers: Sequence[Any]) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for (group, at), share in self._on_device.items():
            rest = found[at] if at in found else self._rest(at, numbers[at], share)
            found[at] = rest.addcmul(share, self.tensors[group].detach())
        return found

    def _rest(self, at: int, rates: np.ndarray, like: Tensor) -> Tensor:
        taken = sum(own[at] != 0 for own in self._shares.values() if at in own)
        rates = np.where(taken, 0.0, rates)
        if at not in self._others or not np.array_equal(rates, self._others[at][0]):
            self._others[at] = rates, upload(rates, like.device)
        return self._others[at][1]
