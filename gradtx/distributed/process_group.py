"""A process group, and the exchanges that steps make over one.

Each takes a list of tensors, keeps several of them in flight, and returns when all are done (on
NCCL: when the current stream is ordered after them).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.distributed.buffer_pool import BufferPool

IN_FLIGHT = 4
BULKY = 1 << 18  # Bytes from which bandwidth counts for more than latency.
_known: WeakValueDictionary[str, ProcessGroup] = WeakValueDictionary()
_AVAILABLE = dist.is_available()


def has_peers() -> bool:
    return _AVAILABLE and dist.is_initialized() and dist.get_world_size() > 1


class ProcessGroup:
    """One of torch's process groups (`handle`), with the collectives that gradtx uses."""

    def __init__(self, handle: Any) -> None:
        self.handle, self.size, self.rank = handle, handle.size(), handle.rank()
        self.ranks = dist.get_process_group_ranks(handle)
        self.key = f"{handle.group_name}@{id(handle)}"
        pairs = (pair.split(":") for pair in dist.get_backend_config(handle).split(","))
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.buffers = BufferPool()
        self.backends = dict(pairs)

    def __repr__(self) -> str:
        return f"ProcessGroup({self.key})"

    @staticmethod
    def of(handle: Any) -> ProcessGroup | None:
        """The shared wrapper of `handle`, or None for a single rank, which exchanges nothing."""
        if handle.size() == 1:
            return None
        group = ProcessGroup(handle)
        return _known.setdefault(group.key, group)

    def spells_out(self, device: torch.device, nbytes: int) -> bool:
        """Whether to replace a collective with sends and receives.

        For large messages those are faster than gloo's collectives, except for all-reduce.
        """
        return device.type == "cpu" and self.backends.get("cpu") == "gloo" and nbytes >= BULKY

    def broadcast(self, tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
        """Broadcast each tensor in place from its owner."""
        self._exchange("broadcast", [], list(tensors), owners)

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sum in place."""
        return self._at_once("all_reduce", tensors)

    def reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This rank's slice of the sum of each flat tensor."""
        return self._at_once("reduce_scatter", tensors)

    def all_gather(self, slices: Sequence[Tensor]) -> list[Tensor]:
        """All ranks' flat slices, end to end."""
        return self._at_once("all_gather", slices)

    def begin(self, kind: str, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], Any]]:
        """Start an "all_reduce", "reduce_scatter" or "all_gather".

        Returns its result tensors, and a function that waits until they are filled.
        """
        sources, targets = [], list(tensors)
        if kind != "all_reduce":
            grow, shrink = (self.size, 1) if kind == "all_gather" else (1, self.size)
            sources = targets
            targets = [
                self.buffers.take(len(t) * grow // shrink, t.dtype, t.device) for t in sources
            ]
        exchange = _in_flight(self, kind, sources, targets, [])
        next(exchange)
        return targets, partial(list, exchange)

    def _at_once(self, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        results, wait = self.begin(kind, tensors)
        wait()
        return results

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its part of a flat tensor. Returns theirs, end to end."""
        result = flat.new_empty(sum(received))
        self._exchange("all_to_all", [flat], [result], [*sent, *received])
        return result

    def swap(self, tensors: Sequence[Tensor], peers: Sequence[int]) -> list[Tensor]:
        """Send each tensor to its peer, and receive that peer's."""
        return self._exchange("swap", list(tensors), [torch.empty_like(t) for t in tensors], peers)

    def _exchange(
        self, kind: str, sources: list[Tensor], targets: list[Tensor], peers: Sequence[int] = ()
    ) -> list[Tensor]:
        list(_in_flight(self, kind, sources, targets, list(peers)))
        return targets


Pending = tuple[list[Any], Callable[[], Any]]  # Work to wait for, and what to do after it.
Messages = Iterable[tuple[Tensor, int]]  # Each with its peer.


def _in_flight(
    group: ProcessGroup, kind: str, sources: list[Tensor], targets: list[Tensor], peers: list[int]
) -> Iterator[None]:
    """Run an exchange, as a generator that yields once, when all of it has been started."""
    sent, received = ([_carried(group, t, kind) for t in tensors] for tensors in (sources, targets))
    flight: deque[Pending] = deque()
    try:
        for pending in _STARTERS[kind](group, sent, received, peers):
            flight.append(pending)
            if len(flight) >= IN_FLIGHT:
                _finish(flight.popleft())
        yield
        while flight:
            _finish(flight.popleft())
    except RuntimeError as error:
        error.args = (
            f"gradtx's {kind} failed on rank {group.ranks[group.rank]}. Most likely another rank "
            f"has died, raised or left out this call; see its log. The back end said: {error}",
        )
        raise
    for target, result in zip(targets, received, strict=True):
        if not target.is_meta and result.device != target.device:
            target.copy_(result.view(torch.uint8).view(target.dtype).view(target.shape))


def _carried(group: ProcessGroup, tensor: Tensor, kind: str) -> Tensor:
    """The tensor as the back end can take it: flat, real, and on one of the group's devices."""
    if tensor.device.type not in group.backends and not tensor.is_meta:
        tensor = tensor.to(next(iter(group.backends)))
    if kind == "swap" and group.backends.get(tensor.device.type) == "gloo":
        tensor = tensor.cpu()  # gloo can send only from the CPU.
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def _finish(pending: Pending) -> None:
    works, then = pending
    for work in works:
        work.wait()
    then()


def _nothing() -> None:
    pass


def _all_reduce(
    group: ProcessGroup, _: list[Tensor], targets: list[Tensor], __: Any
) -> Iterator[Pending]:
    # The longest first, so that it does not travel alone at the end. Every rank sorts alike.
    for tensor in sorted(targets, key=len, reverse=True):
        yield [dist.all_reduce(tensor, group=group.handle, async_op=True)], _nothing


def _reduce_scatter(
    group: ProcessGroup, sources: list[Tensor], targets: list[Tensor], _: Any
) -> Iterator[Pending]:
    for source, target in zip(sources, targets, strict=True):
        if group.spells_out(source.device, source.nbytes):
            parts, peers = source.view(group.size, len(target)), group.peers
            more = [group.buffers.take(len(target), target.dtype, target.device) for _ in peers[1:]]
            ((works, _),) = _swap(group, [parts[peer] for peer in peers], [target, *more], peers)
            yield works, partial(reduce, Tensor.add_, [target, *more, parts[group.rank]])
        else:
            work = _reduce_scatter_single(target, source, group=group.handle, async_op=True)
            yield [work], _nothing


def _all_gather(
    group: ProcessGroup, sources: list[Tensor], targets: list[Tensor], _: Any
) -> Iterator[Pending]:
    for source, target in zip(sources, targets, strict=True):
        if group.spells_out(source.device, source.nbytes):
            parts = target.view(group.size, len(source))
            parts[group.rank] = source
            yield from _broadcast(group, [], list(parts), list(range(group.size)))
        else:
            yield [_all_gather_single(target, source, group=group.handle, async_op=True)], _nothing


def _broadcast(
    group: ProcessGroup, _: Any, targets: list[Tensor], owners: list[int]
) -> Iterator[Pending]:
    pairs = list(zip(targets, owners, strict=True))
    if targets and group.spells_out(targets[0].device, sum(t.nbytes for t in targets)):
        sent = [(t, peer) for t, owner in pairs if owner == group.rank for peer in group.peers]
        yield _post(group, sent, [pair for pair in pairs if pair[1] != group.rank])
        return
    for tensor, owner in pairs:
        yield [dist.broadcast(tensor, group.ranks[owner], group.handle, async_op=True)], _nothing


def _all_to_all(
    group: ProcessGroup, sources: list[Tensor], targets: list[Tensor], lengths: list[int]
) -> Iterator[Pending]:
    (source,), (target,) = sources, targets
    parts = (len(source) + len(target)) // (sum(lengths) or 1)  # A complex number travels as two.
    lengths = [n * parts for n in lengths]
    sent, received = lengths[: group.size], lengths[group.size :]
    work = dist.all_to_all_single(target, source, received, sent, group.handle, async_op=True)
    yield [work], _nothing


def _swap(
    group: ProcessGroup, sources: list[Tensor], targets: list[Tensor], peers: list[int]
) -> Iterator[Pending]:
    yield _post(group, zip(sources, peers, strict=True), zip(targets, peers, strict=True))


def _post(group: ProcessGroup, sent: Messages, received: Messages) -> Pending:
    """Start receives and then sends, since gloo sends nothing until the peer is ready for it."""
    operations = [
        dist.P2POp(operation, tensor, group.ranks[peer], group.handle)
        for operation, messages in ((dist.irecv, received), (dist.isend, sent))
        for tensor, peer in messages
    ]
    return dist.batch_isend_irecv(operations), _nothing


# Newer releases of torch rename these two, and warn about the old names.
def _reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


def _all_gather_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


_STARTERS = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "swap": _swap,
    "broadcast": _broadcast,
}
