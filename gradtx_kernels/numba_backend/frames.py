"""Frames in host memory, where kernels read the head itself."""

import numpy as np
import torch

BLOCK = 1 << 16
_ZEROS = np.zeros(BLOCK)


class HostFrame:
    is_remote = False

    def __init__(self, head: int, words: int) -> None:
        memory = np.zeros(words)
        self.head = memory[:head].view(np.int64)
        self.head[:2] = memory.ctypes.data, _ZEROS.ctypes.data
        with torch.inference_mode(False):  # The frame is also used outside inference mode.
            self.memory = torch.from_numpy(memory)

    def upload(self) -> None:
        pass

    def forget(self) -> None:
        pass


def frame(head: int, words: int, device: torch.device) -> HostFrame:
    return HostFrame(head, words)
