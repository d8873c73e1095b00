"""Making a rule that runs on real tensors mean what it does in a kernel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx_kernels.torch_backend.shortcuts import root


class FlatRootAtZero(TorchFunctionMode):
    """Gives `sqrt` a derivative of 0 at 0, as it has in a fused rule."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_root = func in (torch.sqrt, Tensor.sqrt) and not kwargs
        return root(*args) if is_root else func(*args, **(kwargs or {}))


def without_autocast(device: str) -> AbstractContextManager[Any]:
    """Turn autocast off, so that a step inside the model's autocast block still uses float32."""
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def as_result(stage: str, path: str, what: str, value: Any, like: Tensor) -> Tensor:
    """A rule's real result, with the dtype, device and shape of the argument that it replaces."""
    if type(value) is not Tensor or (value.dtype, value.device) != (like.dtype, like.device):
        value = torch.as_tensor(value, device=like.device).to(like.dtype)
    if value.shape == like.shape:
        return value
    try:
        return value.expand(torch.broadcast_shapes(value.shape, like.shape)).reshape(like.shape)
    except RuntimeError:
        raise ValueError(
            f"{stage} returned the shape {tuple(value.shape)} for {what} of {path!r}; return "
            f"{tuple(like.shape)}"
        ) from None
