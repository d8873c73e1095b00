"""What a rule for a whole leaf is traced on: symbols that have a shape.

Each of a symbol's dims is one of the leaf's, or has length 1. So a reduction gives a summary, and
broadcasting spreads one. Whatever else a rule does with shapes raises, and it then runs unfused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradtx.core.value import Value, function_name
from gradtx.transforms.rules import ELEMENTS
from gradtx.transforms.symbols import Symbol
from gradtx_kernels import ir

Shape = tuple[int, ...]
Dims = tuple[int | None, ...]  # For each dim of a value, the leaf's dim that it runs along.


class Unfusable(Exception):
    """Raised when a rule cannot be fused. Its text finishes "It is not fused, as ..."."""


def _operators(*names: str) -> list[Callable[..., Shaped]]:
    def operator(function: Callable[..., Symbol]) -> Callable[..., Shaped]:
        return lambda *operands: _pointwise(function, *operands)

    return [operator(getattr(Symbol, f"__{name}__")) for name in names]


class Shaped:
    """A `Symbol` with a shape, which stands for a tensor while a leaf rule is traced."""

    __array_ufunc__ = None  # NumPy's numbers leave the arithmetic to this class.

    __add__, __sub__, __mul__, __truediv__ = _operators("add", "sub", "mul", "truediv")
    __radd__, __rsub__, __rmul__, __rtruediv__ = _operators("radd", "rsub", "rmul", "rtruediv")
    __pow__, __rpow__, __mod__, __floordiv__ = _operators("pow", "rpow", "mod", "floordiv")
    __and__, __or__, __xor__ = _operators("and", "or", "xor")
    __neg__, __abs__, __invert__ = _operators("neg", "abs", "invert")
    __lt__, __le__, __gt__, __ge__ = _operators("lt", "le", "gt", "ge")
    __eq__, __ne__ = _operators("eq", "ne")  # type: ignore[assignment]

    def __init__(self, symbol: Symbol, leaf: Shape, dims: Dims = (), summary: bool = False) -> None:
        self.symbol, self.leaf, self.dims, self.summary = symbol, leaf, dims, summary

    @property
    def node(self) -> ir.Node:
        return self.symbol.value.node

    @property
    def extent(self) -> Shape | None:
        """A summary's shape in the leaf's own dims. None for the leaf's elements."""
        return summary_shape(self.leaf, self.dims) if self.summary else None

    @property
    def shape(self) -> torch.Size:
        return torch.Size(1 if d is None else self.leaf[d] for d in self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def dtype(self) -> Any:
        return self.symbol.dtype

    @property
    def mT(self) -> Shaped:
        return self.transpose(-1, -2)

    @property
    def T(self) -> Shaped:
        return self._as(self.dims[::-1])

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise Unfusable("it branches on a value")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "vector_norm" if func is torch.linalg.vector_norm else function_name(func)
        name = (
            "norm"
            if func is torch.linalg.norm and len(args) < 2 and "ord" not in (kwargs or ())
            else name
        )
        if name in _METHODS and args and isinstance(args[0], Shaped):
            return getattr(args[0], name)(*args[1:], **(kwargs or {}))
        return _pointwise(partial(_through_torch, func), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Shaped]:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            getattr(self.symbol, name)
        except TypeError:
            raise Unfusable(f"no kernel has {name}") from None
        return partial(_pointwise, lambda x, *args, **named: getattr(x, name)(*args, **named), self)

    def _with(self, node: ir.Node, dims: Dims, summary: bool) -> Shaped:
        return Shaped(
            Symbol(Value(node), self.symbol.real, self.symbol.is_bool), self.leaf, dims, summary
        )

    def _as(self, dims: Sequence[int | None]) -> Shaped:
        return Shaped(self.symbol, self.leaf, tuple(dims), self.summary)

    def spread(self, extent: Shape | None) -> Symbol:
        """Its symbol, broadcast to a summary of shape `extent`, or for None to the elements."""
        if not self.node.per_element or self.extent == extent:
            return self.symbol
        node = ir.node("spread", self.node, attr=(self.extent, extent), extent=ELEMENTS)
        return Symbol(Value(node), self.symbol.real, self.symbol.is_bool)

    def transpose(self, dim0: int, dim1: int) -> Shaped:
        dims = list(self.dims)
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
        return self._as(dims)

    def unsqueeze(self, dim: int) -> Shaped:
        at = range(self.ndim + 1)[dim]
        return self._as((*self.dims[:at], None, *self.dims[at:]))

    def squeeze(self, dim: Any = None) -> Shaped:
        chosen = self._axes(dim)
        return self._as([d for i, d in enumerate(self.dims) if d is not None or i not in chosen])

    def reshape(self, *shape: Any) -> Shaped:
        sizes = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if [n for n in sizes if n != 1] != [n for n in self.shape if n != 1]:
            raise Unfusable("it joins or splits dims")
        rest = (d for d in self.dims if d is not None)
        return self._as([None if n == 1 else next(rest) for n in sizes])

    view = reshape

    def expand_as(self, other: Shaped) -> Shaped:
        return _pointwise(lambda x, _: x, self, other)

    def __getitem__(self, index: Any) -> Shaped:
        index = index if isinstance(index, tuple) else (index,)
        if not all(
            x is None or x is ... or (isinstance(x, slice) and x == slice(None)) for x in index
        ):
            raise Unfusable("it picks elements")
        return self.reshape(torch.empty(self.shape, device="meta")[index].shape)

    def _axes(self, dim: Any) -> set[int]:
        axes = [dim] if isinstance(dim, int) else list(dim or range(self.ndim))
        return {range(max(self.ndim, 1))[axis] for axis in axes} & set(range(self.ndim))

    def reduced(self, how: str, dim: Any, keepdim: bool) -> Shaped:
        axes, x = self._axes(dim), self
        if x.symbol.is_bool:
            raise Unfusable("it reduces bools; cast them first")
        dims = tuple(
            None if i in axes else d for i, d in enumerate(x.dims) if keepdim or i not in axes
        )
        attr = how, x.extent, summary_shape(x.leaf, dims)
        return x._with(ir.node("reduce", x.node, attr=attr, extent=ELEMENTS), dims, True)

    def sum(self, dim: Any = None, keepdim: bool = False) -> Shaped:
        return self.reduced("sum", dim, keepdim)

    def mean(self, dim: Any = None, keepdim: bool = False) -> Shaped:
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    def amax(self, dim: Any = None, keepdim: bool = False) -> Shaped:
        return self.reduced("max", dim, keepdim)

    def amin(self, dim: Any = None, keepdim: bool = False) -> Shaped:
        return -(-self).amax(dim, keepdim)

    def max(self, other: Any = None) -> Shaped:
        return self.amax() if other is None else self.maximum(_tensor(other))

    def min(self, other: Any = None) -> Shaped:
        return self.amin() if other is None else self.minimum(_tensor(other))

    def norm(self, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Shaped:
        if p in (2, "fro"):
            return self.reduced("squares", dim, keepdim).sqrt()
        if p not in (1, math.inf):
            raise Unfusable(f"no kernel has a norm of order {p}")
        return abs(self).reduced("sum" if p == 1 else "max", dim, keepdim)

    def vector_norm(self, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Shaped:
        return self.norm(ord, dim, keepdim)


def _tensor(x: Any) -> Any:
    if not isinstance(x, Shaped | torch.Tensor):
        raise Unfusable("it asks where an extreme element lies; use amax or amin")
    return x


_METHODS = {"sum", "mean", "amax", "amin", "max", "min", "norm", "vector_norm", "numel"}
_METHODS |= {"transpose", "unsqueeze", "squeeze", "reshape"}


def summary_shape(leaf: Shape, dims: Dims) -> Shape:
    return tuple(n if d in dims else 1 for d, n in enumerate(leaf))


def _through_torch(func: Any, *args: Any, **named: Any) -> Symbol:
    try:
        return Symbol.__torch_function__(func, (), args, named)
    except TypeError:
        raise Unfusable(f"no kernel has {function_name(func)}") from None


def _pointwise(function: Callable[..., Symbol], *args: Any, **named: Any) -> Shaped:
    """Broadcast the operands, and call the function on their symbols."""
    operands = [x for x in (*args, *named.values()) if isinstance(x, Shaped)]
    if not operands:
        raise Unfusable("it joins tensors")
    leaf, dims = operands[0].leaf, _broadcast([x.dims for x in operands])
    shape: Shape | None = summary_shape(leaf, dims)
    # A row summary combined with a column summary is as large as the leaf, so treat it as elements,
    # which are not stored.
    outer = shape == leaf and not any(x.extent == leaf for x in operands)
    if outer or any(x.node.per_element and not x.summary for x in operands):
        shape = None

    def symbol(x: Any) -> Any:
        return x.spread(shape) if isinstance(x, Shaped) else x

    result = function(*map(symbol, args), **{key: symbol(x) for key, x in named.items()})
    return Shaped(result, leaf, dims, shape is not None)


def _broadcast(operands: Sequence[Dims]) -> Dims:
    dims: list[int | None] = []
    for at in range(-max(map(len, operands)), 0):
        found = {own[at] for own in operands if len(own) >= -at} - {None}
        if len(found) > 1 or found & set(dims):
            raise Unfusable("it pairs elements that lie along different dims")
        dims.append(found.pop() if found else None)
    return tuple(dims)
