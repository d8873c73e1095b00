"""Every use of torch's private API in this package, but for Dynamo's, which is in `dynamo`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any

import torch.utils._cxx_pytree  # Mirrors torch's pytree nodes in optree's NAMESPACE.
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._subclasses.fake_tensor import FakeTensor, fake_tensor_tls
from torch.autograd.graph import _engine_run_backward
from torch.nn.utils.stateless import _reparametrize_module as reparametrize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import MappingKey, register_pytree_node

from gradtx_kernels.internals import eager

__all__ = [
    "NAMESPACE",
    "MappingKey",
    "called_by_dcp",
    "closures_allowed",
    "flat_mesh",
    "optimizer_hooks",
    "outside_transforms",
    "register_pytree_node",
    "registries",
    "reparametrize",
    "step_is_watched",
    "with_piece",
]

NAMESPACE = "torch"
_DCP = "torch.distributed.checkpoint"


def compiler_is_running() -> bool:
    """Also when asked from Dynamo's own code, where torch 2.11's `is_compiling` is false."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


@contextmanager
def closures_allowed() -> Iterator[None]:
    """While tracing, let a schedule or a user's transform use real tensors that it closes over."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is FakeTensor


def require(holds: torch.Tensor, message: str) -> None:
    """A check that a graph can hold, of all of `vmap`'s members. It does not wait for a GPU."""
    holds = torch.func.debug_unwrap(holds)
    with outside_transforms():
        torch._assert_async(holds.all(), message)


def flat_mesh(mesh: Any) -> Any:
    """Several dims of a mesh as one. torch makes the process group once and keeps it."""
    return mesh._flatten()


def with_piece(dtensor: Any, piece: torch.Tensor) -> Any:
    """A DTensor like this one around another local tensor, wherever that lies."""
    return type(dtensor)(piece, dtensor._spec, requires_grad=False)


def local_pieces(values: Sequence[Any]) -> list[Any]:
    """Each DTensor's local tensor, and other values as they are. `to_local` is 30 times slower."""
    return list(map(getattr, values, repeat("_local_tensor"), values))


def dtensor_specs(values: Sequence[Any]) -> list[Any]:
    """Each DTensor's mesh, placements and shape as one object, and None for other values."""
    return list(map(getattr, values, repeat("_spec"), repeat(None)))


def registries(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its parameters and submodules: far quicker to watch than to walk."""
    return [held for part in model.modules() for held in (part._parameters, part._modules)]


def own_registry(module: torch.nn.Module) -> dict[str, Any]:
    """The dict of its own parameters. Unlike `setattr`, it takes any tensor."""
    return module._parameters


def optimizer_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Any]:
    """Those that hosts have registered, as with `register_state_dict_pre_hook`."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


def hand_over_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Give `new` the hooks around `old`'s step, and tell `old`'s schedulers that it is stepped."""
    new._optimizer_step_pre_hooks.update(old._optimizer_step_pre_hooks)
    new._optimizer_step_post_hooks.update(old._optimizer_step_post_hooks)
    vars(old)["_opt_called"] = True


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that costs nothing until one of the two is written to, where torch can make one."""
    if type(tensor) is torch.Tensor and eager() and tensor.layout == torch.strided:
        with suppress(RuntimeError):  # Its memory is shared with another process, or a file's.
            return torch._lazy_clone(tensor)
    return tensor.clone()


def is_untouched(copy: torch.Tensor) -> bool:
    """Whether a `copy_on_write` still shares its memory, and so has not been written to."""
    shares = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    return type(copy) is torch.Tensor and eager() and shares(copy)


def version_of(tensor: Any) -> int | None:
    """It rises whenever a tensor is written to."""
    return getattr(tensor, "_version", None)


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
    """Whether torch.distributed.checkpoint is the caller, and so all ranks make this call.

    It uses the same methods as any other host, so only the stack shows it.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_DCP):
        frame = frame.f_back
    return frame is not None


def before_dcp_plans(edit: Callable[[dict[str, Any], Any], None]) -> None:
    """If `dcp.load` is the caller, have it `edit` the entries to read, given the folder's keys.

    It hands its planner to nothing that it loads into, so only the stack shows it.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "set_up_planner":
        frame = frame.f_back
    planner = frame and frame.f_locals.get("self")
    if planner is None or not hasattr(planner, "allow_partial_load"):
        return
    plan = planner.create_local_plan

    def edited() -> Any:
        vars(planner).pop("create_local_plan", None)  # The planner may be used again.
        edit(planner.state_dict, planner.metadata.state_dict_metadata)
        return plan()

    planner.create_local_plan = edited


def run_backward(loss: torch.Tensor, inputs: Sequence[torch.Tensor] = ()) -> Any:
    """`torch.autograd.grad` with `allow_unused`, or without inputs `loss.backward()`.

    Their checks of arguments in general take a twentieth of a small model's whole loop.
    """
    if type(loss) is not torch.Tensor or loss.ndim or not loss.requires_grad or loss.is_complex():
        return torch.autograd.grad(loss, inputs, allow_unused=True) if inputs else loss.backward()
    roots = (loss,), (torch.ones_like(loss),)
    return _engine_run_backward(
        *roots, False, False, tuple(inputs), True, accumulate_grad=not inputs
    )


def creation_order(node: Any) -> int:
    """Backward runs the nodes of a graph from the last that was made to the first."""
    return node._sequence_nr()


@contextmanager
def untraced() -> Iterator[None]:
    """Real tensors, whatever tracer or `torch.func` transform is running."""
    with _disable_current_modes(), outside_transforms():
        yield


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a custom operator, where torch has turned it off."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch.enable_grad():
        yield
