"""The block table: leaves cut into pieces of work, so that one launch covers them all."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=256)
def block_table(sizes: tuple[int, ...], block: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of (leaf, start, length), and the first row of each leaf and of the end."""
    lengths = np.array(sizes, dtype=np.int64)
    counts = -(-lengths // block)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    leaf = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(firsts[-1]) - firsts[leaf]) * block
    return np.stack([leaf, start, np.minimum(block, lengths[leaf] - start)], axis=1), firsts
