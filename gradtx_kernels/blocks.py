"""The block table: leaves cut into pieces of work, so that one launch covers them all."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gradtx_kernels.columns import Column


@lru_cache(maxsize=256)
def block_table(sizes: tuple[int, ...], block: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of (leaf, start, length), and the first row of each leaf and of the end."""
    lengths = np.array(sizes, dtype=np.int64)
    counts = -(-lengths // block)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    leaf = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(firsts[-1]) - firsts[leaf]) * block
    return np.stack([leaf, start, np.minimum(block, lengths[leaf] - start)], axis=1), firsts


def address_table(columns: Sequence[Column]) -> np.ndarray:
    """One row for each leaf, with its address in each column."""
    return np.stack([column.addresses for column in columns], axis=1)
