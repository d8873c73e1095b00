"""Where leaves lie in flat tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

ALIGN = 8  # Elements: 16 bytes in the narrowest dtype.


@dataclass(frozen=True)
class Packing:
    """Where leaves lie in flat chunks. The gaps hold zeros."""

    sizes: tuple[int, ...]
    homes: tuple[int, ...]  # The chunk of each leaf.
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]  # Of each chunk.

    @staticmethod
    def plan(sizes: Sequence[int], capacity: int, slices: int = 1, span: int = 1) -> Packing:
        """Fill chunks of `capacity` elements that split evenly into aligned `slices`.

        Leaves and slices start at multiples of `span`.
        """
        align = max(ALIGN, span)
        homes, offsets, lengths = [], [], [0]
        for size in sizes:
            if lengths[-1] and lengths[-1] + size > capacity:
                lengths.append(0)
            homes.append(len(lengths) - 1)
            offsets.append(lengths[-1])
            lengths[-1] += size + -size % align
        padded = tuple(n + -n % (align * slices) for n in lengths)
        return Packing(tuple(sizes), tuple(homes), tuple(offsets), padded)

    @staticmethod
    def separate(sizes: Sequence[int]) -> Packing:
        """Each leaf in a tensor of its own."""
        return Packing(tuple(sizes), tuple(range(len(sizes))), (0,) * len(sizes), tuple(sizes))

    @staticmethod
    def end_to_end(sizes: Sequence[int], order: Sequence[int] | None = None) -> Packing:
        """One chunk without gaps, which holds the leaves in this order."""
        offsets, total = [0] * len(sizes), 0
        for leaf in range(len(sizes)) if order is None else order:
            offsets[leaf], total = total, total + sizes[leaf]
        return Packing(tuple(sizes), (0,) * len(sizes), tuple(offsets), (total,))

    def sliced(self, index: int, slices: int) -> tuple[Packing, tuple[int, ...]]:
        """The packing of one slice of every chunk, and where each piece starts in its leaf."""
        sizes, offsets, starts = [], [], []
        for size, home, offset in zip(self.sizes, self.homes, self.offsets, strict=True):
            width = self.lengths[home] // slices
            low, high = (min(max(at - index * width, 0), width) for at in (offset, offset + size))
            sizes.append(high - low)
            offsets.append(low)
            starts.append(min(max(index * width - offset, 0), size))
        lengths = tuple(n // slices for n in self.lengths)
        return Packing(tuple(sizes), self.homes, tuple(offsets), lengths), tuple(starts)

    def by_span(self, span: int) -> Packing:
        """The packing of one entry for each span of elements."""
        if span == 1:
            return self
        rows = self.sizes, self.offsets, self.lengths
        sizes, offsets, lengths = (tuple(-(-n // span) for n in row) for row in rows)
        return Packing(sizes, self.homes, offsets, lengths)

    def narrowed(self, starts: Sequence[int], sizes: Sequence[int]) -> Packing:
        """The packing of one piece of each leaf, within the same chunks."""
        offsets = tuple(at + start for at, start in zip(self.offsets, starts, strict=True))
        return Packing(tuple(sizes), self.homes, offsets, self.lengths)

    def unpack(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        """Flat views of the leaves."""
        pairs = zip(chunks, self.cuts, strict=True)
        found = [leaf for chunk, cut in pairs for leaf in chunk.split(cut)[1::2]]
        return [found[place] for place in self._places]

    def pack(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Chunks with copies of flat leaves, made in a way that torch can differentiate."""
        rest, like = map(leaves.__getitem__, self._order), leaves[0]
        return [
            torch.cat([next(rest) if i % 2 else like.new_zeros(n) for i, n in parts if i % 2 or n])
            for parts in map(enumerate, self.cuts)
        ]

    @cached_property
    def _order(self) -> list[int]:
        """The leaves as they follow each other in memory."""
        places = list(zip(self.homes, self.offsets, self.sizes, strict=True))
        return sorted(range(len(places)), key=places.__getitem__)

    @cached_property
    def _places(self) -> list[int]:
        return np.argsort(self._order).tolist()

    @cached_property
    def cuts(self) -> list[list[int]]:
        """For each chunk, the lengths of its gaps and leaves in turn, a gap first and last."""
        cuts: list[list[int]] = [[] for _ in self.lengths]
        ends = [0] * len(self.lengths)
        for leaf in self._order:
            size, home, offset = self.sizes[leaf], self.homes[leaf], self.offsets[leaf]
            cuts[home] += [offset - ends[home], size]
            ends[home] = offset + size
        return [[*cut, n - end] for cut, n, end in zip(cuts, self.lengths, ends, strict=True)]

    @cached_property
    def gaps(self) -> list[np.ndarray]:
        """For each chunk, the positions that belong to no leaf."""
        return [
            np.concatenate(
                [np.arange(e - n, e) for n, e in zip(cut[::2], np.cumsum(cut)[::2], strict=True)]
            )
            for cut in self.cuts
        ]
