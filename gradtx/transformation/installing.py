"""Having a module compute with the parameters of a functional loop."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import is_dtensor
from gradtx.internals import reparametrize
from gradtx.layout.aliasing import identity


def installed_in(module: torch.nn.Module, tensors: dict[str, Any]) -> AbstractContextManager[Any]:
    known = module.named_parameters(remove_duplicate=False)
    values = {id(param): tensors[name] for name, param in known if tensors.get(name) is not None}
    # Each slot once: one of a reused submodule would otherwise be restored wrongly.
    own = {
        f"{prefix}.{name}" if prefix else name: values[id(param)]
        for prefix, part in module.named_modules()
        for name, param in part.named_parameters(recurse=False, remove_duplicate=False)
        if id(param) in values
    }
    if not own:
        raise ValueError(
            "module= has no parameter with any of these paths; pass the module that they came from"
        )
    return reparametrize(module, own, tie_weights=False)


def gathers_its_own(module: torch.nn.Module | None, weights: Mapping[str, Tensor]) -> bool:
    """Whether FSDP2 runs it, which takes no other parameters and fills their `.grad`."""
    if module is None or not any(map(is_dtensor, weights.values())):
        return False
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(part, FSDPModule) for part in module.modules())


def own_parameters(module: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The module's parameters that share memory with these."""
    own = {identity(param): param for param in module.parameters()}
    for name, weight in weights.items():
        if (param := own.get(identity(weight))) is None or param.grad is not None:
            raise ValueError(
                f"FSDP2 computes with the module's own parameters, and {name!r} is none of them or "
                "has a .grad; pass gx.params(model) after zero_grad(), and step with donate=True"
            )
    return {name: own[identity(weight)] for name, weight in weights.items()}
