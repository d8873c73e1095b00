"""The elementwise kernel: any number of expressions, in one pass over all leaves."""

import ast
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradtx_kernels import torch_backend
from gradtx_kernels.columns import Blank, Column, Packing, column, packing_of
from gradtx_kernels.dispatch import choose, needs_autograd
from gradtx_kernels.expression import Operand
from gradtx_kernels.internals import CUDAGRAPH_UNSAFE, observed
from gradtx_kernels.memory import prepare
from gradtx_kernels.norms import widest
from gradtx_kernels.program import Lowering, Program


def evaluate(
    stores: Sequence[tuple[Operand, Column | Blank]], dtype: torch.dtype, device: torch.device
) -> list[Column]:
    """Compute each value in `dtype` and store it, over a column or in a new one.

    All of an element's reads come before its writes, so a column may be both read and written.
    Written columns must not overlap any other. Returns the written columns.
    """
    lowering = Lowering()
    program = lowering.program(stores, dtype)
    operands, wide = lowering.columns, widest(device)
    values = [s if s.dtype == wide and s.device == device else s.to(device, wide)
              for s in lowering.scalars]  # fmt: skip
    fresh = tuple(i for i, operand in enumerate(operands) if isinstance(operand, Blank))

    if needs_autograd([c for c in operands if not isinstance(c, Blank)], values):
        if len(fresh) != len(stores):
            raise ValueError("cannot write in place while differentiating or under vmap")
        results = zip(*torch_backend.compute(program, operands, values, device), strict=True)
        return [operands[c].holding(r) for (_, c), r in zip(program.stores, results, strict=True)]

    columns = [c.allocate(device) if isinstance(c, Blank) else c for c in operands]
    scalars = torch.stack(values) if values else torch.zeros(1, dtype=wide, device=device)
    if observed():
        _through_op(program, columns, scalars, fresh)
    else:
        _run(program, columns, scalars, fresh)
    return [columns[c] for _, c in program.stores]


def _run(program: Program, columns: list[Column], scalars: Tensor, fresh: Sequence[int]) -> None:
    backend = choose(columns, fusable=program.fusable)
    for i in fresh:
        prepare(columns[i])
    if backend is torch_backend:
        backend.elementwise(program, columns, scalars)
        return
    regular = [c.regular() for c in columns]
    backend.elementwise(program, regular, scalars)
    for _, c in program.stores:
        for i in columns[c].irregular:
            columns[c].tensors[i].copy_(regular[c].tensors[i])
        if c not in fresh:
            torch.autograd.graph.increment_version(columns[c].tensors)


def _through_op(
    program: Program, columns: list[Column], scalars: Tensor, fresh: Sequence[int]
) -> None:
    written = {c for _, c in program.stores}
    reads = [t for i, c in enumerate(columns) if i not in written for t in c.tensors]
    writes = [t for i, c in enumerate(columns) if i in written for t in c.tensors]
    forms = [(len(c.tensors), (p := packing_of(c)) and astuple(p)) for c in columns]
    _elementwise_op(reads, writes, scalars, repr((tuple(program), forms, fresh)))


@lru_cache(maxsize=256)
def _parse(spec: str) -> tuple[Program, list[tuple[int, Any]], Sequence[int]]:
    program, forms, fresh = ast.literal_eval(spec)
    return Program(*program), [(n, fields and Packing(*fields)) for n, fields in forms], fresh


@torch.library.custom_op("gradtx::elementwise", mutates_args=("writes",), tags=(CUDAGRAPH_UNSAFE,))
def _elementwise_op(reads: list[Tensor], writes: list[Tensor], scalars: Tensor, spec: str) -> None:
    program, forms, fresh = _parse(spec)
    written = {c for _, c in program.stores}
    sources = iter(reads), iter(writes)
    columns = [
        column([next(sources[i in written]) for _ in range(n)], packing)
        for i, (n, packing) in enumerate(forms)
    ]
    if tuple(c.dtype for c in columns) != tuple(getattr(torch, d) for d in program.columns):
        raise ValueError("the tensors do not have the dtypes that the program was made for")
    if scalars.dtype != widest(scalars.device) or scalars.numel() < program.scalars:
        raise ValueError(f"the program needs {program.scalars} wide scalars")
    _run(program, columns, scalars, fresh)
