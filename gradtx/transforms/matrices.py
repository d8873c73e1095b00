"""How a rule for matrices reads each leaf as a stack of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
from torch import Tensor
from typing_extensions import TypeAliasType

from gradtx.core.hyperparams import check_count
from gradtx.internals import NAMESPACE
from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.paths import Tree
from gradtx.layout.selectors import Scope
from gradtx.transforms.axes import torch_axes
from gradtx_kernels.tensors import reshaped

Split = TypeAliasType("Split", Mapping[str, int | Sequence[int]] | None)


class MuonDimensionNumbers(NamedTuple):
    """The axes of a weight that are its inputs, and those that are its outputs.

    Each index of the other axes has a matrix of its own. Experts that are stacked as
    (experts, out, in) are `MuonDimensionNumbers(reduction_axis=2, output_axis=1)`.

    Args:
        reduction_axis: The axes of the inputs.
        output_axis: The axes of the outputs.

    >>> numbers = {"experts": gx.MuonDimensionNumbers(2, 1)}
    >>> tx = gx.muon(0.02, muon_weight_dimension_numbers=numbers)
    >>> state = tx.init({"experts": torch.ones(4, 8, 2)})
    """

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


@dataclass(frozen=True)
class _Entry:
    """Dimension numbers or None, as one leaf of a tree."""

    numbers: MuonDimensionNumbers | None


def _as_entries(tree: Tree) -> Tree:
    def entry(x: Any) -> _Entry:
        if x is not None and not isinstance(x, MuonDimensionNumbers):
            raise TypeError(
                f"dimension numbers must be MuonDimensionNumbers or None, not {type(x).__name__}"
            )
        return _Entry(x)

    def is_leaf(x: Any) -> bool:
        return x is None or isinstance(x, MuonDimensionNumbers) or (type(x) is tuple and not x)

    return optree.tree_map(entry, tree, is_leaf=is_leaf, none_is_leaf=True, namespace=NAMESPACE)


def checked_numbers(numbers: Any) -> Any:
    """A caller's dimension numbers, in the form that the rest of this file takes."""
    return numbers if numbers is None or callable(numbers) else _as_entries(numbers)


def numbers_by_path(scope: Scope, numbers: Any) -> dict[str, _Entry]:
    if numbers is None:
        return {}
    tree = _as_entries(numbers(scope.params)) if callable(numbers) else numbers
    return scope.spread(tree, "the dimension numbers")


class Stack(NamedTuple):
    """A leaf as `height` matrices. Transposing is slow, so their sides stay in the leaf's order."""

    order: tuple[int, ...]  # Its axes: those that count the matrices, then rows and columns.
    height: int
    rows: int
    columns: int
    outputs_first: bool

    @property
    def fans(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""
        return (self.columns, self.rows) if self.outputs_first else (self.rows, self.columns)

    def matrices(self, leaves: Tensor) -> Tensor:
        """All the (out, in) matrices of some stacked leaves."""
        x = _permuted(leaves, self.order)
        x = reshaped(x, (x.shape[0] * self.height, self.rows, self.columns))
        return x if self.outputs_first else x.mT

    def leaves(self, matrices: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `matrices`."""
        x = matrices if self.outputs_first else matrices.mT
        x = reshaped(x, (x.shape[0] // self.height, *(shape[axis] for axis in self.order)))
        return _permuted(x, sorted(range(len(shape)), key=self.order.__getitem__))


def _permuted(leaves: Tensor, order: Sequence[int]) -> Tensor:
    return leaves if list(order) == sorted(order) else leaves.permute(0, *(1 + d for d in order))


def stacks(
    layout: Layout, leaves: Sequence[Leaf], reading: str | None, numbers: Any, what: str = "muon"
) -> dict[int, Stack]:
    """Each leaf's `Stack`, by leaf number. `numbers` override `reading`, the `layout=`."""
    # Making a scope takes time for each of the layout's leaves.
    given = {} if numbers is None else numbers_by_path(layout.scope(), numbers)
    found = {}
    for leaf in leaves:
        entries = (given.get(name, _Entry(None)).numbers for name in leaf.names)
        own = {_stack(leaf, x or _default(layout, leaf, reading, what)) for x in entries}
        if len(own) > 1:
            raise ValueError(f"the tied names {leaf.names} have different dimension numbers")
        found[leaf.number] = own.pop()
    return found


def _default(layout: Layout, leaf: Leaf, reading: str | None, what: str) -> MuonDimensionNumbers:
    dims = len(leaf.whole)
    axes = torch_axes(layout, leaf, reading) if dims > 1 else None
    if dims != 2 and not axes:
        cure = 'pass layout="torch" or dimension numbers, or ' if dims > 2 else ""
        raise ValueError(
            f"{what} cannot take {leaf.path!r}: its shape {leaf.whole} is not a matrix; {cure}"
            "leave it out"
        )
    return MuonDimensionNumbers(*(axes or (0, 1)))


def _stack(leaf: Leaf, numbers: MuonDimensionNumbers) -> Stack:
    shape, dims = leaf.whole, len(leaf.whole)
    sides = [side if isinstance(side, Sequence) else [side] for side in numbers]
    inputs, outputs = ([a % dims for a in side if -dims <= a < dims] for side in sides)
    if len({*inputs, *outputs}) < len(sides[0]) + len(sides[1]):
        raise ValueError(
            f"{numbers} does not fit {leaf.path!r}, of shape {shape}; name axes that it has, "
            "once each"
        )
    rest = [axis for axis in range(dims) if axis not in inputs + outputs]
    rows, columns = sorted((inputs, outputs))
    height, *sizes = (math.prod(shape[axis] for axis in axes) for axes in (rest, rows, columns))
    return Stack((*rest, *rows, *columns), height, sizes[0], sizes[1], rows is outputs)


def parts_of(
    layout: Layout, leaves: Sequence[Leaf], found: Mapping[int, Stack], split: Split
) -> dict[int, tuple[int, ...]]:
    """By leaf number, how many outputs each part has once `split` has cut a fused matrix."""
    entries = {glob: _Parts(parts) for glob, parts in (split or {}).items()}
    given, result = layout.scope().spread(entries, "split") if entries else {}, {}
    for leaf in leaves:
        outputs = found[leaf.number].fans[1]
        parts = next((given[name].parts for name in leaf.names if name in given), 1)
        sizes = (outputs // parts,) * parts if isinstance(parts, int) else tuple(parts)
        if sum(sizes) != outputs:
            raise ValueError(
                f"split cannot cut the {outputs} outputs of {leaf.path!r} into {parts}; give a "
                "number that divides them, or sizes that add up to them"
            )
        result[leaf.number] = sizes
    return result


@dataclass(frozen=True)
class _Parts:
    """A number of parts or their sizes, as one leaf of a tree."""

    parts: int | Sequence[int]


def checked_split(what: str, split: Split) -> Split:
    if split is not None and not isinstance(split, Mapping):
        raise TypeError(
            f'{what}: split must be a dict such as {{"*.qkv.weight": 3}}, not {split!r}'
        )
    for glob, parts in (split or {}).items():
        for n in parts if isinstance(parts, list | tuple) and parts else [parts]:
            check_count(f"{what}: split[{glob!r}]", n)
    return split and {glob: x if isinstance(x, int) else tuple(x) for glob, x in split.items()}
