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
from gradtx.runtime.execution import Execution
from gradtx.runtime.replay import Replay
from gradtx.runtime.routes import Bucket, Routes
from gradtx_kernels.tensors import PLAIN, addressable, arranged


class Intake:
    """`turns` says when each leaf's gradient is expected, from 0, or None if it will not come."""

    def __init__(self, replay: Replay, run: Execution, turns: Sequence[int | None]) -> None:
        assert replay.routes
        self.replay, self.run, self.layout, self.turns = replay, run, replay.layout, turns
        self.routes: Routes = replay.routes
        self.grads: list[Tensor | None] = [None] * len(turns)  # Those that the rest reads.
        self.buffers: dict[Buffer, Any] = defaultdict(dict)  # Each by chunk.
        self._missing = set(range(len(turns)))
        self._awaited = {
            bucket: {i for i in bucket.leaves if turns[i] is not None}
            for bucket in self.routes.buckets
        }
        self._unsent: deque[Bucket] = deque()
        self._flight: deque[tuple[Bucket, Callable[[], Any]]] = deque()
        self._elsewhere: list[tuple[int, Tensor]] = []
        self._stream = replay.linked.backend.stream(self.layout.home)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Call `take` within it. At its end, what has not come is zeros."""
        try:
            with torch.no_grad():
                self.replay.upload()
                for action in self.routes.first:
                    action()
                self._unsent += _in_agreed_order(self.run.plan, self.routes.buckets, self.turns)
            yield
            with torch.no_grad():
                self._finish()
        except Exception:
            for _, wait in self._flight:  # Or they would meet the messages of a later call.
                with suppress(RuntimeError):
                    wait()
            raise

    def take(self, i: int, grad: Tensor) -> None:
        if self.replay.linked.backend.stream(self.layout.home) != self._stream:
            return self._elsewhere.append((i, grad))  # The frame serves one stream.
        self._add(i, grad)
        while self.layout.overlaps and self._unsent and not self._awaited[self._unsent[0]]:
            self._send(self._unsent.popleft())

    def _finish(self) -> None:
        while self._elsewhere:
            self._add(*self._elsewhere.pop())
        while self._unsent:
            self._send(self._unsent.popleft())
        for i in sorted(self._missing):
            self._add(i, None)
        while self._flight:
            self._land()
        self.buffers = {b: [x[n] for n in sorted(x)] for b, x in self.buffers.items() if x}

    def _add(self, i: int, grad: Tensor | None) -> None:
        replay, routes, bucket = self.replay, self.routes, self.routes.bucket_of[i]
        if i not in self._missing:
            raise RuntimeError(
                f"the gradient of {self.layout.leaves[i].path!r} came twice, or from a backward "
                "inside this one; use grad_and_value or loss.backward(), and then step"
            )
        grad = grad if grad is None else self._fit(i, grad)
        self._missing.remove(i)
        self._awaited[bucket].discard(i)
        self.grads[i] = grad if routes.kept[i] else None
        for buffer in bucket.filled:
            if bucket.chunk not in self.buffers[buffer]:
                self._place(buffer, bucket, self.run.chunk(buffer, bucket.chunk))
        replay.enter_gradient(i, grad)
        if routes.writes_state:
            self.run.use_up()
        for launch in routes.arrivals[i]:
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
        for i in self._missing.intersection(bucket.leaves):
            self._add(i, None)
        exchange, (sent,), (received,), _ = bucket.collective
        result, wait = exchange.pool.begin(exchange.name, self.buffers[sent][bucket.chunk])
        self._place(received, bucket, result)
        self._flight.append((bucket, wait))
        # Waiting frees a bucket under ZeRO. An all-reduce keeps them all anyway.
        if self.layout.topology.scatter and len(self._flight) >= IN_FLIGHT:
            self._land()

    def _land(self) -> None:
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
    """Those that are sent. All ranks keep to the mean order of their first backward."""
    layout, sent = plan.layout, [bucket for bucket in buckets if bucket.collective]
    if sent and plan.turns is None:
        total = torch.tensor([turn or 0 for turn in turns], device=layout.home)
        layout.topology.sum_over(layout.topology.data, [total])
        plan.turns = total.tolist()
    agreed = plan.turns or []
    return sorted(sent, key=lambda bucket: max(agreed[i] for i in bucket.leaves))
