"""The two kernels behind gradtx: columns of tensors in, tensors out.

`statistics` measures every leaf of a column, and `evaluate` runs an elementwise expression over
several columns. Each has a Triton, a Numba and a plain torch back end. This package is internal:
its names may change in any release.
"""

from gradtx_kernels.columns import PLAIN, Blank, Column, Leaves, Packed, Packing
from gradtx_kernels.elementwise import evaluate
from gradtx_kernels.expression import Expr, read, where
from gradtx_kernels.internals import CUDAGRAPH_UNSAFE, any_requires_grad, observed, transformed
from gradtx_kernels.memory import empty, upload
from gradtx_kernels.norms import combine, widest
from gradtx_kernels.program import Lowering
from gradtx_kernels.recogniser import Recogniser
from gradtx_kernels.statistics import statistics

__all__ = [
    "CUDAGRAPH_UNSAFE",
    "PLAIN",
    "Blank",
    "Column",
    "Expr",
    "Leaves",
    "Lowering",
    "Packed",
    "Packing",
    "Recogniser",
    "any_requires_grad",
    "combine",
    "empty",
    "evaluate",
    "observed",
    "read",
    "statistics",
    "transformed",
    "upload",
    "where",
    "widest",
]
