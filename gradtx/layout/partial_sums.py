"""Gradients that lie in parts: `Partial` ones, and those of weights tied across pipeline stages."""

from collections.abc import Sequence

from torch import Tensor

from gradtx.distributed.topology import Topology
from gradtx.layout.layout import Group


def add_up_parts(columns: Sequence[tuple[Group, list[Tensor]]], topology: Topology) -> None:
    """Sum the parts in place in each group's chunks, so that every rank with one has the total."""
    shared: list[tuple[str, Tensor, tuple[int, ...]]] = []
    for group, chunks in columns:
        topology.sum_over(group.sharding.partial, chunks)
        if len(group.sharding.stages) > 1:
            pairs = zip(group.leaves, group.packing.unpack(chunks), strict=True)
            shared += [(leaf.path, values, group.sharding.stages) for leaf, values in pairs]
    if shared and topology.pipeline and (process_group := topology.along([topology.pipeline])):
        shared.sort(key=lambda entry: entry[0])
        sends = [(v, s) for _, v, stages in shared for s in stages if s != topology.stage]
        received = iter(process_group.swap([v for v, _ in sends], [s for _, s in sends]))
        for _, values, stages in shared:
            # In the order of the stages, so that every copy gets the same bits.
            copies = [values if stage == topology.stage else next(received) for stage in stages]
            values.copy_(sum(copies[1:], copies[0]))
