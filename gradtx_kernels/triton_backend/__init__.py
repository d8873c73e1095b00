"""Triton: kernels for the GPU, which its interpreter also runs on CPU tensors."""

from gradtx_kernels.triton_backend.elementwise import elementwise
from gradtx_kernels.triton_backend.launch import accepts
from gradtx_kernels.triton_backend.statistics import statistics

__all__ = ["accepts", "elementwise", "statistics"]
