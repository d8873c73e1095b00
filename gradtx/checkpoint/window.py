"""A half-finished window, between each rank's own sums and their total."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.core.stage import Trait, settling_place
from gradtx.core.state import State
from gradtx.ranks.parts import add_up_parts


class Window:
    """What is still apart in a state's window, which depends on its place in the chain."""

    def __init__(self, state: State) -> None:
        stages, self.plan = state._stages, state._plan
        place = next(i for i, stage in enumerate(stages) if stage.traits & Trait.WINDOW)
        self.name, self.topology = self.plan.names[place], self.plan.layout.topology
        self.unreduced = any(stage.traits & Trait.REDUCE for stage in stages[place:])
        self.unsettled = place < settling_place(stages)
        self.sums = [
            (self.plan.layout.groups[buffer.group], buffer)
            for buffer in self.plan.buffers.values()
            if buffer.name == f"{self.name}/sum"
        ]

    def cleared(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies of the window's tensors, with zeros for the stale sums of a closed one."""
        is_open, weight = tensors[f"{self.name}/open"], f"{self.name}/weight"
        return {weight: tensors[weight].detach().clone()} | {
            key: torch.where(is_open.to(group.device), tensors[key].detach(), 0)
            for group, buffer in self.sums
            for key in buffer.keys
        }

    def totalled(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = self.cleared(tensors)
        columns = [(group, buffer.column(result)) for group, buffer in self.sums]
        if self.unsettled:
            add_up_parts(columns, self.topology)
        if self.unreduced:
            self.topology.sum_over(self.topology.data, [result[f"{self.name}/weight"]])
            for group, column in columns:
                self.topology.sum_over(group.spread.reduce, column.tensors)
        return result

    def share_out(self, tensors: dict[str, Tensor]) -> None:
        """In place, give each rank that will be added up an equal part of the totals."""
        size = self.topology.size
        tensors[f"{self.name}/weight"] /= size(self.topology.data) if self.unreduced else 1
        for group, buffer in self.sums:
            spread = group.spread
            parts = size(spread.partial) * len(spread.stages) if self.unsettled else 1
            for key in buffer.keys:
                tensors[key] /= parts * (size(spread.reduce) if self.unreduced else 1)
