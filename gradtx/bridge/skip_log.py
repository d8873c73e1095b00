"""Hearing about an optimizer's steps without making the host wait for them."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradtx.reporting.report import Report

logger = logging.getLogger("gradtx")


class Mailbox:
    """Numbers from the device. On a GPU they arrive one step late, when they are long ready."""

    def __init__(self) -> None:
        self._waiting: tuple[Tensor, torch.Event] | None = None

    def exchange(self, values: Sequence[Tensor]) -> list[float] | None:
        row = torch.stack([value.to(values[-1].dtype) for value in values])
        if not row.is_cuda:
            return row.tolist()
        copy, event = row.to("cpu", non_blocking=True), torch.Event(row.device)
        event.record(torch.accelerator.current_stream(row.device))
        earlier, self._waiting = self._waiting, (copy, event)
        if earlier is None:
            return None
        earlier[1].synchronize()
        return earlier[0].tolist()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Mailbox, ()


class SkipLog:
    """Logs the first three skips, then ever fewer, and always the moment of getting stuck."""

    def __init__(self) -> None:
        self._seen: float | None = None
        self._skips, self._due, self._stuck = 0, 1, False

    def restart(self, skipped: float) -> None:
        self._seen = skipped

    def hear(self, skipped: float, stuck: bool, report: Callable[[], Report]) -> None:
        if skipped > (self._seen or 0):
            self._skips += 1
            if self._skips >= self._due or (stuck and not self._stuck):
                self._due = self._skips + 1 if self._skips < 3 else 2 * self._skips
                logger.warning("%s", report())
        self._seen, self._stuck = skipped, stuck
