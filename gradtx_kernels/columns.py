"""Columns: one value for each of many leaves, as separate tensors or packed into flat chunks."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.internals import any_requires_grad, is_virtual_zero

PLAIN = {Tensor, torch.nn.Parameter}
ALIGN = 8  # Elements: 16 bytes in the narrowest dtype.


@dataclass(frozen=True)
class Packing:
    """Where leaves lie in flat chunks. Leaves are in order, and the gaps hold zeros."""

    sizes: tuple[int, ...]
    homes: tuple[int, ...]  # The chunk of each leaf.
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]  # Of each chunk.

    @staticmethod
    def plan(sizes: Sequence[int], capacity: int, slices: int = 1) -> Packing:
        """Fill chunks of `capacity` elements that split evenly into aligned `slices`."""
        homes, offsets, lengths = [], [], [0]
        for size in sizes:
            if lengths[-1] and lengths[-1] + size > capacity:
                lengths.append(0)
            homes.append(len(lengths) - 1)
            offsets.append(lengths[-1])
            lengths[-1] += size + -size % ALIGN
        padded = tuple(n + -n % (ALIGN * slices) for n in lengths)
        return Packing(tuple(sizes), tuple(homes), tuple(offsets), padded)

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

    def part(self, chunks: slice) -> tuple[slice, Packing]:
        """The leaves that lie in a range of chunks, and their packing."""
        leaves = slice(*(bisect_left(self.homes, end) for end in (chunks.start, chunks.stop)))
        homes = tuple(home - chunks.start for home in self.homes[leaves])
        return leaves, Packing(
            self.sizes[leaves], homes, self.offsets[leaves], self.lengths[chunks]
        )

    @cached_property
    def cuts(self) -> list[list[int]]:
        """For each chunk, the lengths of its gaps and leaves in turn, a gap first and last."""
        cuts: list[list[int]] = [[] for _ in self.lengths]
        ends = [0] * len(self.lengths)
        for size, home, offset in zip(self.sizes, self.homes, self.offsets, strict=True):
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

    @cached_property
    def places(self) -> np.ndarray:
        return np.array([self.homes, self.offsets], dtype=np.int64)


class Leaves:
    """Separate tensors of one dtype and device, in any layout."""

    def __init__(self, tensors: Sequence[Tensor], sizes: tuple[int, ...] | None = None) -> None:
        """A caller that has checked the shapes passes `sizes`, to save a walk over the leaves."""
        self.tensors = list(tensors)
        self.sizes = sizes or tuple(map(Tensor.numel, self.tensors))
        self.dtype, self.device = self.tensors[0].dtype, self.tensors[0].device

    @cached_property
    def plain(self) -> bool:
        """Whether none is of a subclass, whose memory may mean anything."""
        return PLAIN.issuperset(map(type, self.tensors))

    @cached_property
    def requires_grad(self) -> bool:
        return any_requires_grad(self.tensors)

    @cached_property
    def ordered(self) -> bool:
        tensors = self.tensors
        return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))

    @cached_property
    def uniform(self) -> bool:
        """Whether the tensors really are strided, and of one dtype and device."""
        found = set(map(attrgetter("dtype", "device", "layout"), self.tensors))
        return found == {(self.dtype, self.device, torch.strided)}

    @cached_property
    def addresses(self) -> np.ndarray:
        return np.fromiter(map(Tensor.data_ptr, self.tensors), np.int64, len(self.tensors))

    @cached_property
    def irregular(self) -> list[int]:
        """The leaves whose memory is not simply their values in order."""
        addresses = self.addresses
        if self.ordered and addresses.all() and not (addresses & self.dtype.itemsize - 1).any():
            return []
        return [i for i, tensor in enumerate(self.tensors) if not _regular(tensor)]

    def regular(self, *, any_order: bool = False) -> Leaves:
        """These leaves, with copies in place of those that a kernel cannot walk."""
        if not self.irregular:
            return self
        tensors = list(self.tensors)
        for i in self.irregular:
            tensor = tensors[i]
            if any_order:
                tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
            if not _regular(tensor):
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensors[i] = tensor
        return Leaves(tensors)

    def leaves(self) -> list[Tensor]:
        return self.tensors


def _regular(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    if tensor.data_ptr() == 0 and not is_virtual_zero(tensor):
        raise ValueError("a tensor's memory has been freed; pass tensors that still hold values")
    aligned = tensor.data_ptr() != 0 and tensor.data_ptr() % tensor.itemsize == 0
    return aligned and tensor.is_contiguous() and not tensor.is_neg()


class Packed:
    """Leaves that lie in flat chunks."""

    def __init__(self, chunks: Sequence[Tensor], packing: Packing) -> None:
        self.tensors, self.packing, self.sizes = list(chunks), packing, packing.sizes
        self.dtype, self.device = self.tensors[0].dtype, self.tensors[0].device
        if [chunk.shape for chunk in chunks] != [(n,) for n in packing.lengths]:
            raise ValueError(f"expected flat chunks of the lengths {packing.lengths}")

    @staticmethod
    def of(leaves: Sequence[Tensor], packing: Packing) -> Packed:
        """Pack copies of the leaves, with operations that torch can differentiate and batch."""
        rest = iter(leaves)
        chunks = []
        for cut in packing.cuts:
            parts = [
                next(rest).reshape(n) if i % 2 else leaves[0].new_zeros(n)
                for i, n in enumerate(cut)
                if i % 2 or n
            ]
            chunks.append(torch.cat(parts))
        return Packed(chunks, packing)

    @cached_property
    def _chunks(self) -> Leaves:
        return Leaves(self.tensors)

    @property
    def plain(self) -> bool:
        return self._chunks.plain

    @property
    def requires_grad(self) -> bool:
        return self._chunks.requires_grad

    @property
    def uniform(self) -> bool:
        return self._chunks.uniform

    @property
    def irregular(self) -> list[int]:
        return self._chunks.irregular

    @property
    def addresses(self) -> np.ndarray:
        homes, offsets = self.packing.places
        return self._chunks.addresses[homes] + offsets * self.dtype.itemsize

    def regular(self, *, any_order: bool = False) -> Packed:
        return Packed(self._chunks.regular().tensors, self.packing) if self.irregular else self

    def leaves(self) -> list[Tensor]:
        """Flat views of the leaves."""
        pairs = zip(self.tensors, self.packing.cuts, strict=True)
        return [leaf for chunk, cut in pairs for leaf in chunk.split(cut)[1::2]]


Column = Leaves | Packed


def column(tensors: Sequence[Tensor], packing: Packing | None) -> Column:
    return Leaves(tensors) if packing is None else Packed(tensors, packing)


def packing_of(column: Column) -> Packing | None:
    return column.packing if isinstance(column, Packed) else None


@dataclass(frozen=True)
class Blank:
    """A column still to be made: packed, laid out like other leaves, or of given shapes."""

    form: Packing | Leaves | Sequence[Sequence[int]]
    dtype: torch.dtype
    chunks: Callable[[int, torch.dtype, torch.device], Tensor] | None = None  # Where to get them.

    @property
    def sizes(self) -> tuple[int, ...]:
        if isinstance(self.form, Packing | Leaves):
            return self.form.sizes
        return tuple(map(math.prod, self.form))

    def allocate(self, device: torch.device) -> Column:
        form, dtype = self.form, self.dtype
        if isinstance(form, Leaves):
            return Leaves([torch.empty_like(leaf, dtype=dtype) for leaf in form.tensors])
        if isinstance(form, Packing) and self.chunks:
            return Packed([self.chunks(n, dtype, device) for n in form.lengths], form)
        if isinstance(form, Packing):
            return Packed([torch.empty(n, dtype=dtype, device=device) for n in form.lengths], form)
        return Leaves([torch.empty(shape, dtype=dtype, device=device) for shape in form])

    def holding(self, values: Sequence[Tensor]) -> Column:
        """The column with these flat values, made without writing to any tensor."""
        if isinstance(self.form, Packing):
            return Packed.of(values, self.form)
        form = self.form
        shapes = [leaf.shape for leaf in form.tensors] if isinstance(form, Leaves) else form
        return Leaves([value.reshape(shape) for value, shape in zip(values, shapes, strict=True)])
