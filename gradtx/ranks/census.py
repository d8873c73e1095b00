"""One collective that turns each rank's statistics into those of the whole gradient."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradtx.layout.placements import Spread
from gradtx.ranks.topology import Topology
from gradtx_kernels import combine, upload


class Census(NamedTuple):
    norms: Tensor  # By leaf.
    faults: Tensor  # NaN and inf counts by leaf.
    flags: Tensor  # For each flag, the number of ranks that raised it.
    bad_ranks: Tensor


def share_of(spread: Spread, topology: Topology, *, distinct: bool) -> float:
    """One over the number of ranks that hold the same values.

    Every copy counts by this share, so each element counts once, and yet a NaN in any copy is
    seen. `distinct` says that the data ranks differ: before the reduction, or as ZeRO slices.
    """
    holders = topology.ranks // topology.stages * len(spread.stages)
    return spread.pieces * (topology.size(spread.reduce) if distinct else 1) / holders


def take_census(
    topology: Topology, table: Tensor, flags: Tensor, bad: Tensor, ord: float, *, own: bool
) -> Census:
    """`table` is already weighted by shares. With `own`, norms stay within each data rank."""
    team, leaves = topology.team, table.shape[1]
    assert team is not None
    seat = upload(np.eye(1, team.size, team.rank)[0], table.device).to(table.dtype)
    rest = [table[1:].flatten(), flags]
    alone = own and topology.size(topology.data) == team.size
    if alone or (ord in (1, 2) and not own):
        # Sums only: gloo's maximum drops NaN.
        total = torch.cat([table[0] ** ord, *rest, seat * bad])
        team.all_reduce([total])
        norms = table[0] if alone else total[:leaves] ** (1 / ord)
        total, bad_ranks = total[: -team.size], total[-team.size :]
    else:
        data = topology.along(topology.data) if own else None
        row = torch.cat([table[0], *rest, torch.stack([bad, bad * 0 + (data.rank if data else 0)])])
        rows = team.all_gather([row])[0].view(team.size, -1)
        peers = rows[:, -1:] == row[-1]
        norms = combine(torch.where(peers, rows[:, :leaves], 0).T, ord)
        total, bad_ranks = rows[:, :-2].sum(0), rows[:, -2]
    # Shares of a third do not add up exactly.
    faults = (total[leaves : 3 * leaves] - 1e-6).ceil().abs().view(2, leaves)
    return Census(norms, faults, total[3 * leaves :], bad_ranks > 0)
