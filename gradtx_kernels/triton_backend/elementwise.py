"""A program printed as a Triton kernel."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from gradtx_kernels.blocks import address_table
from gradtx_kernels.cache import load
from gradtx_kernels.columns import Column
from gradtx_kernels.memory import upload
from gradtx_kernels.program import Program
from gradtx_kernels.triton_backend.launch import launch, tables

BLOCK = 1 << 13

_TEMPLATE = """
from gradtx_kernels.triton_backend.prelude import *

TILE = tl.constexpr(1024)

@triton.jit
def cast(x):
    return x.to(tl.{dtype})

@triton.jit
def constant(x: tl.constexpr):
    return tl.full([TILE], x, tl.{dtype})

@triton.jit
def kernel(blocks, addresses, scalars):
    row = blocks + 3 * tl.program_id(0).to(tl.int64)
    leaf, start, n = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    at = tl.arange(0, TILE)
    {setup}
    whole = tl.where(({addresses}) % 16 == 0, n // TILE * TILE, 0)
    for i in range(0, whole, TILE):
        {body}
    for i in range(whole, n, TILE):
        mask = i + at < n
        {tail}
"""


@cache
def kernel_for(program: Program) -> Any:
    count = len(program.columns)
    setup = [f"s{i} = tl.broadcast_to(cast(tl.load(scalars + {i})), [TILE])"
             for i in range(program.scalars)]  # fmt: skip
    for i, dtype in enumerate(program.columns):
        setup += [
            f"a{i} = tl.load(addresses + leaf * {count} + {i})",
            f"c{i} = pointer(a{i}, start, {dtype})",
            f"w{i} = vectors(c{i})",
        ]
    body = program.lines("tl.load(w{} + i + at)", "tl.store(w{} + i + at, {})")
    tail = program.lines("tl.load(c{} + i + at, mask)", "tl.store(c{} + i + at, {}, mask)")
    source = _TEMPLATE.format(
        dtype=program.dtype,
        setup="\n    ".join(setup),
        addresses=" | ".join(f"a{i}" for i in range(count)),
        body="\n        ".join(body),
        tail="\n        ".join(tail),
    )
    return load(source).kernel


def elementwise(program: Program, columns: Sequence[Column], scalars: Tensor) -> None:
    device = columns[0].device
    blocks, _ = tables(columns[0].sizes, BLOCK, device)
    addresses = upload(address_table(columns), device)
    launch(kernel_for(program), len(blocks), device, blocks, addresses, scalars)
