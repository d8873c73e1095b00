"""One group's share of the gradient in flight."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from gradtx.core.plan import Buffer
from gradtx.layout.layout import Group
from gradtx.ranks.slices import Pieces
from gradtx_kernels import Column, Expr, Leaves, Packing


@dataclass(eq=False)
class Lane:
    """The gradient is `expr`, or else `source` as it lies, times `multiplier`.

    Stages only add to this description. Memory is touched when one needs the values.
    """

    index: int
    group: Group
    source: Column
    params: Leaves | None
    expr: Expr | None = None
    multiplier: Tensor | None = None
    writes: dict[str, tuple[Buffer, Column, Expr]] = field(default_factory=dict)
    reduced: bool = False
    sliced: bool = False  # It covers this rank's ZeRO slice only.
    part: Column | None = None  # Of a source that all data ranks have: the share to measure.
    own_faults: Tensor | None = None  # This rank's NaNs and infs before any sum over ranks.
    master: Expr | None = None  # A wider stand-in for the parameters.
    updated: Expr | None = None  # The new parameters, before rounding.

    @property
    def packing(self) -> Packing:
        return self.group.packed(self.sliced)

    @cached_property
    def param_pieces(self) -> Pieces:
        assert self.params is not None
        return Pieces(self.group, self.params)

    @property
    def pooled(self) -> bool:
        """Whether it holds other ranks' work, which this rank's weight says nothing about."""
        return self.group.spread.pooled is not None and not self.reduced


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """`a and b`, where None stands for true."""
    return b if a is None else a if b is None else a & b


def factors(multiplier: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor]:
    """The multiplier as two factors: clipping a huge gradient takes it below float32's range."""
    if gate is not None:
        multiplier = torch.where(gate, multiplier, 0)
    coarse = torch.ones_like(multiplier).where(multiplier >= 2.0**-64, 2.0**-64)
    return coarse, multiplier / coarse
