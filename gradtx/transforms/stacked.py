"""Calling a matrix rule on a stack of matrices."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from gradtx.internals import version_of

# From one matrix's tensors and keywords to its results. None stands for an unchanged argument.
OnMatrix = Callable[[Sequence[Tensor], Mapping[str, Any]], list[Tensor | None]]
Results = list[Tensor | None]
# A rule for one matrix goes over a stack with `vmap`, which cannot mix two, or in a loop. A rule
# for stacks is called once.
Calling = Literal["vmap", "loop", "once"]


class Stacker:
    """Runs a rule over a stack. It turns from `vmap` to a loop if the rule needs that."""

    def __init__(self, calling: Calling) -> None:
        self.calling = calling

    def __call__(
        self, rule: OnMatrix, tensors: Sequence[Tensor], named: Mapping[str, Tensor], counts: Any
    ) -> Results:
        """Run the rule, once for each run of matrices with the same count.

        A `named` tensor is 0-d, or stacked as the others are. `counts` is a list or None.
        """
        runs, at = [], 0
        for count, alike in groupby(counts or [None] * len(tensors[0])):
            cut = slice(at, at := at + len(list(alike)))
            whole = cut == slice(0, len(tensors[0]))
            own = {name: x[cut] if x.ndim and not whole else x for name, x in named.items()}
            args = list(tensors) if whole else [x[cut] for x in tensors]
            runs.append((args, self._alike(rule, args, own, {"count": count} if counts else {})))
        return _joined(runs, torch.cat)

    def _alike(
        self, rule: OnMatrix, tensors: list[Tensor], named: Mapping[str, Tensor], fixed: Any
    ) -> Results:
        if self.calling == "once":
            own = {name: x if x.ndim > 1 else x.view(-1, 1, 1) for name, x in named.items()}
            return rule(tensors, own | fixed)
        if self.calling == "vmap" and len(tensors[0]) > 1:
            versions = list(map(version_of, tensors))
            try:
                return _vmapped(rule, tensors, named, fixed)
            # The rule may branch on a value. A real fault is raised again by the loop.
            except RuntimeError:
                if versions != list(map(version_of, tensors)):
                    raise
                self.calling = "loop"
        runs = []
        for i in range(len(tensors[0])):
            own = {name: x[i] if x.ndim else x for name, x in named.items()}
            runs.append((args := [x[i] for x in tensors], rule(args, own | fixed)))
        if len(runs) == 1:
            return [x if x is None else x[None] for x in runs[0][1]]
        return _joined(runs, torch.stack)


def _vmapped(
    rule: OnMatrix, tensors: list[Tensor], named: Mapping[str, Tensor], fixed: Any
) -> Results:
    """Run the rule under `vmap`, with flat tuples of tensors, as nested ones are slow."""
    own = {name: x for name, x in named.items() if x.ndim}
    count = len(tensors)
    places: list[int] = []

    def changed(*args: Tensor) -> tuple[Tensor, ...]:
        results = rule(
            args[:count], {**named, **dict(zip(own, args[count:], strict=True)), **fixed}
        )
        places.extend(i for i, x in enumerate(results) if x is not None)
        return tuple(x for x in results if x is not None)

    results = torch.func.vmap(changed, randomness="different")(*tensors, *own.values())
    return list(map(dict(zip(places, results, strict=True)).get, range(count)))


def _joined(
    runs: Sequence[tuple[Sequence[Tensor], Results]], join: Callable[..., Tensor]
) -> Results:
    """Join the results of several runs, each a pair of arguments and results."""
    if len(runs) == 1:
        return runs[0][1]
    return [
        None
        if all(new[i] is None for _, new in runs)
        else join([old[i] if new[i] is None else new[i] for old, new in runs])
        for i in range(len(runs[0][0]))
    ]
