"""Trying whether a rule that is written for a batch keeps its matrices apart."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gradtx.transforms.starts import Moment

# From a batch of gradients, their moments and a count, to the update and the new moments.
OnBatch = Callable[[Tensor, Sequence[Tensor], int], Sequence[Tensor]]
SHAPE = 3, 4  # Of the trial's matrices, which are small so that it costs little.
# A first step often only starts the moments. The late ones are past a warm-up, and reach the work
# that a rule does on every k-th step, for the usual k.
_COUNTS = 1, 2, 3, 48_000, 48_001
_REPEATS = 12  # A rule with random branches may differ by chance, but not so many times in step.


def first_mixed(rule: OnBatch, moments: Mapping[str, Moment], dtype: torch.dtype) -> int | None:
    """The index of a result that changes for one matrix when only its neighbour changes."""

    def beside(size: float) -> list[Tensor]:
        with torch.random.fork_rng([]):
            draws = torch.Generator().manual_seed(0)
            shape = len(_COUNTS), 2, *SHAPE
            grads = torch.randn(shape, dtype=dtype, device="cpu", generator=draws)
            grads[:, 1] *= size
            old = [torch.stack([x.made(g) for g in grads[0]]) for x in moments.values()]
            steps = []
            for count, g in zip(_COUNTS, grads, strict=True):
                update, *old = rule(g, old, count)
                steps.append([x[0].clone() for x in (update, *old)])
            return [torch.stack(x) for x in zip(*steps, strict=True)]

    first, suspects = beside(1), list(range(1 + len(moments)))
    for size, same in [(-30, False), (1, True)] * _REPEATS:
        found = beside(size)
        if not (suspects := [i for i in suspects if _close(first[i], found[i]) == same]):
            return None
    return suspects[0]


def _close(a: Tensor, b: Tensor) -> bool:
    """Loosely, as an iteration may run on until the whole batch has converged."""
    return not (a - b).norm() > 0.01 * a.norm()
