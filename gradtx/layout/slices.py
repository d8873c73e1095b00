"""ZeRO: converting between whole leaves and this rank's slice of their chunks."""

from collections.abc import Sequence

from torch import Tensor

from gradtx.distributed.process_group import ProcessGroup
from gradtx.layout.layout import Group


def cut(group: Group, flats: Sequence[Tensor]) -> list[Tensor]:
    """The parts of flat leaves that fall in this rank's slice."""
    return _pieces(flats, group.starts, group.slice.sizes)


def cut_one(group: Group, place: int, flat: Tensor) -> Tensor:
    return flat.narrow(0, group.starts[place], group.slice.sizes[place])


def _pieces(flats: Sequence[Tensor], starts: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
    return [leaf.narrow(0, at, n) for leaf, at, n in zip(flats, starts, sizes, strict=True)]


def complete(group: Group, leaves: Sequence[Tensor], ranks: ProcessGroup) -> None:
    """Fill in whole leaves in place: each rank broadcasts the slice that it has written there."""
    flats = [leaf.view(-1) for leaf in leaves]
    slices = (group.packing.sliced(rank, ranks.size) for rank in range(ranks.size))
    by_rank = [_pieces(flats, starts, packing.sizes) for packing, starts in slices]
    sends = [(v, r) for views in zip(*by_rank, strict=True) for r, v in enumerate(views) if len(v)]
    ranks.broadcast([view for view, _ in sends], [rank for _, rank in sends])
