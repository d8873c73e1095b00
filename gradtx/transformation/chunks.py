"""The memory of the slots that have a value for each element, such as moments."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradtx.core.plan import Chunks
from gradtx.layout import slices
from gradtx.layout.layout import Layout
from gradtx_kernels.memory import empty
from gradtx_kernels.torch_backend.formats import encode


def first_chunks(
    slots: Iterable[Chunks], layout: Layout, params: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The slots' tensors at their starting values. `params` has this rank's piece of each leaf."""
    tensors: dict[str, Tensor] = {}
    for chunks in slots:
        made = _copy(chunks, layout, params) if chunks.start is None else _filled(chunks, layout)
        tensors.update(zip(chunks.keys, made, strict=True))
    return tensors


def hollow_chunks(slots: Iterable[Chunks], layout: Layout) -> dict[str, Tensor]:
    """Stand-ins for the slots' tensors: zeros that take no memory and cannot be written to."""
    return {
        key: torch.zeros((), dtype=c.part.dtype, device=layout.groups[c.group].device).expand(n)
        for chunks in slots
        for c in chunks.columns
        for key, n in zip(c.keys, c.packing.lengths, strict=True)
    }


def _filled(chunks: Chunks, layout: Layout) -> list[Tensor]:
    group = layout.groups[chunks.group]
    made = [
        [empty(n, column.part.dtype, group.device).zero_() for n in column.packing.lengths]
        for column in chunks.columns
    ]
    if chunks.start:
        value = torch.full((), chunks.start, dtype=group.compute, device=group.device)
        flats = (c.packing.unpack(own) for c, own in zip(chunks.columns, made, strict=True))
        for parts in zip(*flats, strict=True):
            encode(chunks.format, value.expand(len(parts[0])), parts)
    return [tensor for own in made for tensor in own]


def _copy(chunks: Chunks, layout: Layout, params: Sequence[Tensor]) -> Sequence[Tensor]:
    group = layout.groups[chunks.group]
    pairs = zip(group.leaves, params[layout.spans[chunks.group]], strict=True)
    flats = [leaf.flat(piece) for leaf, piece in pairs]
    wide = [x.to(group.compute) for x in (slices.cut(group, flats) if chunks.sliced else flats)]
    return chunks.columns[0].packing.pack(wide)
