"""Which tensors a kernel can walk by their address, and in which order."""

from collections.abc import Sequence
from ctypes import c_double

import torch
from torch import Tensor

from gradtx_kernels.internals import is_virtual_zero

PLAIN = {Tensor, torch.nn.Parameter}

# A tensor's dims from the slowest in memory to the fastest. () is row-major.
Order = tuple[int, ...]


def order_of(tensor: Tensor) -> Order:
    """The order of a tensor's dims in memory, or () if it is row-major or not dense."""
    if tensor.is_contiguous():
        return ()
    order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else ()


def flat(tensor: Tensor, order: Order) -> Tensor:
    """The tensor's elements in this order, as a view if its memory has that order."""
    tensor = tensor.permute(order) if order else tensor
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def shaped(values: Tensor, shape: Sequence[int], order: Order) -> Tensor:
    """The inverse of `flat`, as a view."""
    if not order:
        return values.view(tuple(shape))
    back = sorted(range(len(order)), key=order.__getitem__)
    return values.view([shape[dim] for dim in order]).permute(back)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`tensor.reshape(shape)`, without the microseconds of a view that changes nothing."""
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def lies_in(tensor: Tensor, order: Order) -> bool:
    """Whether the tensor is dense in this order, with no pending negation or conjugation."""
    ordered = tensor.permute(order) if order else tensor
    return ordered.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def arranged(tensor: Tensor, order: Order) -> Tensor:
    """The tensor if its memory has this order, and otherwise a copy that has."""
    if lies_in(tensor, order):
        return tensor
    ordered = tensor.permute(order) if order else tensor
    copy = ordered.clone(memory_format=torch.contiguous_format)
    return shaped(copy.view(-1), tensor.shape, order)


def addressable(tensor: Tensor) -> bool:
    """Whether a kernel may follow the tensor's address. It raises if the memory was freed.

    Autograd's zeros without memory pass: their address is 0, for which kernels read zeros.
    """
    address = tensor.data_ptr()
    if address == 0 and tensor.numel() and not is_virtual_zero(tensor):
        raise ValueError("a tensor's memory has been freed; pass tensors that still hold values")
    # CPUs load from any address, and weights that are mapped from a file may lie at odd ones.
    return tensor.is_cpu or address % tensor.itemsize == 0


def number_at(numbers: Tensor, i: int) -> float:
    """An entry of a plain, contiguous float64 vector on the CPU, far quicker than by indexing."""
    if not (address := numbers.data_ptr()) and addressable(numbers):
        return 0.0
    return c_double.from_address(address + 8 * i).value
