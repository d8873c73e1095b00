"""The tables of a launch: leaves cut into pieces of work, so that one launch covers them all."""

import numpy as np

from gradtx_kernels.backend import Operands, Units
from gradtx_kernels.kernel import Kernel


def block_table(sizes: np.ndarray, block: int) -> np.ndarray:
    """Rows of (leaf, start, length)."""
    counts = -(-sizes // block)
    leaf = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(len(leaf)) - (np.cumsum(counts) - counts)[leaf]) * block
    return table(leaf, start, np.minimum(block, sizes[leaf] - start))


def table(*columns: np.ndarray) -> np.ndarray:
    """Arrays side by side, in memory of their own that a kernel can index."""
    return np.ascontiguousarray(np.column_stack(columns), dtype=np.int64)


def operand_tables(operands: Operands, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The blocks, and a row of operands for each leaf."""
    return block_table(operands.sizes, block), table(*operands[1:])


def row_layout(kernel: Kernel) -> tuple[int, int, int, int]:
    """Where a leaf's offsets, scalars and partials begin in its row, and the row's width."""
    offsets, partials = len(kernel.columns), 2 * len(kernel.columns) + kernel.scalars
    return offsets, 2 * offsets, partials, partials + len(kernel.measures)


def unit_tables(units: Units, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Tiles of consecutive units, and the 12 numbers of `Units` for each leaf."""
    counts = units.units[:, 0] * units.units[:, 2]
    counts = np.where(units.members[:, 0] * units.members[:, 2] > 0, counts, 0)
    return block_table(counts, tile), table(*units)
