"""ZeRO: between whole leaves and this rank's slice of their chunks."""

from collections.abc import Sequence

from torch import Tensor

from gradtx.layout.layout import Group
from gradtx.ranks.team import Team
from gradtx.ranks.topology import Topology
from gradtx_kernels import Column, Leaves, Packed, Packing


class Pieces:
    """Whole leaves, seen as the pieces that fall in each rank's slice."""

    def __init__(self, group: Group, leaves: Column) -> None:
        self.group, self.leaves = group, leaves.tensors
        self.flat = [leaf.contiguous().view(-1) for leaf in self.leaves]
        self.mine = Leaves(self._views(group.slice, group.starts), group.slice.sizes)

    def _views(self, packing: Packing, starts: Sequence[int]) -> list[Tensor]:
        parts = zip(self.flat, starts, packing.sizes, strict=True)
        return [leaf.narrow(0, at, n) for leaf, at, n in parts]

    def share(self, team: Team) -> None:
        """Once every rank has written `mine`, complete the leaves."""
        by_rank = [self._views(*self.group.packing.sliced(r, team.size)) for r in range(team.size)]
        sends = [
            (v, r) for views in zip(*by_rank, strict=True) for r, v in enumerate(views) if len(v)
        ]
        team.broadcast([view for view, _ in sends], [rank for _, rank in sends])
        for leaf, flat in zip(self.leaves, self.flat, strict=True):
            if not leaf.is_contiguous():
                leaf.copy_(flat.view(leaf.shape))


def cut(group: Group, leaves: Leaves) -> Leaves:
    """The parts of whole leaves that fall in this rank's slice."""
    return Pieces(group, leaves).mine


def join(group: Group, slices: Packed, topology: Topology) -> Packed:
    """Whole chunks from all ranks' slices."""
    team = topology.along(group.spread.reduce)
    return Packed(team.all_gather(slices.tensors), group.packing) if team else slices
