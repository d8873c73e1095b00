"""Arithmetic on trees of tensors. Leaves are matched by path, and `None` is zero."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import form_of, whole
from gradtx.layout.paths import Tree, listed
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.transformation.norm import global_norm
from gradtx_kernels.norms import widest

Scalar = float | Tensor


def _map(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """A position that is None in all the trees stays so."""
    columns = [by_path(t) for t in (tree, *rest)]
    for column in columns[1:]:
        if odd := sorted(set(column) ^ set(columns[0])):
            raise ValueError(f"only some of the trees have {listed(odd)}; give them the same paths")

    def at(path: str, _: Any) -> Any:
        row = [column[path] for column in columns]
        there = [_tensor(x) for x in row if x is not None]
        if not there:
            return None
        return function(*(torch.zeros_like(there[0]) if x is None else _tensor(x) for x in row))

    return mapped(at, tree)


def _tensor(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else torch.as_tensor(leaf)


def _leaves(tree: Tree) -> list[Tensor]:
    return [_tensor(leaf) for leaf in by_path(tree).values() if leaf is not None]


def _wide(x: Tensor) -> Tensor:
    """For a sum, which half precision would overflow."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _folded(function: Callable[..., Tensor], parts: Sequence[Tensor], empty: float) -> Tensor:
    plain = [whole(part) for part in parts]
    return reduce(lambda a, b: function(a, b.to(a.device)), plain) if plain else torch.tensor(empty)


def add(tree_x: Tree, tree_y: Tree, *other_trees: Tree) -> Tree:
    """`x + y + ...`.

    >>> gx.tree.add({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([2., 3.])}
    """
    return _map(lambda *row: reduce(operator.add, row), tree_x, tree_y, *other_trees)


def sub(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x - y`."""
    return _map(operator.sub, tree_x, tree_y)


def mul(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x * y`."""
    return _map(operator.mul, tree_x, tree_y)


def div(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x / y`."""
    return _map(operator.truediv, tree_x, tree_y)


def scale(scalar: Scalar, tree: Tree) -> Tree:
    """`scalar * x`."""
    return _map(lambda x: scalar * x, tree)


def add_scale(tree_x: Tree, scalar: Scalar, tree_y: Tree) -> Tree:
    """`x + scalar * y`."""
    return _map(lambda x, y: x + scalar * y, tree_x, tree_y)


def conj(tree: Tree) -> Tree:
    """The complex conjugates."""
    return _map(torch.conj_physical, tree)


def real(tree: Tree) -> Tree:
    """The real parts."""
    return _map(torch.real, tree)


def clip(tree: Tree, min_value: Scalar | None = None, max_value: Scalar | None = None) -> Tree:
    """Each element, clamped to the bounds that are given."""
    tree = tree if min_value is None else _map(lambda x: x.clamp(min=min_value), tree)
    return tree if max_value is None else _map(lambda x: x.clamp(max=max_value), tree)


def where(condition: bool | Tensor, tree_x: Tree, tree_y: Tree) -> Tree:
    """`x` if `condition`, else `y`, without reading the device."""
    flag = _tensor(condition)
    return _map(lambda x, y: torch.where(flag.to(x.device), x, y), tree_x, tree_y)


def sum(tree: Tree, associative_reduction: bool = False) -> Tensor:
    """Of all elements, in at least float32. `associative_reduction` changes nothing."""
    return _folded(torch.add, [_wide(x).sum() for x in _leaves(tree)], 0)


def max(tree: Tree) -> Tensor:
    """The largest element, or -inf if there is none."""
    return _folded(torch.maximum, [x.max() for x in _leaves(tree) if x.numel()], -math.inf)


def min(tree: Tree) -> Tensor:
    """The smallest element, or inf if there is none."""
    return _folded(torch.minimum, [x.min() for x in _leaves(tree) if x.numel()], math.inf)


def size(tree: Tree) -> int:
    """The number of elements."""
    return builtins.sum([x.numel() for x in _leaves(tree)])


def vdot(tree_x: Tree, tree_y: Tree) -> Tensor:
    """The sum of `conj(x) * y`, in at least float32."""
    products = _map(
        lambda x, y: (_wide(x).conj() * _wide(y).reshape(x.shape)).sum(), tree_x, tree_y
    )
    return _folded(torch.add, _leaves(products), 0)


def norm(tree: Tree, ord: float | str | None = None, squared: bool = False) -> Tensor:
    """`global_norm` in the leaves' dtype, or float32 if that is wider. The default `ord` is 2."""
    if squared and ord in (None, 2):  # Whose derivative at 0 is 0.
        return vdot(tree, tree).real
    order: Any = 2 if ord is None else math.inf if ord in ("inf", "infinity") else ord
    leaves = _leaves(tree)
    wide = reduce(torch.promote_types, [x.real.dtype for x in leaves], torch.float32)
    return (global_norm(leaves, order) ** (2 if squared else 1)).to(wide)


def allclose(
    a: Tree, b: Tree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|a - b| <= atol + rtol * |b|` everywhere, as a 0-d tensor."""

    def close(x: Tensor, y: Tensor) -> Tensor:
        common = torch.promote_types(x.dtype, y.dtype)
        return whole(x).to(common).isclose(whole(y).to(common), rtol, atol, equal_nan).all()

    return _folded(torch.logical_and, _leaves(_map(close, a, b)), True)


def zeros_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Zeros in the leaves' shapes."""
    return full_like(tree, 0, dtype)


def ones_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Ones in the leaves' shapes."""
    return full_like(tree, 1, dtype)


def full_like(tree: Tree, fill_value: Any, dtype: torch.dtype | None = None) -> Tree:
    """One value in the leaves' shapes."""
    if isinstance(fill_value, Tensor):
        return _map(
            lambda x: (z := torch.zeros_like(x, dtype=dtype)) + fill_value.to(z.dtype), tree
        )
    return _map(lambda x: torch.full_like(x, fill_value, dtype=dtype), tree)


def batch_shape(tree: Tree, shape: Sequence[int] = ()) -> Tree:
    """Copies of the leaves, repeated along new leading dims."""
    return _map(lambda x: x.expand((*shape, *x.shape)).clone(), tree)


def split_key_like(rng_key: int, target_tree: Tree) -> Tree:
    """For each leaf an int key of its own, made from this one."""
    paths = sorted(path for path, x in by_path(target_tree).items() if x is not None)
    source = torch.Generator().manual_seed(rng_key)
    keys = torch.randint(2**62, (len(paths),), generator=source, device="cpu").tolist()
    return filled(target_tree, dict(zip(paths, keys, strict=True)))


def random_like(
    rng_key: int,
    target_tree: Tree,
    sampler: Callable[..., Tensor] = torch.randn,
    dtype: torch.dtype | None = None,
) -> Tree:
    """`sampler(shape, generator=, dtype=, device=)` for each leaf, however that is sharded."""

    def draw(x: Tensor, key: Tensor) -> Tensor:
        source = torch.Generator(x.device).manual_seed(int(key))
        values = sampler(x.shape, generator=source, dtype=dtype or x.dtype, device=x.device)
        return form.wrap(form.piece_of(values)) if (form := form_of(x)) else values

    return _map(draw, target_tree, split_key_like(rng_key, target_tree))


def cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    """In this dtype. `None` leaves them as they are."""
    return tree if dtype is None else _map(lambda x: x.to(dtype), tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Each leaf in the dtype that it has in the other tree."""
    return _where_given(tree, _map(lambda x, y: x.to(y.dtype), tree, other_tree))


def dtype(tree: Tree, mixed_dtype_handler: str | None = None) -> torch.dtype:
    """The leaves' dtype. Where they differ: `"promote"`, `"highest"`, `"lowest"`, or an error."""
    if mixed_dtype_handler not in (None, "promote", "highest", "lowest"):
        raise ValueError(
            'mixed_dtype_handler must be None, "promote", "highest" or "lowest", not '
            f"{mixed_dtype_handler!r}"
        )

    def of_two(a: torch.dtype, b: torch.dtype) -> torch.dtype:
        common = torch.promote_types(a, b)
        if a == b or mixed_dtype_handler == "promote":
            return common
        if mixed_dtype_handler is None or common not in (a, b):
            raise ValueError(f'the tree holds {a} and {b}; pass mixed_dtype_handler="promote"')
        return common if mixed_dtype_handler == "highest" else b if common == a else a

    return reduce(of_two, [x.dtype for x in _leaves(tree)] or [torch.get_default_dtype()])


def _where_given(given: Tree, result: Tree) -> Tree:
    values = by_path(result)
    return mapped(lambda path, x: None if x is None else values[path], given)


def update_moment(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`(1 - decay) * g**order + decay * moment`, or None where `g` is."""
    new = _map(lambda g, m: (1 - decay) * g**order + decay * m, updates, moments)
    return _where_given(updates, new)


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`update_moment`, of the absolute values of complex leaves."""
    sizes = _map(lambda g: g.abs() if g.is_complex() else g, updates)
    return update_moment(sizes, moments, decay, order)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """`max(abs(g) + eps, decay * moment)`, or None where `g` is."""
    new = _map(lambda g, m: torch.maximum(g.abs() + eps, decay * m), updates, moments)
    return _where_given(updates, new)


def bias_correction(moment: Tree, decay: Scalar, count: int | Tensor) -> Tree:
    """`moment / (1 - decay**count)`."""
    # With an integer tensor torch would take the power in float32, where 1 - 0.999 has 4 digits.
    steps = count.to(widest(count.device)) if isinstance(count, Tensor) else count
    correction = 1 - decay**steps
    return _map(lambda x: (x / correction).to(x.dtype), moment)
