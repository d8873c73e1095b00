"""Walking a tree in plain Python, for the code that Dynamo traces.

Some releases of Dynamo cannot trace optree's flattening. These give the same paths.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.internals import NAMESPACE
from gradtx.layout.paths import Tree, dotted, is_flat


def mapped(function: Callable[[str, Any], Any], tree: Tree, path: tuple[Any, ...] = ()) -> Tree:
    """The tree with `function(dotted path, leaf)` for each leaf, None included."""
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        return kind([(key, mapped(function, child, (*path, key))) for key, child in tree.items()])
    if kind is list or kind is tuple:
        return kind([mapped(function, child, (*path, i)) for i, child in enumerate(tree)])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        pairs = zip(tree._fields, tree, strict=True)
        return kind(*[mapped(function, child, (*path, field)) for field, child in pairs])
    simple = tree is None or isinstance(tree, (Tensor, str, int, float))
    if simple or optree.tree_is_leaf(tree, namespace=NAMESPACE):
        return function(dotted(path), tree)
    children, metadata, entries, rebuild = optree.tree_flatten_one_level(tree, namespace=NAMESPACE)
    pairs = zip(entries, children, strict=True)
    return rebuild(metadata, [mapped(function, child, (*path, entry)) for entry, child in pairs])


def by_path(tree: Tree) -> dict[str, Any]:
    if _is_by_path(tree):
        return tree.copy()
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        if path in found:
            raise ValueError(f"two leaves have the path {path!r}; rename one")
        found[path] = leaf
        return leaf

    mapped(note, tree)
    return found


def filled(tree: Tree, values: dict[str, Any]) -> Tree:
    """The tree's containers, with these values by path and None elsewhere."""
    if _is_by_path(tree):
        return dict(zip(tree, map(values.get, tree), strict=True))
    return mapped(lambda path, _: values.get(path), tree)


def _is_by_path(tree: Tree) -> bool:
    """Whether the tree is a flat dict of tensors by name, which needs no walk."""
    return (
        not torch.compiler.is_dynamo_compiling() and is_flat(tree) and {*map(type, tree)} == {str}
    )
