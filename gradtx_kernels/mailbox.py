"""Reading numbers from a device without making the host wait for it."""

import torch
from torch import Tensor

from gradtx_kernels import dispatch


class Mailbox:
    """Copies numbers to the host. From a GPU they arrive one exchange late, so it need not wait."""

    def __init__(self) -> None:
        self._waiting: tuple[Tensor, torch.Event] | None = None
        self._address, self._view = 0, memoryview(b"")

    def exchange(self, row: Tensor, count: int) -> list[float] | None:
        """The first `count` numbers of `row`, or on a GPU of the previous row, if there are any."""
        if row.is_cpu:  # Donation keeps the memory, and a view reads it faster than torch does.
            if (address := row.data_ptr()) != self._address:
                self._address, self._view = address, row.detach().numpy().data
            return list(self._view[:count])
        if not row.is_cuda:
            return None if row.is_meta else row.tolist()[:count]
        # Nothing runs during a capture, and a graph's replay tells the host nothing.
        if dispatch.capturing(row.device):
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
