"""Every use of torch's private API in this package."""

import torch
from torch.autograd import forward_ad


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a dispatch mode, such as the compiler's tracer, has to see every operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_virtual_zero(tensor: torch.Tensor) -> bool:
    """Whether autograd made this tensor of zeros without giving it memory."""
    return tensor._is_zerotensor()


# Inductor leaves an operation with this tag out of CUDA graphs.
CUDAGRAPH_UNSAFE = torch._C.Tag.cudagraph_unsafe
