"""Every use of torch's private API in this package."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.utils._cxx_pytree  # Mirrors torch's pytree nodes in optree's NAMESPACE.
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch.nn.utils.stateless import _reparametrize_module as reparametrize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import MappingKey, register_pytree_node

__all__ = [
    "NAMESPACE",
    "MappingKey",
    "called_by_dcp",
    "called_by_grad_scaler",
    "closures_allowed",
    "flat_mesh",
    "optimizer_hooks",
    "register_pytree_node",
    "registries",
    "reparametrize",
    "step_is_watched",
    "with_piece",
]

NAMESPACE = "torch"
_DCP = "torch.distributed.checkpoint"


@contextmanager
def closures_allowed() -> Iterator[None]:
    """While tracing, let a schedule or a user's transform use real tensors that it closes over."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def flat_mesh(mesh: Any) -> Any:
    """Several dims of a mesh as one. torch makes the process group once and keeps it."""
    return mesh._flatten()


def with_piece(dtensor: Any, piece: torch.Tensor) -> Any:
    """A DTensor like this one around another local tensor, wherever that lies."""
    return type(dtensor)(piece, dtensor._spec, requires_grad=False)


def registries(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its parameters and submodules: far quicker to watch than to walk."""
    return [held for part in model.modules() for held in (part._parameters, part._modules)]


def optimizer_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Any]:
    """Those that hosts have registered, as with `register_state_dict_pre_hook`."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks or a profiler need torch's wrapper of `step`, which a small step notices."""
    return bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch.autograd._profiler_enabled()
    )


def called_by_dcp() -> bool:
    """Whether torch.distributed.checkpoint is the caller, and so all ranks make this call."""
    return _called_by(_DCP)


def called_by_grad_scaler() -> bool:
    return _called_by(torch.amp.GradScaler.__module__)


def _called_by(module: str) -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(module):
        frame = frame.f_back
    return frame is not None
