"""Arithmetic on trees of tensors. Leaves are matched by path, and `None` is zero."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor

from gradtx.distributed.dtensors import form_of, whole
from gradtx.layout.paths import Tree, TreeT, listed
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.transformation.norm import global_norm
from gradtx_kernels.norms import widest

Scalar = float | Tensor


def _rows(function: Callable[[list[Any]], Any], tree: Tree, *rest: Tree) -> Tree:
    columns = [by_path(t) for t in (tree, *rest)]
    for column in columns[1:]:
        if odd := sorted(set(column) ^ set(columns[0])):
            raise ValueError(f"only some of the trees have {listed(odd)}; give them the same paths")
    return mapped(lambda path, _: function([column[path] for column in columns]), tree)


def map(f: Callable[..., Any], tree: TreeT, *rest: Tree) -> TreeT:
    """`f(x, y, ...)` for each leaf of the trees, which may be or hold a `State`.

    Where any tree has `None`, `f` is not called, and the first tree's leaf stays.

    Args:
        f: A function of one leaf from each tree.
        rest: More trees with the same paths.

    >>> gx.tree.map(lambda p, g: p - g, {"a": 3.0, "b": 3.0}, {"a": 1.0, "b": None})
    {'a': 2.0, 'b': 3.0}
    """
    return _rows(lambda row: row[0] if any(x is None for x in row) else f(*row), tree, *rest)


def _map(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """None counts as zeros, unless it is None in all the trees."""

    def at(row: list[Any]) -> Any:
        there = [_tensor(x) for x in row if x is not None]
        if not there:
            return None
        return function(*(torch.zeros_like(there[0]) if x is None else _tensor(x) for x in row))

    return _rows(at, tree, *rest)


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

    Args:
        *other_trees: Any more.

    >>> gx.tree.add({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([2., 3.])}
    """
    return _map(lambda *row: reduce(operator.add, row), tree_x, tree_y, *other_trees)


def sub(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x - y`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.sub(x, x)
    {'w': tensor([0., 0.])}
    """
    return _map(operator.sub, tree_x, tree_y)


def mul(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x * y`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.mul(x, x)
    {'w': tensor([ 9., 16.])}
    """
    return _map(operator.mul, tree_x, tree_y)


def div(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x / y`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.div(x, x)
    {'w': tensor([1., 1.])}
    """
    return _map(operator.truediv, tree_x, tree_y)


def scale(scalar: Scalar, tree: Tree) -> Tree:
    """`scalar * x`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.scale(2.0, x)
    {'w': tensor([ 6., -8.])}
    """
    return _map(lambda x: scalar * x, tree)


def add_scale(tree_x: Tree, scalar: Scalar, tree_y: Tree) -> Tree:
    """`x + scalar * y`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.add_scale(x, 2.0, x)
    {'w': tensor([  9., -12.])}
    """
    # A narrower y is widened first, or the product would be rounded in y's dtype.
    return _map(
        lambda x, y: x + scalar * y.to(torch.promote_types(x.dtype, y.dtype)), tree_x, tree_y
    )


def conj(tree: Tree) -> Tree:
    """The complex conjugates.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.conj(x)
    {'w': tensor([ 3., -4.])}
    """
    return _map(torch.conj_physical, tree)


def real(tree: Tree) -> Tree:
    """The real parts.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.real(x)
    {'w': tensor([ 3., -4.])}
    """
    return _map(torch.real, tree)


def clip(tree: Tree, min_value: Scalar | None = None, max_value: Scalar | None = None) -> Tree:
    """Each element, clamped to the bounds that are given.

    Args:
        min_value: The lower bound.
        max_value: The upper bound.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.clip(x, 0.0)
    {'w': tensor([3., 0.])}
    """
    tree = tree if min_value is None else _map(lambda x: x.clamp(min=min_value), tree)
    return tree if max_value is None else _map(lambda x: x.clamp(max=max_value), tree)


def where(condition: bool | Tensor, tree_x: Tree, tree_y: Tree) -> Tree:
    """`x` if `condition`, else `y`, without reading the device.

    Args:
        condition: A bool or a 0-d tensor.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.where(False, x, gx.tree.ones_like(x))
    {'w': tensor([1., 1.])}
    """
    flag = _tensor(condition)
    return _map(lambda x, y: torch.where(flag.to(x.device), x, y), tree_x, tree_y)


def sum(tree: Tree, associative_reduction: bool = False) -> Tensor:
    """Of all elements, in at least float32. `associative_reduction` changes nothing.

    Args:
        associative_reduction: optax's argument.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.sum(x)
    tensor(-1.)
    """
    return _folded(torch.add, [_wide(x).sum() for x in _leaves(tree)], 0)


def max(tree: Tree) -> Tensor:
    """The largest element, or -inf if there is none.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.max(x)
    tensor(3.)
    """
    return _folded(torch.maximum, [x.max() for x in _leaves(tree) if x.numel()], -math.inf)


def min(tree: Tree) -> Tensor:
    """The smallest element, or inf if there is none.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.min(x)
    tensor(-4.)
    """
    return _folded(torch.minimum, [x.min() for x in _leaves(tree) if x.numel()], math.inf)


def size(tree: Tree) -> int:
    """The number of elements.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.size(x)
    2
    """
    return builtins.sum([x.numel() for x in _leaves(tree)])


def vdot(tree_x: Tree, tree_y: Tree) -> Tensor:
    """The sum of `conj(x) * y`, in at least float32.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.vdot(x, x)
    tensor(25.)
    """
    products = _map(
        lambda x, y: (_wide(x).conj() * _wide(y).reshape(x.shape)).sum(), tree_x, tree_y
    )
    return _folded(torch.add, _leaves(products), 0)


def norm(tree: Tree, ord: float | str | None = None, squared: bool = False) -> Tensor:
    """`global_norm` in the leaves' dtype, or float32 if that is wider. The default `ord` is 2.

    Args:
        squared: Return its square.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.norm(x)
    tensor(5.)
    """
    if squared and ord in (None, 2):  # Whose derivative at 0 is 0.
        return vdot(tree, tree).real
    order: Any = 2 if ord is None else math.inf if ord in ("inf", "infinity") else ord
    leaves = _leaves(tree)
    wide = reduce(torch.promote_types, [x.real.dtype for x in leaves], torch.float32)
    return (global_norm(leaves, order) ** (2 if squared else 1)).to(wide)


def allclose(
    a: Tree, b: Tree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|a - b| <= atol + rtol * |b|` everywhere, as a 0-d tensor.

    Args:
        a: A pytree of tensors.
        b: The one to compare it with.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: NaN is close to NaN.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.allclose(x, x)
    tensor(True)
    """

    def close(x: Tensor, y: Tensor) -> Tensor:
        common = torch.promote_types(x.dtype, y.dtype)
        return whole(x).to(common).isclose(whole(y).to(common), rtol, atol, equal_nan).all()

    return _folded(torch.logical_and, _leaves(_map(close, a, b)), True)


def zeros_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Zeros in the leaves' shapes.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.zeros_like(x)
    {'w': tensor([0., 0.])}
    """
    return full_like(tree, 0, dtype)


def ones_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Ones in the leaves' shapes.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.ones_like(x)
    {'w': tensor([1., 1.])}
    """
    return full_like(tree, 1, dtype)


def full_like(tree: Tree, fill_value: Any, dtype: torch.dtype | None = None) -> Tree:
    """One value in the leaves' shapes.

    Args:
        fill_value: That value.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.full_like(x, 7.0)
    {'w': tensor([7., 7.])}
    """
    if isinstance(fill_value, Tensor):
        return _map(
            lambda x: (z := torch.zeros_like(x, dtype=dtype)) + fill_value.to(z.dtype), tree
        )
    return _map(lambda x: torch.full_like(x, fill_value, dtype=dtype), tree)


def batch_shape(tree: Tree, shape: Sequence[int] = ()) -> Tree:
    """Copies of the leaves, repeated along new leading dims.

    Args:
        shape: The new dims.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.batch_shape(x, (2,))["w"].shape
    torch.Size([2, 2])
    """
    return _map(lambda x: x.expand((*shape, *x.shape)).clone(), tree)


def split_key_like(rng_key: int, target_tree: Tree) -> Tree:
    """For each leaf an int key of its own, made from this one.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.split_key_like(0, x).keys()
    dict_keys(['w'])
    """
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
    """`sampler(shape, generator=, dtype=, device=)` for each leaf, however that is sharded.

    Args:
        sampler: Such as `torch.randn`.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.random_like(0, x)["w"].shape
    torch.Size([2])
    """

    def draw(x: Tensor, key: Tensor) -> Tensor:
        source = torch.Generator(x.device).manual_seed(int(key))
        values = sampler(x.shape, generator=source, dtype=dtype or x.dtype, device=x.device)
        return form.wrap(form.piece_of(values)) if (form := form_of(x)) else values

    return _map(draw, target_tree, split_key_like(rng_key, target_tree))


def cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    """In this dtype. `None` leaves them as they are.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.cast(x, torch.float16)
    {'w': tensor([ 3., -4.], dtype=torch.float16)}
    """
    return tree if dtype is None else _map(lambda x: x.to(dtype), tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Each leaf in the dtype that it has in the other tree.

    Args:
        other_tree: Another, with the same paths.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.cast_like(x, {"w": torch.ones(2).double()})
    {'w': tensor([ 3., -4.], dtype=torch.float64)}
    """
    return _where_given(tree, _map(lambda x, y: x.to(y.dtype), tree, other_tree))


def dtype(
    tree: Tree, mixed_dtype_handler: Literal["promote", "highest", "lowest"] | None = None
) -> torch.dtype:
    """The leaves' dtype. Where they differ: `"promote"`, `"highest"`, `"lowest"`, or an error.

    Args:
        mixed_dtype_handler: What to return if they differ.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.tree.dtype(x)
    torch.float32
    """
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
    """`(1 - decay) * g**order + decay * moment`, or None where `g` is.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.update_moment(x, x, 0.5, 2)
    {'w': tensor([6., 6.])}
    """
    new = _map(lambda g, m: (1 - decay) * g**order + decay * m, updates, moments)
    return _where_given(updates, new)


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`update_moment`, of the absolute values of complex leaves.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.update_moment_per_elem_norm(x, x, 0.5, 2)
    {'w': tensor([6., 6.])}
    """
    sizes = _map(lambda g: g.abs() if g.is_complex() else g, updates)
    return update_moment(sizes, moments, decay, order)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """`max(abs(g) + eps, decay * moment)`, or None where `g` is.

    Args:
        eps: Added to each magnitude.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.update_infinity_moment(x, x, 0.9, 0.0)
    {'w': tensor([3., 4.])}
    """
    new = _map(lambda g, m: torch.maximum(g.abs() + eps, decay * m), updates, moments)
    return _where_given(updates, new)


def bias_correction(moment: Tree, decay: Scalar, count: int | Tensor) -> Tree:
    """`moment / (1 - decay**count)`.

    Args:
        moment: A tree of moving averages.
        count: The number of values that they have taken in.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.bias_correction(x, 0.5, 1)
    {'w': tensor([ 6., -8.])}
    """
    # With an integer tensor torch would take the power in float32, where 1 - 0.999 has 4 digits.
    steps = count.to(widest(count.device)) if isinstance(count, Tensor) else count
    correction = 1 - decay**steps
    return _map(lambda x: (x / correction).to(x.dtype), moment)
