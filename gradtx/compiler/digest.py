"""One number that stands for many, so that ranks can compare them cheaply."""

import math
from collections.abc import Sequence

from gradtx.core.value import Value, lift, minimum
from gradtx_kernels import ir


def digest_of(numbers: Sequence[Value]) -> Value:
    """A weighted sum of the numbers' logarithms.

    With logarithms, a relative change shows as much in a tiny epsilon as in a huge bound.
    """
    digest = lift(0)
    for i, x in enumerate(numbers):
        size = x.sign() * (minimum(abs(x), 1e30) * 1e30 + 1).log()
        if leaves := size.node.extent:
            assert isinstance(leaves, tuple)
            weights = ir.vector((1.5 + math.sin(leaf) / 2 for leaf in leaves), leaves)
            size = Value(ir.node("sum", (size * Value(weights)).node)) / len(leaves)
        digest += 0 if leaves == () else size * (1.5 + math.cos(i) / 2)
    return digest
