"""A program printed as a Numba kernel."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from torch import Tensor

from gradtx_kernels.blocks import block_table
from gradtx_kernels.columns import Column
from gradtx_kernels.numba_backend.launch import BLOCK, build, launch
from gradtx_kernels.program import Program

_TEMPLATE = """
cast = constant = {dtype}

def kernel(counter, blocks, addresses, scalars):
    {scalars}
    while True:
        b = claim(counter)
        if b >= len(blocks):
            return
        leaf, start = blocks[b, 0], blocks[b, 1]
        {pointers}
        for i in range(blocks[b, 2]):
            {body}
"""


@cache
def _kernel(program: Program) -> Callable[..., None]:
    source = _TEMPLATE.format(
        dtype=program.dtype,
        scalars="\n    ".join(f"s{i} = cast(scalars[{i}])" for i in range(program.scalars)),
        pointers="\n        ".join(
            f"c{i} = pointer(addresses[{i}, leaf], start, {dtype})"
            for i, dtype in enumerate(program.columns)
        ),
        body="\n            ".join(program.lines("c{}[i]", "c{}[i] = {}")),
    )
    return build(source, "void(i8[::1], i8[:, ::1], i8[:, ::1], f8[::1])")


def elementwise(program: Program, columns: Sequence[Column], scalars: Tensor) -> None:
    sizes = columns[0].sizes
    addresses = np.stack([column.addresses for column in columns])
    tables = block_table(sizes, BLOCK)[0], addresses, scalars.detach().contiguous().numpy()
    launch(_kernel(program), sum(sizes), columns, *tables)
