"""Making ranks fail together, with the reason, where one alone would leave the rest waiting."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist

from gradtx.ranks.team import Team
from gradtx.ranks.topology import Topology


def gather(team: Team | None, value: Any) -> list[Any]:
    if team is None:
        return [value]
    values = [None] * team.size
    dist.all_gather_object(values, value, group=team.group)
    return values


@dataclass
class Meeting:
    mine: Any = None
    shared: list[Any] = field(default_factory=list)  # All ranks' values, after the block.

    def share(self, value: Any) -> None:
        self.mine = value


@contextmanager
def together(team: Team | None) -> Iterator[Meeting]:
    """A block that does not communicate. If it raises on any rank, it raises on all."""
    meeting = Meeting()
    try:
        yield meeting
    except Exception as error:
        gather(team, (f"{type(error).__name__}: {error}", None))
        raise
    results = gather(team, (None, meeting.mine))
    for rank, (message, _) in enumerate(results):
        if team and message is not None:
            raise ValueError(f"rank {team.ranks[rank]} failed with {message}")
    meeting.shared = [value for _, value in results]


def require_same(
    team: Team | None, facts: Mapping[str, Any], what: str, among: Hashable = None
) -> None:
    """Ranks with the same `among` must have the same facts. Details travel only on a mismatch."""
    if team is None:
        return
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
    leaders: dict[Hashable, tuple[int, bytes]] = {}
    for rank, (club, theirs) in enumerate(gather(team, (among, digest))):
        leader, expected = leaders.setdefault(club, (rank, theirs))
        if theirs != expected:
            details = gather(team, facts if team.rank in (leader, rank) else None)
            a, b = details[leader], details[rank]
            key = next(key for key in (*a, *b) if repr(a.get(key)) != repr(b.get(key)))
            raise ValueError(
                f"ranks disagree about {what}: {key!r} is {a.get(key, 'missing')} on rank "
                f"{team.ranks[leader]} and {b.get(key, 'missing')} on rank {team.ranks[rank]}; "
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
    rows = gather(topology.team, (topology.stage, topology.coordinates, mine))
    result = {path: (list(shape), [0] * len(shape)) for path, shape, _ in pieces}
    with together(topology.team):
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
