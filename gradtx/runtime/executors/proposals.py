"""The tensors that callbacks propose for their stages' state, and the gates that admit them."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gradtx.compiler.program import Commit
from gradtx.core.plan import Plan
from gradtx.internals import copy_on_write
from gradtx.layout.paths import listed
from gradtx_kernels.internals import eager
from gradtx_kernels.kernel import Cell
from gradtx_kernels.memory import picked

Read = Callable[[Cell], Tensor]
# Holding this much beside the old state costs little, and so a small step that fails has written
# nothing at all.
HELD_BYTES = 8 << 20


class Proposals:
    """Holds proposed tensors, and puts them in the `new` state unless a gate bars them."""

    def __init__(
        self, plan: Plan, old: Mapping[str, Tensor], new: dict[str, Tensor], donates: bool
    ) -> None:
        self.plan, self.old, self.new, self.donates = plan, old, new, donates
        self._held: dict[str, dict[str, Tensor]] = {}  # By stage, and by key in the state.
        self._bytes = 0
        self.admitted: set[str] = set()

    def hold(self, stage: str, tensors: Mapping[str, Tensor]) -> None:
        self._held.setdefault(stage, {}).update((f"{stage}/{k}", x) for k, x in tensors.items())

    def add(self, gates: Commit, read: Read, tensors: Mapping[str, Tensor]) -> None:
        """Take part of a stage's new tensors while its callback runs, so that none pile up."""
        self.hold(gates.stage, tensors)
        self._bytes += sum(x.numel() * x.itemsize for x in tensors.values())
        if self._bytes > HELD_BYTES:
            self._admit(gates, read)

    def commit(self, gates: Commit, read: Read) -> None:
        """Complete a stage's new state."""
        self._admit(gates, read)
        for key in (f"{gates.stage}/{key}" for key in self.plan.trees[gates.stage]):
            # States share all of a stage's tensors, or none.
            if key not in self.admitted and not self.donates:
                self.new[key] = copy_on_write(self.old[key])

    def _admit(self, gates: Commit, read: Read) -> None:
        tree, leaves = read(gates.tree) != 0, read(gates.leaves) != 0
        held = self._held.pop(gates.stage, {})
        at_hand = self.donates and tree.is_cpu and eager()
        all_pass = at_hand and bool(tree.all() and leaves.all())
        for key in [key for key, new in held.items() if new is not self.old[key]]:
            self.admitted.add(key)
            old, gate = self.old[key], tree if all_pass else self._gate(key, tree, leaves)
            if not self.donates:
                self.new[key] = torch.where(gate.to(old.device), held.pop(key), old)
            elif all_pass or (at_hand and gate.all()):  # 4 times `where`'s speed.
                old.copy_(held.pop(key))
            else:
                torch.where(gate.to(old.device), held.pop(key), old, out=old)

    def _gate(self, key: str, tree: Tensor, leaves: Tensor) -> Tensor:
        """The gate of a tensor's own leaf, or of each leaf in its batch. Else that of the tree."""
        if leaves.ndim and (number := self.plan.leaf_of.get(key)) is not None:
            return leaves[number]
        if leaves.ndim and (members := self.plan.batches.get(key)):
            return picked(leaves, members).view(-1, *[1] * (self.old[key].ndim - 1))
        return tree

    def own_up(self) -> None:
        """After a failed call, say which of the caller's moments it has written."""
        batches = (self.plan.batches[key] for key in self.admitted)
        if numbers := {number for members in batches for number in members}:
            paths = listed([self.plan.layout.paths[number] for number in sorted(numbers)])
            logging.getLogger("gradtx").error(
                "A step failed. The state can still be used and saved, and no weight has moved. "
                "But a matrix rule had already given this gradient to the moments of %s.",
                paths,
            )
