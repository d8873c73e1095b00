"""Plain torch: any device, differentiable, and the oracle for the other back ends."""

from gradtx_kernels.torch_backend.elementwise import compute, elementwise
from gradtx_kernels.torch_backend.statistics import statistics

__all__ = ["compute", "elementwise", "statistics"]
