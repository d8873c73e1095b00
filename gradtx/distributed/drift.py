"""Noticing data ranks that have drifted apart, from numbers that ride along with their weights."""

import gc
import weakref
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradtx.distributed.process_group import ProcessGroup, has_peers
from gradtx.distributed.topology import Topology
from gradtx_kernels.mailbox import Mailbox

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 16_777_213  # So that float32 holds a fingerprint.


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """A positive number that changes with the tensors' bits. It does not wait for the device."""
    total = torch.zeros((), dtype=torch.int64, device=tensors[0].device)
    for tensor in (tensor.detach() for tensor in tensors if tensor.numel()):
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        bits = values.view(_INTEGERS[values.itemsize])
        # A narrow sum needs no copy, but it wraps round to 0 for many a constant tensor.
        for part in bits.sum(dtype=bits.dtype), bits.amax():
            total = (total * 31 + part.to(total.device)) % _PRIME
    return total + 1


class Replicas:
    """The DDP wrappers of some parameters, which an optimizer is seldom given."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replicas, ()

    def unsynchronised(self, params: Iterable[Tensor]) -> bool:
        """Whether the last forward was under `no_sync`."""
        return any(not wrapper.require_forward_param_sync for wrapper in self._of(params))

    def may_average(self, params: Iterable[Tensor], topology: Topology) -> bool:
        """Whether DDP, or anything else that gradtx does not know of, needs to see `.grad`."""
        return has_peers() and (not topology.process_group or bool(self._of(params)))

    def _of(self, params: Iterable[Tensor]) -> Collection[DistributedDataParallel]:
        """The first call searches for them."""
        if self._wrappers is None:
            held, objects = set(map(id, params)), gc.get_objects() if has_peers() else []
            wrappers = (x for x in objects if issubclass(type(x), DistributedDataParallel))
            self._wrappers = weakref.WeakSet(
                x for x in wrappers if not held.isdisjoint(map(id, x.parameters()))
            )
        return self._wrappers


class DriftCheck:
    """An all-reduce of a row that starts with each rank's flush flag, then each's fingerprint."""

    def __init__(self, ranks: ProcessGroup) -> None:
        self.ranks, self.mailbox = ranks, Mailbox()

    def __call__(self, row: Tensor) -> None:
        ranks, size = self.ranks, self.ranks.size
        ranks.all_reduce([row])
        heard = self.mailbox.exchange(row, 2 * size) or []
        early = [rank for rank, flag in zip(ranks.ranks, heard[:size], strict=False) if flag]
        if 0 < len(early) < size:
            raise RuntimeError(
                f"only the ranks {early} closed this window with flush=True, so they are no longer "
                "in step with the others; pass it on all ranks in the same call"
            )
        prints = {x: rank for rank, x in zip(ranks.ranks, heard[size:], strict=False) if x}
        if len(prints) > 1:
            a, b, *_ = sorted(prints.values())
            raise RuntimeError(
                f"the data ranks {a} and {b} hold different parameters; seed or load them alike, "
                "or broadcast rank 0's before the first step"
            )
