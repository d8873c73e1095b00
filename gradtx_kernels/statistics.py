"""The norms and fault counts of tensors that belong to no chain."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx_kernels.backend import Backend, Operands
from gradtx_kernels.dispatch import DTYPES, capturing, choose
from gradtx_kernels.internals import (
    CUDAGRAPH_UNSAFE,
    any_requires_grad,
    lookalike_test,
    observed,
    transformed,
)
from gradtx_kernels.kernel import Kernel, Step, name_of
from gradtx_kernels.norms import widest
from gradtx_kernels.tensors import PLAIN, addressable, arranged, order_of
from gradtx_kernels.torch_backend.statistics import measure


def statistics(leaves: Sequence[Tensor], ord: float = 2.0) -> Tensor:
    """Rows of norms, NaN counts and inf counts in float64, for leaves of one dtype and device.

    Norms stand in for sums of powers because they stay in range for any finite input.
    """
    if transformed() or (torch.is_grad_enabled() and any_requires_grad(leaves)):
        return _on_torch(leaves, ord)
    return (_statistics_op if observed() else _statistics)(list(leaves), float(ord))


def _on_torch(leaves: Sequence[Tensor], ord: float) -> Tensor:
    return torch.cat([measure(leaf.reshape(-1), [leaf.numel()], ord) for leaf in leaves], dim=1)


class _Launches:
    """The launches that measure leaves, reusable for any leaves that pass `fits`."""

    def __init__(self, place: tuple[Backend, int], leaves: Sequence[Tensor], ord: float) -> None:
        backend, count, dtype = place[0], len(leaves), leaves[0].dtype
        self.place, self.device = place, leaves[0].device
        self.requires_grad = any_requires_grad(leaves)
        wide = name_of(torch.promote_types(dtype, torch.float32))
        kernel = Kernel((Step("read", attr=0),), (), ((0, ord),), (name_of(dtype),), wide)
        sizes, each = np.array([leaf.numel() for leaf in leaves]), np.arange(count)[:, None]
        blocks = -(-sizes // backend.block(kernel))
        head, first = 2 + count, 2 + 4 * count
        partials = first + 3 * (np.cumsum(blocks) - blocks)[:, None]
        self.frame = backend.frame(head, first + 3 * int(blocks.sum()), leaves[0].device)
        operands = Operands(sizes, 2 + each, 0 * each, each[:, :0], partials)
        rows = np.hstack([partials, blocks[:, None], head + each + count * np.arange(3)])
        self.launches = (
            backend.elementwise(kernel, operands, self.frame),
            backend.fold(ord, rows, self.frame),
        )
        self.result, self.fits = self.frame.memory[head:first].view(3, -1), lookalike_test(leaves)

    def __call__(self, leaves: Sequence[Tensor], ord: float) -> Tensor:
        addresses = self.frame.head[2:]
        addresses[:] = list(map(Tensor.data_ptr, leaves))
        odd = not addresses.all() or (addresses & leaves[0].itemsize - 1).any()
        if odd and not all(map(addressable, leaves)):
            return _on_torch(leaves, ord)
        self.frame.upload()
        for launch in self.launches:
            launch()
        return self.result.clone()


@lru_cache(maxsize=64)
def _recent(*key: object) -> list[_Launches]:
    return []


def _known(leaves: Sequence[Any], ord: float) -> _Launches | None:
    """Cached launches that fit these leaves and the current stream, or None."""
    for known in _recent(threading.get_ident(), len(leaves), ord):
        if known.place == _place(known.device) and known.fits(*leaves):
            return known
    return None


def _place(device: torch.device) -> tuple[Backend, int] | None:
    """The back end and its stream, or None for plain torch.

    A capture gets None too, as its CUDA graph would replay one call's table of addresses.
    """
    backend = choose(device)
    return (backend, backend.stream(device)) if backend and not capturing(device) else None


def remeasured(leaves: Sequence[Any], ord: float) -> Tensor | None:
    """`statistics` of leaves that are like some measured before, by one native guard. Else None."""
    known = None if transformed() or observed() else _known(leaves, ord)
    if known is None or (known.requires_grad and torch.is_grad_enabled()):
        return None
    return known(leaves, ord)


def _statistics(leaves: list[Tensor], ord: float) -> Tensor:
    if known := _known(leaves, ord):
        return known(leaves, ord)
    dtype, device = leaves[0].dtype, leaves[0].device
    if not (place := _place(device)):
        return _on_torch(leaves, ord)
    if {(x.dtype, x.device, x.layout) for x in leaves} != {(dtype, device, torch.strided)}:
        raise ValueError("a kernel needs dense tensors of one device and dtype")
    if dtype not in DTYPES or not PLAIN.issuperset(map(type, leaves)):
        return _on_torch(leaves, ord)
    dense = [arranged(leaf, order_of(leaf)) for leaf in leaves]
    if (known := _known(dense, ord)) is None:
        recent = _recent(threading.get_ident(), len(leaves), ord)
        recent[:] = [known := _Launches(place, dense, ord), *recent[:7]]
    return known(dense, ord)


_statistics_op = torch.library.custom_op(
    "gradtx::statistics", _statistics, mutates_args=(), tags=(CUDAGRAPH_UNSAFE,)
)


@_statistics_op.register_fake
def _(leaves: list[Tensor], ord: float) -> Tensor:
    return leaves[0].new_empty((3, len(leaves)), dtype=widest(leaves[0].device))
