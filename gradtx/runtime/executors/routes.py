"""A program's intake, linked as launches for each parcel of leaves and for each bucket."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradtx.compiler import program as p
from gradtx.compiler.intake import fills_window, sends
from gradtx.runtime.executors.link import Linked
from gradtx_kernels.backend import Launch

# Small gradients are batched up to this many bytes, as each launch has a fixed cost.
PARCEL_BYTES = 8 << 20


@dataclass(eq=False)
class Parcel:
    """Leaves of one bucket whose gradients are taken in by the same launches."""

    leaves: list[int] = field(default_factory=list)  # Their places in `Layout.leaves`.
    launches: list[Launch] = field(default_factory=list)


@dataclass(eq=False)
class Bucket:
    """The leaves in one chunk of a leaf group, and the work that the intake does for them."""

    chunk: int
    leaves: list[int]  # Their places in `Layout.leaves`.
    parcels: list[Parcel] = field(default_factory=list)
    # Buffers whose chunk for this bucket is allocated when it is first needed.
    filled: list[p.Buffer] = field(default_factory=list)
    collective: Any = None
    after: list[Launch] = field(default_factory=list)  # These run on the collective's result.
    freed: list[p.Buffer] = field(default_factory=list)


class Routes:
    """Splits a program's intake into the work for each parcel and for each bucket."""

    def __init__(self, program: p.Program, linked: Linked, actions: Callable[[Any], Any]) -> None:
        layout = linked.layout
        # Work on scalars, which needs no gradient and runs before backward.
        self.first: list[Callable[[], Any]] = []
        self.groups = [
            [Bucket(n, []) for n in range(len(group.packing.lengths))] for group in layout.groups
        ]
        self.bucket_of = [
            buckets[home]
            for group, buckets in zip(layout.groups, self.groups, strict=True)
            for home in group.packing.homes
        ]
        for i, bucket in enumerate(self.bucket_of):
            bucket.leaves.append(i)
        self.buckets = [bucket for buckets in self.groups for bucket in buckets]
        sizes = [n * group.dtype.itemsize for group in layout.groups for n in group.packing.sizes]
        for bucket in self.buckets:
            bucket.parcels = _parcels(bucket.leaves, sizes)
        self.parcel_of = {i: x for b in self.buckets for x in b.parcels for i in x.leaves}
        for instruction in program.intake:
            match instruction:
                case p.Pass(kernel, parts):
                    for part in parts:
                        self._add_pass(linked, kernel, part)
                case p.Allocate(buffers) | p.Free(buffers):
                    for buffer in buffers:
                        for bucket in self.groups[buffer.group]:
                            makes = isinstance(instruction, p.Allocate)
                            (bucket.filled if makes else bucket.freed).append(buffer)
                case p.Collective(sent=sent) if sends(instruction):
                    for bucket in self.groups[sent[0].group]:
                        bucket.collective = instruction
                case _:
                    self.first += actions(instruction)
        later = p.buffers_in(program.checking + program.writing)
        self.kept = [program.gradients[i] in later for i in layout.group_of]  # For each leaf.
        self.writes_state = fills_window(program)

    def _add_pass(self, linked: Linked, kernel: Any, part: p.Part) -> None:
        buckets, span = self.groups[part.elements.group], linked.layout.spans[part.elements.group]
        if buckets[0].collective:
            members, lists = [b.leaves for b in buckets], [b.after for b in buckets]
        else:
            parcels = [parcel for bucket in buckets for parcel in bucket.parcels]
            members, lists = [x.leaves for x in parcels], [x.launches for x in parcels]
        pieces = [[i - span.start for i in leaves] for leaves in members]
        for launches, launch in zip(lists, linked.launches(kernel, part, pieces), strict=True):
            launches.append(launch)


def _parcels(leaves: list[int], nbytes: list[int]) -> list[Parcel]:
    """Split a bucket's leaves into parcels: each large leaf alone, and small ones in runs.

    Leaves with neighbouring names get their gradients at about the same time.
    """
    parcels = [Parcel([i]) for i in leaves if nbytes[i] >= PARCEL_BYTES]
    total = PARCEL_BYTES
    for i in (i for i in leaves if nbytes[i] < PARCEL_BYTES):
        if (total := total + nbytes[i]) >= PARCEL_BYTES:
            parcels.append(Parcel())
            total = nbytes[i]
        parcels[-1].leaves.append(i)
    return parcels
