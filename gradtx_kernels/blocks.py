"""The tables of a launch: leaves cut into pieces of work, so that one launch covers them all."""

import numpy as np

from gradtx_kernels.backend import Operands
from gradtx_kernels.kernel import Kernel


def block_table(sizes: np.ndarray, block: int) -> np.ndarray:
    """Leaves cut into blocks of at most `block` elements, as rows of (leaf, start, length)."""
    counts = -(-sizes // block)
    leaf = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(len(leaf)) - (np.cumsum(counts) - counts)[leaf]) * block
    return table(leaf, start, np.minimum(block, sizes[leaf] - start))


def table(*columns: np.ndarray) -> np.ndarray:
    """Arrays side by side, in memory of their own that a kernel can index."""
    return np.ascontiguousarray(np.column_stack(columns), dtype=np.int64)


def operand_tables(operands: Operands, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The blocks, and a row of operands for each leaf."""
    return block_table(operands.sizes, block), operand_rows(operands)


def operand_rows(operands: Operands) -> np.ndarray:
    *columns, geometry = operands[1:]
    flat = [] if geometry is None else [geometry.reshape(len(geometry), -1)]
    return table(*columns, *flat)


def row_layout(kernel: Kernel) -> tuple[int, int, int, int]:
    """Where a leaf's offsets, scalars and partials begin in its row, and the row's width."""
    offsets, partials = len(kernel.columns), 2 * len(kernel.columns) + kernel.scalars
    return offsets, 2 * offsets, partials, geometry_at(kernel, len(kernel.spreads))


def geometry_at(kernel: Kernel, spread: int) -> int:
    """Where the geometry of one of the kernel's `spreads` begins in a leaf's row."""
    first = 2 * len(kernel.columns) + kernel.scalars + len(kernel.measures)
    return first + spread * (3 + 2 * kernel.dims)


def identity_of(kernel: Kernel) -> float:
    """What a reduction starts from."""
    return -np.inf if kernel.reduces == "max" else 0.0
