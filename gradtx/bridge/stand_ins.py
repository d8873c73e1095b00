"""Plain tensors that a step works on in place of parameters that it cannot take as they are."""

from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import is_dtensor


def is_opaque(param: Tensor) -> bool:
    """Whether `param` is a subclass with its own arithmetic, such as a quantised weight."""
    own: Any = type(param).__torch_dispatch__
    return own is not Tensor.__torch_dispatch__ and not is_dtensor(param)


def as_real(x: Any) -> Any:
    """A real view of a complex tensor, as torch's optimizers train its two parts separately."""
    return torch.view_as_real(x.resolve_conj()) if x is not None and x.is_complex() else x


def zeros_for(param: Tensor) -> Tensor:
    wide = torch.promote_types(param.dtype, torch.float32)
    return torch.zeros(param.shape, dtype=wide, device=param.device)


def values_of(name: str, param: Tensor) -> Tensor:
    """An opaque parameter's values as a plain tensor, read with an op that torch.optim uses."""
    for read in (lambda: zeros_for(param).add(param), lambda: param.mul(1)):
        try:
            values = read()
        except (NotImplementedError, TypeError):
            continue
        if not is_opaque(values):
            return values.to(torch.promote_types(param.dtype, torch.float32), copy=True)
    raise TypeError(
        f"the chain reads the weights, and {name!r} is a {type(param).__name__} that neither `add` "
        "nor `mul` turns into a plain tensor; give it one of them, or drop the weight decay"
    )


def add_to(param: Tensor, change: Tensor) -> None:
    """Add `change` to an opaque parameter with `addcdiv_`, which it supports for torch's Adam."""
    change = change.to(param.dtype)
    param.addcdiv_(change, change.new_ones(()).expand_as(change))
