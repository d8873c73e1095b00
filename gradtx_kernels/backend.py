"""What the Triton and Numba back ends offer: launches that are built once and called many times.

Launches take no arguments. They find their tensors through the address table of a `Frame`, and
their numbers in the rest of it, so that a call only has to fill in the frame.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.kernel import Kernel, ScalarKernel

Launch = Callable[[], None]


class Frame(Protocol):
    """One buffer of 8-byte words on the device: a head that the host fills, then a workspace.

    The head begins with the address table. Its entry 0 is the frame's own address, and entry 1
    is that of a block of zeros; `Backend.frame` sets both. The rest of the frame starts at zero.
    """

    head: np.ndarray  # int64, on the host.
    memory: Tensor  # float64: all of the frame, on the device.
    is_remote: bool  # Otherwise kernels read the head itself.

    def upload(self) -> None:
        """Make later launches see the head as it is now. Cheap if it has not changed."""

    def forget(self) -> None:
        """Force the next upload, as a CUDA graph may overwrite the device's head at any time."""


class Operands(NamedTuple):
    """Where a kernel finds its operands, as int64 arrays with a row for each leaf.

    A column is a tensor's entry in the address table and an offset in elements. A column that is
    only read may have the address 0, and is then zeros.
    """

    sizes: np.ndarray  # (leaves,) Some or all may be 0.
    entries: np.ndarray  # (leaves, columns)
    offsets: np.ndarray  # (leaves, columns)
    scalars: np.ndarray  # (leaves, scalars): words of the frame.
    # (leaves, measures): the first of 3 words for each of the leaf's `ceil(size / block)` blocks,
    # which get the block's norm, NaN count and inf count.
    partials: np.ndarray
    # (leaves, spreads, 3 + 2 * dims): the position of the first element within the leaf; the entry
    # of position 0; the number of entries; and from the innermost dim outwards, its length and the
    # step from entry to entry along it.
    geometry: np.ndarray | None = None


class Backend(Protocol):
    """A back end's module. Making a launch compiles it, so that calling one cannot fail."""

    def accepts(self, device: torch.device) -> bool: ...

    def stream(self, device: torch.device) -> int:
        """The stream that launches go to now. A frame serves one stream and one call at a time."""

    def block(self, kernel: Kernel) -> int:
        """How many elements of a leaf one task of this kernel takes."""

    def frame(self, head: int, words: int, device: torch.device) -> Frame:
        """A frame of `words` words, of which the first `head` are its head."""

    def elementwise(self, kernel: Kernel, operands: Operands, frame: Frame) -> Launch: ...

    def fold(self, ord: float, leaves: np.ndarray, frame: Frame) -> Launch:
        """A launch that combines the blocks' partial statistics into each leaf's.

        A row of `leaves` holds the word of the first partial, the number of blocks, which may be 0,
        and the words that get the norm, NaN count and inf count.
        """

    def scalars(self, kernel: ScalarKernel, frame: Frame) -> Launch: ...

    def reduction(self, kernel: Kernel, operands: Operands, frame: Frame) -> list[Launch]:
        """The launches of a kernel that `reduces`, in float64.

        An entry that gets no element is 0, or -inf for a maximum.
        """

    def joined(self, launches: Sequence[Launch], frame: Frame) -> list[Launch]:
        """The launches merged into as few calls as possible. Other functions stay as they are."""

    def is_atomic(self, launch: Launch) -> bool:
        """Whether an exception from a signal handler can come only before or after all its work."""
