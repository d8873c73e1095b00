"""Triton: kernels for the GPU, which its interpreter also runs on CPU tensors."""

from gradtx_kernels.triton_backend.axes import reduction
from gradtx_kernels.triton_backend.elementwise import block, elementwise
from gradtx_kernels.triton_backend.frames import frame
from gradtx_kernels.triton_backend.launch import accepts, is_atomic, joined, stream
from gradtx_kernels.triton_backend.reductions import fold
from gradtx_kernels.triton_backend.scalar import scalars

__all__ = [
    "accepts",
    "block",
    "elementwise",
    "fold",
    "frame",
    "is_atomic",
    "joined",
    "reduction",
    "scalars",
    "stream",
]
