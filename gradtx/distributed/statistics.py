"""One collective that turns each rank's statistics into those of the whole gradient."""

import torch
from torch import Tensor

from gradtx.distributed.topology import Topology
from gradtx_kernels.norms import combine


def gather_statistics(topology: Topology, row: Tensor, leaves: int, ord: float, own: bool) -> None:
    """In place: the first `leaves` entries become norms over the ranks, and the rest sums.

    With `own`, norms stay within each data rank. It uses an all-gather and not an all-reduce, as
    gloo's maximum drops NaN.
    """
    ranks, data = topology.process_group, topology.along(topology.data) if own else None
    assert ranks is not None
    mine = torch.cat([row, row.new_full((1,), data.rank if data else 0)])
    rows = ranks.all_gather([mine])[0].view(ranks.size, -1)
    peers = rows[:, -1:] == mine[-1]
    row[:leaves] = combine(torch.where(peers, rows[:, :leaves], 0).T, ord)
    row[leaves:] = rows[:, leaves:-1].sum(0)
