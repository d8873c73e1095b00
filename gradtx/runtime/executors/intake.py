"""Taking one call's gradients as backward makes them. An ordinary call then does the rest."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.program import Buffer
from gradtx.core.plan import Plan
from gradtx.distributed.process_group import IN_FLIGHT
from gradtx.runtime.executors.allocation import maker
from gradtx.runtime.executors.execution import Execution
from gradtx.runtime.executors.replay import Replay
from gradtx.runtime.executors.routes import Bucket, Parcel, Routes
from gradtx.runtime.interrupts import uninterrupted
from gradtx_kernels.tensors import PLAIN, addressable, arranged


class Intake:
    """Runs the start of a program on each gradient as backward makes it.

    `turns` gives each leaf's place in the order of arrival, from 0, or None if no gradient comes.
    """

    def __init__(self, replay: Replay, run: Execution, turns: Sequence[int | None]) -> None:
        assert replay.routes
        self.replay, self.run, self.layout, self.turns = replay, run, replay.layout, turns
        self.routes: Routes = replay.routes
        # Only the gradients that the rest of the call reads are kept.
        self.grads: list[Tensor | None] = [None] * len(turns)
        self.buffers: dict[Buffer, Any] = defaultdict(dict)  # Each buffer's tensors, by chunk.
        # For each parcel that has not been launched, the gradients that have come.
        self._open: dict[Parcel, dict[int, Tensor]] = {
            x: {} for x in self.routes.parcel_of.values()
        }
        parts: list[Bucket | Parcel] = [*self.routes.buckets, *self._open]
        self._awaited = {x: {i for i in x.leaves if turns[i] is not None} for x in parts}
        self._unsent: deque[Bucket] = deque()
        self._flight: deque[tuple[Bucket, Callable[[], Any]]] = deque()
        self._elsewhere: list[tuple[int, Tensor]] = []
        self._stream = replay.linked.backend.stream(self.layout.home)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """The block in which to call `take`. Gradients missing at its end count as zeros."""
        try:
            with torch.no_grad():
                self.replay.upload()
                for action in self.routes.first:
                    action()
                self._unsent += _in_agreed_order(self.run.plan, self.routes.buckets, self.turns)
            yield
            with torch.no_grad():
                self._finish()
        except BaseException:
            # Wait for sends in flight, or the next step would receive them as its own.
            for _, wait in self._flight:
                with suppress(RuntimeError):
                    wait()
            raise

    def take(self, i: int, grad: Tensor) -> None:
        if self.replay.linked.backend.stream(self.layout.home) != self._stream:
            # It was made on another CUDA stream, so it is added after backward ends.
            return self._elsewhere.append((i, grad))
        self._add(i, grad)
        while self.layout.overlaps and self._unsent and not self._awaited[self._unsent[0]]:
            self._send(self._unsent.popleft())

    def _finish(self) -> None:
        while self._elsewhere:
            self._add(*self._elsewhere.pop())
        while self._unsent:
            self._send(self._unsent.popleft())
        for parcel in list(self._open):
            self._launch(parcel)
        while self._flight:
            self._land()
        self.buffers = {b: [x[n] for n in sorted(x)] for b, x in self.buffers.items() if x}

    def resumed(self, run: Execution) -> Replay:
        """The executor of the rest of the call."""
        run.buffers, self.buffers = self.buffers, {}
        if run.program is not self.replay.program or not self.replay.enter(run):
            raise RuntimeError(
                "the chain or its parameters changed between backward and the step; change them "
                "after the step"
            )
        return self.replay

    def _add(self, i: int, grad: Tensor) -> None:
        parcel = self.routes.parcel_of[i]
        if i in self._open.get(parcel, (i,)):
            raise RuntimeError(
                f"the gradient of {self.layout.leaves[i].path!r} came twice, or from a backward "
                "inside this one; use grad_and_value or loss.backward(), and then step"
            )
        self._open[parcel][i] = self._fit(i, grad)
        self._awaited[self.routes.bucket_of[i]].discard(i)
        if i in (awaited := self._awaited[parcel]):
            awaited.remove(i)
            if not awaited:
                self._launch(parcel)

    def _launch(self, parcel: Parcel) -> None:
        replay, routes, grads = self.replay, self.routes, self._open.pop(parcel)
        bucket = routes.bucket_of[parcel.leaves[0]]
        for buffer in bucket.filled:
            if bucket.chunk not in self.buffers[buffer]:
                self._place(buffer, bucket, maker(buffer, self.layout, bucket.chunk)())
        for i, grad in grads.items():
            replay.gradient_entries[i] = grad.data_ptr()
            self.grads[i] = grad if routes.kept[i] else None
        replay.upload()
        if routes.writes_state and replay.program.kind.donates and not self.run.state._spent():
            uninterrupted(self.run.state._use_up_window)
        for launch in parcel.launches:
            launch()

    def _fit(self, i: int, grad: Tensor) -> Tensor:
        leaf, group = self.layout.leaves[i], self.layout.groups[self.layout.group_of[i]]
        found, expected = (grad.shape, grad.device), (leaf.shape, group.device)
        if type(grad) not in PLAIN or found != expected:
            raise TypeError(
                f"the gradient of {leaf.path!r} is a {type(grad).__name__} {found}, not a plain "
                f"tensor {expected}; use grad_and_value or loss.backward(), and then step"
            )
        if grad.layout != torch.strided:
            grad = grad.to(group.compute).to_dense()
        grad = arranged(grad.detach().to(group.dtype), leaf.order)
        return grad if addressable(grad) else grad.clone()

    def _place(self, buffer: Buffer, bucket: Bucket, tensor: Tensor) -> None:
        self.buffers[buffer][bucket.chunk] = tensor
        self.replay.head[self.replay.linked.entries[buffer] + bucket.chunk] = tensor.data_ptr()

    def _send(self, bucket: Bucket) -> None:
        for parcel in (parcel for parcel in bucket.parcels if parcel in self._open):
            self._launch(parcel)
        exchange, (sent,), (received,), _ = bucket.collective
        (result,), wait = exchange.pool.begin(exchange.name, [self.buffers[sent][bucket.chunk]])
        self._place(received, bucket, result)
        self._flight.append((bucket, wait))
        # Under ZeRO, waiting frees a bucket's memory. An all-reduce keeps every bucket anyway.
        if self.layout.topology.scatter and len(self._flight) >= IN_FLIGHT:
            self._land()

    def _land(self) -> None:
        """Wait for the oldest bucket in flight, and run the launches on its result."""
        bucket, wait = self._flight.popleft()
        wait()
        self.replay.upload()
        for launch in bucket.after:
            launch()
        for buffer in bucket.freed:
            del self.buffers[buffer][bucket.chunk]


def _in_agreed_order(
    plan: Plan, buckets: list[Bucket], turns: Sequence[int | None]
) -> list[Bucket]:
    """The buckets that have a collective, in the order in which every rank sends them.

    That is the order of the first backward, averaged over the data ranks.
    """
    layout, sent = plan.layout, [bucket for bucket in buckets if bucket.collective]
    if sent and plan.turns is None:
        total = torch.tensor([turn or 0 for turn in turns], device=layout.home)
        layout.topology.sum_over(layout.topology.data, [total])
        plan.turns = total.tolist()
    agreed = plan.turns or []
    return sorted(sent, key=lambda bucket: max(agreed[i] for i in bucket.leaves))
