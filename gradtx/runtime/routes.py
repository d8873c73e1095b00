"""A program's intake, linked as launches for each leaf and for each bucket."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradtx.compiler import program as p
from gradtx.compiler.intake import buffers_in, fills_window, sends
from gradtx.runtime.link import Linked
from gradtx_kernels.backend import Launch


@dataclass(eq=False)
class Bucket:
    """The leaves in one chunk of a group, and what becomes of them."""

    chunk: int
    leaves: list[int]  # Their places in `Layout.leaves`.
    filled: list[p.Buffer] = field(default_factory=list)  # Its chunk of these is made on demand.
    collective: Any = None
    after: list[Launch] = field(default_factory=list)  # On what the collective gives.
    freed: list[p.Buffer] = field(default_factory=list)


class Routes:
    def __init__(self, program: p.Program, linked: Linked, action: Callable[[Any], Any]) -> None:
        layout = linked.layout
        self.first: list[Callable[[], Any]] = []  # Numbers, which depend on no gradient.
        self.arrivals: list[list[Launch]] = [[] for _ in layout.leaves]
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
                    self.first.append(action(instruction))
        later = buffers_in(program.checking + program.writing)
        self.kept = [program.gradients[i] in later for i in layout.group_of]  # For each leaf.
        self.writes_state = fills_window(program)

    def _add_pass(self, linked: Linked, kernel: Any, part: p.Part) -> None:
        buckets, span = self.groups[part.elements.group], linked.layout.spans[part.elements.group]
        if buckets[0].collective:
            pieces = [[i - span.start for i in bucket.leaves] for bucket in buckets]
            lists = [bucket.after for bucket in buckets]
        else:
            pieces, lists = [[i] for i in range(span.stop - span.start)], self.arrivals[span]
        for launches, launch in zip(lists, linked.launches(kernel, part, pieces), strict=True):
            launches.append(launch)
