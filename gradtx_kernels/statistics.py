"""The statistics kernel: every leaf's norm, and how many NaNs and infs it holds."""

import ast
from dataclasses import astuple
from functools import lru_cache

import torch
from torch import Tensor

from gradtx_kernels import torch_backend
from gradtx_kernels.columns import Column, Leaves, Packing, column, packing_of
from gradtx_kernels.dispatch import choose, needs_autograd
from gradtx_kernels.internals import CUDAGRAPH_UNSAFE, observed
from gradtx_kernels.norms import widest


def statistics(values: Column, ord: float = 2.0) -> Tensor:
    """Rows of norms, NaN counts and inf counts, one entry a leaf, in float64.

    Norms stand in for sums of powers because they stay in range for any finite input.
    """
    if values.dtype.is_complex:
        values = Leaves([_as_real(leaf, ord) for leaf in values.leaves()])
    if needs_autograd([values]):
        return torch_backend.statistics(values, ord)
    if observed():
        packing = packing_of(values)
        return _statistics_op(values.tensors, repr(packing and astuple(packing)), float(ord))
    return choose([values]).statistics(values, ord)


def _as_real(leaf: Tensor, ord: float) -> Tensor:
    if ord == 2:
        return torch.view_as_real(leaf.resolve_conj())
    return leaf.to(torch.complex128).abs()


@lru_cache(maxsize=256)
def _parse(packing: str) -> Packing | None:
    fields = ast.literal_eval(packing)
    return fields and Packing(*fields)


@torch.library.custom_op("gradtx::statistics", mutates_args=(), tags=(CUDAGRAPH_UNSAFE,))
def _statistics_op(tensors: list[Tensor], packing: str, ord: float) -> Tensor:
    values = column(tensors, _parse(packing))
    return choose([values]).statistics(values, ord)


@_statistics_op.register_fake
def _(tensors: list[Tensor], packing: str, ord: float) -> Tensor:
    leaves = len(column(tensors, _parse(packing)).sizes)
    return tensors[0].new_empty((3, leaves), dtype=widest(tensors[0].device))
