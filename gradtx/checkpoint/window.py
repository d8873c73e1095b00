"""A half-finished window, between each rank's own sums and their total."""

from collections.abc import Mapping

from torch import Tensor

from gradtx.core.plan import NUMBERS
from gradtx.core.stage import Role, summing_place
from gradtx.core.state import State
from gradtx.layout.partial_sums import add_up_parts


class Window:
    """Converts a window's sums between each rank's own and their total over the ranks.

    Which sums have yet to be added up depends on where `accumulate` stands in the chain.
    """

    def __init__(self, state: State) -> None:
        stages, self.plan = state._stages, state._plan
        place = next(i for i, stage in enumerate(stages) if stage.role is Role.WINDOW)
        self.name, self.topology = self.plan.names[place], self.plan.layout.topology
        self.unreduced = any(stage.role is Role.REDUCE for stage in stages[place:])
        self.in_parts = place < summing_place(stages)
        numbers = (self.plan.entries.get(f"{self.name}/{slot}") for slot in ("weight", "value"))
        self.numbers = [entry.offset for entry in numbers if entry]
        self.seen = self.plan.entries.get(f"{self.name}/seen")
        self.sums = [
            (self.plan.layout.groups[chunks.group], chunks.keys)
            for chunks in self.plan.chunks
            if chunks.name == f"{self.name}/sum"
        ]

    def totalled(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies of the window's tensors that hold the totals."""
        keys = [NUMBERS, *(key for _, keys in self.sums for key in keys)]
        result = {key: tensors[key].detach().clone() for key in keys}
        sums = [(group, [result[key] for key in keys]) for group, keys in self.sums]
        if self.in_parts:
            add_up_parts(sums, self.topology)
        if self.unreduced:
            places = [*self.numbers, self.seen.place] if self.seen else self.numbers
            self.topology.sum_over(self.topology.data, [result[NUMBERS][at] for at in places])
            for group, chunks in sums:
                self.topology.sum_over(group.sharding.reduce, chunks)
        return result

    def share_out(self, tensors: dict[str, Tensor]) -> None:
        """In place, split the totals equally among the ranks whose sums will later be added up."""
        size = self.topology.size
        tensors[NUMBERS][self.numbers] /= size(self.topology.data) if self.unreduced else 1
        for group, keys in self.sums:
            sharding = group.sharding
            parts = size(sharding.partial) * len(sharding.stages) if self.in_parts else 1
            for key in keys:
                tensors[key] /= parts * (size(sharding.reduce) if self.unreduced else 1)
