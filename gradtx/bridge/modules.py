"""From a module to a tree of parameters, and back."""

import torch
from torch import Tensor

from gradtx.layout.paths import Tree, listed, named, nearest


def params(model: torch.nn.Module) -> dict[str, Tensor]:
    """A module's trainable parameters by name: detached, sharing its memory, each tie once.

    >>> list(gx.params(torch.nn.Linear(2, 3)))
    ['weight', 'bias']
    """
    return {name: p.detach() for name, p in trainable(model).items()}


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, not {type(model).__name__}; pass the model itself"
        )
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def assign(model: torch.nn.Module, params: Tree) -> None:
    """Copy a tree of parameters into a module. Those that it leaves out, or gives as `None`, stay.

    >>> model = torch.nn.Linear(1, 1)
    >>> gx.assign(model, {"bias": torch.tensor([2.0])})
    >>> model.bias.item()
    2.0
    """
    targets = dict(model.named_parameters(remove_duplicate=False))
    values = {name: value for name, value in named(params).items() if value is not None}
    if unknown := [name for name in values if name not in targets]:
        raise ValueError(
            f"the module has no parameter {listed(unknown)}; {nearest(unknown[0], list(targets))}"
        )
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.shape != targets[name].shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{name!r} must be a tensor of shape {tuple(targets[name].shape)}, not {found}"
            )
    with torch.no_grad():
        for name, value in values.items():
            targets[name].copy_(value)
