"""`apply_updates`."""

from collections.abc import Hashable
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.internals import NAMESPACE
from gradtx.layout.aliasing import identity
from gradtx.layout.paths import Tree, dotted, listed
from gradtx_kernels import transformed


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add updates to parameters. Each keeps its dtype, and tied names stay one tensor.

    >>> gx.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
    {'w': tensor([1.5000, 0.0000])}
    """
    paths, leaves, spec = optree.tree_flatten_with_path(
        params, none_is_leaf=True, namespace=NAMESPACE
    )
    where, values, _ = optree.tree_flatten_with_path(
        updates, none_is_leaf=True, namespace=NAMESPACE
    )
    names, by_name = [dotted(p) for p in paths], dict(zip(map(dotted, where), values, strict=True))
    if odd := sorted(set(names) ^ set(by_name)):
        raise ValueError(
            f"only one of params and updates has {listed(odd)}; pass trees with the same paths"
        )
    done: dict[Hashable, Any] = {}
    results = []
    for name, param in zip(names, leaves, strict=True):
        update = by_name[name]
        if param is not None and update is not None:
            # A tied weight has one update under all its names.
            key = identity(param), id(update)
            if key not in done:
                done[key] = _add(name, param, update)
            param = done[key]
        results.append(param)
    return optree.tree_unflatten(spec, results)


def _add(name: str, param: Tensor, update: Tensor) -> Tensor:
    if update.shape != param.shape:
        raise ValueError(
            f"the update {name!r} has the shape {tuple(update.shape)}, but its parameter has "
            f"{tuple(param.shape)}; nothing is broadcast"
        )
    if not (param.is_floating_point() or param.is_complex()):
        return param
    if isinstance(param, torch.nn.Parameter) and not param.requires_grad:
        return param
    if not (transformed() or update.requires_grad) and param.is_leaf:
        param = param.detach()
    return (param + update).to(param.dtype)
