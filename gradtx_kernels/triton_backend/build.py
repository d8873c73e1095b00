"""Printed kernels as Triton functions."""

from typing import Any

from gradtx_kernels.cache import load

_HEADER = """
from gradtx_kernels.triton_backend.functions import *
from gradtx_kernels.triton_backend.prelude import *
from gradtx_kernels.triton_backend.reductions import vector_norm, vector_sum

@triton.jit
def cast(x):
    return x.to(tl.{dtype})

@triton.jit
"""


def build(name: str, parameters: str, dtype: str, body: list[str]) -> Any:
    """A kernel of the frame and `parameters`, with arithmetic in `dtype`."""
    source = "\n    ".join([f"def {name}(frame, {parameters}):", *body])
    return getattr(load(_HEADER.format(dtype=dtype) + source + "\n"), name)
