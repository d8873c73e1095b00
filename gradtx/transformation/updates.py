"""`apply_updates`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradtx.layout.aliasing import identity
from gradtx.layout.paths import Tree, TreeT, listed
from gradtx.layout.walk import by_path, filled
from gradtx_kernels.internals import transformed


def apply_updates(params: TreeT, updates: Tree) -> TreeT:
    """Add updates to parameters. Each keeps its dtype, and tied names stay one tensor.

    It is a plain addition, which rounds to the nearest. For half-precision parameters use
    `tx.step`, or put `master_weights` in the chain.

    >>> gx.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
    {'w': tensor([1.5000, 0.0000])}
    """
    values, by_name = by_path(params), by_path(updates)
    if odd := sorted(set(values) ^ set(by_name)):
        raise ValueError(
            f"only one of params and updates has {listed(odd)}; pass trees with the same paths"
        )
    done: dict[Hashable, Any] = {}
    for name, update in by_name.items():
        if values[name] is not None and update is not None:
            # A tied weight has one update under all its names.
            key = identity(values[name]), update
            if key not in done:
                done[key] = _add(name, values[name], update)
            values[name] = done[key]
    return filled(params, values)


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
    if param.itemsize == 1:  # float8 has no arithmetic.
        return (param.float() + update.float()).to(param.dtype)
    return (param + update).to(param.dtype)
