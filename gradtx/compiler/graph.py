"""What the compiler is asked for, and the graph that its passes hand on."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gradtx.core.plan import Column
from gradtx_kernels.ir import Node


class Kind(NamedTuple):
    """A kind of call. Each has its own program."""

    held: bool  # The window stays open.
    steps: bool  # The results are new parameters, not updates.
    donates: bool
    has_params: bool
    weighting: str | None  # The keyword that gives the number of items.
    dtypes: tuple[torch.dtype, ...] = ()  # The dtype of each group's gradients.
    # For each user's rule: what is compiled in, and the number of tensors that it takes as inputs.
    variants: tuple[tuple[Hashable, int], ...] = ()
    streams: bool = False  # The gradients arrive one by one.
    scaled: bool = False  # The gradients come from torch's GradScaler, with its scale and verdict.

    @property
    def overwrites(self) -> bool:
        """Whether the call writes the caller's parameters in place."""
        return self.donates and self.steps and not self.held


@dataclass
class Graph:
    """One traced call: its effects, and the nodes of its results and of the new state."""

    effects: list[Node] = field(default_factory=list)  # They run in this order.
    entries: dict[str, Node] = field(default_factory=dict)  # The new small state, all of it.
    chunks: dict[Column, Node] = field(default_factory=dict)  # Only the columns that change.
    kept: dict[Node, Node] = field(default_factory=dict)  # New summaries, by the old ones.
    results: dict[int, Node] = field(default_factory=dict)  # By group. A held call has none.
    # By stage: whether its callback's new tensors are kept, for the tree and for each leaf.
    commits: dict[str, tuple[Node, Node]] = field(default_factory=dict)
    origins: dict[Node, list[str]] = field(default_factory=dict)  # The stages that made a node.

    @property
    def outputs(self) -> list[Node]:
        gates = (gate for pair in self.commits.values() for gate in pair)
        state = *self.entries.values(), *self.chunks.values(), *self.kept.values()
        return [*state, *self.results.values(), *gates]
