"""ZeRO: between whole leaves and this rank's slice of their chunks."""

from gradtx.layout.layout import Group
from gradtx.ranks.topology import Topology
from gradtx_kernels import Leaves, Packed


def cut(group: Group, leaves: Leaves) -> Leaves:
    """Views of the parts of whole leaves that fall in this rank's slice."""
    parts = zip(leaves.tensors, group.starts, group.slice.sizes, strict=True)
    return Leaves([leaf.reshape(-1).narrow(0, at, n) for leaf, at, n in parts], group.slice.sizes)


def join(group: Group, slices: Packed, topology: Topology) -> Packed:
    """Whole chunks from all ranks' slices."""
    team = topology.along(group.spread.reduce)
    return Packed(team.all_gather(slices.tensors), group.packing) if team else slices
