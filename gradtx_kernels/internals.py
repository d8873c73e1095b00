"""Every use of torch's private API in this package."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

_functorch = torch._C._functorch
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms_active = torch._C._are_functorch_transforms_active
_is_nested = attrgetter("is_nested")


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return _transforms_active() or forward_ad._current_level >= 0


def differentiating() -> bool:
    """Whether a running transform takes derivatives, which `vmap` does not."""
    kinds = (interpreter.key().name for interpreter in _functorch.get_interpreter_stack() or ())
    return not {"Grad", "Jvp"}.isdisjoint(kinds) or forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a dispatch mode, such as the compiler's tracer, has to see every operation."""
    return torch.compiler.is_dynamo_compiling() or _dispatch_modes() > 0


def eager() -> bool:
    """Whether tensors are ordinary ones: neither `observed` nor `transformed`."""
    return not (_dispatch_modes() or _transforms_active() or forward_ad._current_level >= 0)


def differentiated(tensor: torch.Tensor) -> bool:
    """Whether autograd or any running transform may take a derivative through it."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad or forward_ad._current_level >= 0


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain CPU tensor behind any `torch.func` wrappers. None if traced or not on the CPU.

    Under `vmap` it holds the values of all members.
    """
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_functionaltensor(tensor):
            return None
        tensor = _functorch.get_unwrapped(tensor)
    plain = type(tensor) is torch.Tensor and tensor.is_cpu
    return tensor if plain and not (observed() or torch._C._is_tracing()) else None


def values_of(tensor: torch.Tensor) -> Any:
    """A tensor's values as a number, or as nested lists under `vmap`. It waits for the device."""
    plain = torch.func.debug_unwrap(tensor)
    with torch._C._DisableFuncTorch():
        return plain.tolist()


def values_at_hand(tensor: torch.Tensor) -> Any:
    """A float64 array, with `vmap`'s dims first. None if on a device, differentiated or traced."""
    values = readable(tensor)
    if values is None or differentiated(tensor):
        return None
    if not transformed():
        return values.numpy().astype(np.float64)
    with torch._C._DisableFuncTorch():
        array = values.numpy().astype(np.float64)
    if array.ndim > tensor.ndim and not array.size:
        return None
    dims, inner = list(range(array.ndim)), []
    while tensor is not values:
        inner += [_functorch.maybe_get_bdim(tensor)] if _functorch.is_batchedtensor(tensor) else []
        tensor = _functorch.get_unwrapped(tensor)
    batch = [dims.pop(dim) for dim in reversed(inner)]
    return array.transpose(batch + dims)


def added(xs: list[torch.Tensor], ys: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The sums of `xs` and `ys`, pair by pair.

    `_foreach_add` is one operation and one autograd node, but `vmap` has no rule for it.
    """
    if transformed() or observed():
        return list(map(torch.add, xs, ys))
    return torch._foreach_add(xs, ys)


def is_virtual_zero(tensor: torch.Tensor) -> bool:
    """Whether autograd made this tensor of zeros without giving it memory."""
    return tensor._is_zerotensor()


def any_requires_grad(values: Sequence[Any]) -> bool:
    """Whether any tensor among the values requires grad, in one native call."""
    return torch._C._any_requires_grad(*values)


def lookalike_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A native test of whether its arguments are like `tensors`.

    It compares types, dtypes, devices, shapes, strides, dispatch keys and `requires_grad`. It is
    Dynamo's guard, and keeps none of the tensors alive.
    """
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def fits(*values: Any) -> bool:
        try:  # The guard aborts the process on a nested tensor.
            return not any(map(_is_nested, values)) and check(*values)
        except AttributeError:
            return False

    return fits


# Raises the versions of a list of tensors, so that autograd knows that they were written to.
note_writes = torch._C._increment_version

# Symbols are looked up through its dependencies, so this finds the OpenMP that torch uses.
TORCH_LIBRARY = torch._C.__file__

# Inductor leaves an operation with this tag out of CUDA graphs.
CUDAGRAPH_UNSAFE = torch._C.Tag.cudagraph_unsafe
