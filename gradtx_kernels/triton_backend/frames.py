"""Frames on a device, with a head that is kept on the host and uploaded when it changes."""

import ctypes
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels import dispatch

LARGEST_BLOCK = 1 << 14
_CAPTURES = 32  # How many whole heads the CUDA graphs of one frame have room to upload.


@cache
def _zeros(device: torch.device) -> Tensor:
    # A blocking copy, so that the zeros are ready on every stream.
    return torch.from_numpy(np.zeros(LARGEST_BLOCK)).to(device)


class DeviceFrame:
    is_remote = True

    def __init__(self, head: int, words: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # The frame is also used outside inference mode.
            self.memory = torch.zeros(words, dtype=torch.float64, device=device)
            self._target, self._device = self.memory[:head].view(torch.int64), self.memory.device
            self._for_graphs = self._staging(
                _CAPTURES * head
            )  # Memory cannot be pinned during a capture.
        self.head = np.zeros(head, dtype=np.int64)
        self.head[:2] = self.memory.data_ptr(), _zeros(self._device).data_ptr()
        self._uploaded, self._taken = b"", 0

    def _staging(self, words: int) -> Tensor:
        pinned = self._device.type == "cuda"
        return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=pinned)

    def forget(self) -> None:
        self._uploaded = b""

    def upload(self) -> None:
        if (head := self.head.tobytes()) == self._uploaded:
            return
        if dispatch.capturing(self._device):
            self._record()
        else:
            # A fresh buffer, as the copy from the previous one may still be queued.
            staging = self._staging(len(self.head))
            ctypes.memmove(staging.data_ptr(), head, len(head))
            self._target.copy_(staging, non_blocking=True)
        self._uploaded = head

    def _record(self) -> None:
        """Capture an upload of the changed part of the head.

        A graph rereads the same host memory on each replay, so each upload gets memory of its own.
        """
        start, end = 0, len(self.head)
        if self._uploaded:
            changed = np.flatnonzero(self.head != np.frombuffer(self._uploaded, np.int64))
            start, end = int(changed[0]), int(changed[-1]) + 1
        staging = self._for_graphs[self._taken :][: end - start]
        if len(staging) < end - start:
            raise RuntimeError(
                f"CUDA graphs can hold about {_CAPTURES} steps of one state; capture fewer, and "
                "replay those more often"
            )
        self._taken += end - start
        staging.numpy()[:] = self.head[start:end]
        self._target[start:end].copy_(staging, non_blocking=True)


def frame(head: int, words: int, device: torch.device) -> DeviceFrame:
    return DeviceFrame(head, words, device)
