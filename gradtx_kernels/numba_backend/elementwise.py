"""A program printed as a Numba kernel."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from gradtx_kernels.blocks import address_table, block_table
from gradtx_kernels.columns import Column
from gradtx_kernels.numba_backend.build import BLOCK, build
from gradtx_kernels.numba_backend.threads import launch
from gradtx_kernels.program import Program

_TEMPLATE = """
cast = constant = {dtype}

def kernel(args):
    scalars = pointer(args[4], 0, float64)
    {scalars}
    while True:
        b = claim(args)
        if b >= args[1]:
            return
        block = pointer(args[2], 3 * b, int64)
        addresses = pointer(args[3], {count} * block[0], int64)
        {pointers}
        for i in range(block[2]):
            {body}
"""


@cache
def _kernel(program: Program) -> Any:
    source = _TEMPLATE.format(
        dtype=program.dtype,
        count=len(program.columns),
        scalars="\n    ".join(f"s{i} = cast(scalars[{i}])" for i in range(program.scalars)),
        pointers="\n        ".join(
            f"c{i} = pointer(addresses[{i}], block[1], {dtype})"
            for i, dtype in enumerate(program.columns)
        ),
        body="\n            ".join(program.lines("c{}[i]", "c{}[i] = {}")),
    )
    return build(source)


def elementwise(program: Program, columns: Sequence[Column], scalars: Tensor) -> None:
    sizes = columns[0].sizes
    blocks, values = block_table(sizes, BLOCK)[0], scalars.detach().contiguous().numpy()
    launch(_kernel(program), sum(sizes), len(blocks), blocks, address_table(columns), values)
