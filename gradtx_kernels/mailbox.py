"""Reading numbers from a device without making the host wait for it."""

import torch
from torch import Tensor

from gradtx_kernels import dispatch


class Mailbox:
    """On a GPU the numbers arrive one exchange late, when they are long ready."""

    def __init__(self) -> None:
        self._waiting: tuple[Tensor, torch.Event] | None = None

    def exchange(self, row: Tensor, count: int) -> list[float] | None:
        """The first `count` of a row."""
        if not row.is_cuda:  # Slicing a tensor costs more than listing hundreds of numbers.
            return None if row.is_meta else row.tolist()[:count]
        if dispatch.capturing(row.device):  # Nothing runs now, and a replay tells the host nothing.
            return None
        copy, event = row[:count].to("cpu", non_blocking=True), torch.Event(row.device)
        event.record(torch.accelerator.current_stream(row.device))
        earlier, self._waiting = self._waiting, (copy, event)
        if earlier is None:
            return None
        earlier[1].synchronize()
        return earlier[0].tolist()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Mailbox, ()
