"""Frames on a device, with a head that is kept on the host and uploaded when it changes."""

import ctypes
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels import dispatch

LARGEST_BLOCK = 1 << 14


@cache
def _zeros(device: torch.device) -> Tensor:
    # A blocking copy, so that they are there for every stream.
    return torch.from_numpy(np.zeros(LARGEST_BLOCK)).to(device)


class DeviceFrame:
    def __init__(self, head: int, words: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # They outlive the caller's mode.
            self.memory = torch.zeros(words, dtype=torch.float64, device=device)
            self._target, self._device = self.memory[:head].view(torch.int64), self.memory.device
            self._for_graph = self._staging()  # Memory cannot be pinned during a capture.
        self.head = np.zeros(head, dtype=np.int64)
        self.head[:2] = self.memory.data_ptr(), _zeros(self._device).data_ptr()
        self._uploaded = self._captured = b""

    def _staging(self) -> Tensor:
        pinned = self._device.type == "cuda"
        return torch.empty(len(self._target), dtype=torch.int64, device="cpu", pin_memory=pinned)

    def upload(self) -> None:
        head = self.head.tobytes()
        if dispatch.capturing(self._device):
            # Each replay copies from this memory again, so it is written once and for all.
            if self._captured not in (b"", head):
                raise RuntimeError("a frame in a CUDA graph cannot take other addresses or numbers")
            staging = self._for_graph
            self._captured, self._uploaded = head, b""
        elif head != self._uploaded:
            staging = self._staging()  # The last one's copy may still be in the queue.
            self._uploaded = head
        else:
            return
        ctypes.memmove(staging.data_ptr(), head, len(head))
        self._target.copy_(staging, non_blocking=True)


def frame(head: int, words: int, device: torch.device) -> DeviceFrame:
    return DeviceFrame(head, words, device)
