"""Making ranks fail together, with the reason, where one alone would leave the rest waiting."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist

from gradtx.distributed.process_group import ProcessGroup
from gradtx.distributed.topology import Topology


def gather(group: ProcessGroup | None, value: Any) -> list[Any]:
    if group is None:
        return [value]
    values = [None] * group.size
    dist.all_gather_object(values, value, group=group.handle)
    return values


@dataclass
class Shared:
    mine: Any = None
    shared: list[Any] = field(default_factory=list)  # All ranks' values, after the block.

    def share(self, value: Any) -> None:
        self.mine = value


@contextmanager
def together(group: ProcessGroup | None) -> Iterator[Shared]:
    """If the block raises on any rank, raise on all. The block itself must not communicate."""
    shared = Shared()
    try:
        yield shared
    except Exception as error:
        gather(group, (f"{type(error).__name__}: {error}", None))
        raise
    results = gather(group, (None, shared.mine))
    for rank, (message, _) in enumerate(results):
        if group and message is not None:
            raise ValueError(f"rank {group.ranks[rank]} failed with {message}")
    shared.shared = [value for _, value in results]


def require_same(
    group: ProcessGroup | None, facts: Mapping[str, Any], what: str, among: Hashable = None
) -> None:
    """Raise unless all ranks with the same `among` have the same facts.

    Only hashes are sent, unless they differ.
    """
    if group is None:
        return
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
    leaders: dict[Hashable, tuple[int, bytes]] = {}
    for rank, (kind, theirs) in enumerate(gather(group, (among, digest))):
        leader, expected = leaders.setdefault(kind, (rank, theirs))
        if theirs != expected:
            details = gather(group, facts if group.rank in (leader, rank) else None)
            a, b = details[leader], details[rank]
            key = next(key for key in (*a, *b) if repr(a.get(key)) != repr(b.get(key)))
            raise ValueError(
                f"ranks disagree about {what}: {key!r} is {a.get(key, 'missing')} on rank "
                f"{group.ranks[leader]} and {b.get(key, 'missing')} on rank {group.ranks[rank]}; "
                "build them alike, or declare the difference with placements= or pipeline="
            )


Shape = tuple[int, ...]


def locate_pieces(
    topology: Topology, pieces: Sequence[tuple[str, Shape, Sequence[tuple[str, int]]]]
) -> dict[str, tuple[Shape, Shape]]:
    """For each (path, local shape, cuts): the whole shape, and where this rank's piece starts."""
    axes = [
        (path, axis, [dim for dim, cut in cuts if cut == axis], shape[axis])
        for path, shape, cuts in pieces
        for axis in sorted({axis for _, axis in cuts})
    ]
    mine = np.array([length for *_, length in axes], dtype=np.int64)
    rows = gather(topology.process_group, (topology.stage, topology.coordinates, mine))
    result = {path: (list(shape), [0] * len(shape)) for path, shape, _ in pieces}
    with together(topology.process_group):
        rows = [row for row in rows if row[0] == topology.stage]
        lengths = np.stack([row[2] for row in rows], axis=1)
        at = {dim: np.array([row[1][dim] for row in rows]) for dim in topology.sizes}
        for (path, axis, dims, length), theirs in zip(axes, lengths, strict=True):
            grid = [topology.sizes[dim] for dim in dims]
            piece = np.ravel_multi_index([at[dim] for dim in dims], grid)
            by_piece = np.full(topology.size(dims), length)
            by_piece[piece] = theirs
            if (by_piece[piece] != theirs).any():
                raise ValueError(
                    f"ranks that should hold the same piece of {path!r} have the lengths "
                    f"{sorted(set(theirs.tolist()))} in dim {axis}; check its placements"
                )
            own = np.ravel_multi_index([topology.coordinates[dim] for dim in dims], grid)
            result[path][0][axis] = int(by_piece.sum())
            result[path][1][axis] = int(by_piece[:own].sum())
    return {path: (tuple(whole), tuple(origin)) for path, (whole, origin) in result.items()}
