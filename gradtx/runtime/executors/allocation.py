"""Fresh tensors for a program's buffers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradtx.compiler.program import Buffer
from gradtx.layout.layout import Layout
from gradtx_kernels.memory import chunk_maker, empty, strided_maker


def makers(buffer: Buffer, layout: Layout) -> list[Callable[[], Tensor]]:
    """For each of the buffer's tensors, a function that allocates it."""
    group, dtype = layout.groups[buffer.group], buffer.dtype
    if buffer.shaped:
        return [strided_maker(x.shape, x.strides, dtype, group.device) for x in group.leaves]
    if buffer.shapes is not None:
        return [partial(torch.empty, x, dtype=dtype, device=group.device) for x in buffer.shapes]
    return [maker(buffer, layout, n) for n in range(len(buffer.packing.lengths))]


def maker(buffer: Buffer, layout: Layout, chunk: int) -> Callable[[], Tensor]:
    """A function that allocates one chunk of a flat buffer."""
    source = buffer.pool.buffers.take if buffer.pool else empty
    device = layout.groups[buffer.group].device
    return chunk_maker(buffer.packing, chunk, buffer.dtype, device, source)
