"""`shard_reduce`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import as_scalar, check_count
from gradtx.core.lane import Lane
from gradtx.core.run import Run, Turn
from gradtx.core.stage import Stage, Trait
from gradtx.core.sums import inverse, note_own_faults, numerator
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx.ranks.team import Team
from gradtx_kernels import Blank, Packed


class ShardReduce(Stage):
    def structure(self) -> Any:
        return super().structure(), self.settings["dims"], self.settings["scatter"]

    def apply(self, turn: Turn) -> None:
        run, layout = turn.run, turn.run.plan.layout
        topology = layout.topology
        if not (ranks := topology.along(topology.data)):
            return
        # The total comes first, so that what is sent is a mean and cannot overflow.
        total = as_scalar(1, layout.home) if run.weight is None else run.weight.clone()
        ranks.all_reduce([total])
        for lane in turn.lanes:
            if team := topology.along(lane.group.spread.reduce):
                self._exchange(run, lane, team, total)
            else:
                items = as_scalar(lane.group.spread.pooled, layout.home)
                run.multiply([lane], items * run.once(inverse, total))
            lane.reduced = True
        run.reduced, run.fresh, run.measured = True, True, None
        run.reweigh(total)

    def _exchange(self, run: Run, lane: Lane, team: Team, total: Tensor) -> None:
        group, scatter = lane.group, self.settings["scatter"]
        wire = (group.compute.is_floating_point and self.settings["dtype"]) or group.compute
        if lane.expr is not None:
            run.materialise(lane)
        chunks: list[Tensor] = []
        for wave in group.waves:
            part = replace(lane, source=wave.of(lane.source))
            blank = Blank(wave.packing, wire, team.buffers.take)
            (buckets,) = run.flush(part, (numerator(run, part, total), blank))
            if not group.spread.unsettled:  # Otherwise it was noted before the first sum.
                note_own_faults(run, lane, buckets)
            chunks += (team.reduce_scatter if scatter else team.all_reduce)(buckets.tensors)
        lane.sliced = scatter
        run.restart(lane, Packed(chunks, lane.packing))
        if not scatter:
            parts = [c.view(team.size, len(c) // team.size)[team.rank] for c in chunks]
            lane.part = Packed(parts, group.part)


def shard_reduce(
    dims: str | Sequence[str] | None = None,
    *,
    scatter: bool = True,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = 32 << 20,
) -> GradientTransformation:
    """The mean over the data-parallel ranks, weighted by `weight=` or `count=`.

    Without a process group it does nothing.

    Args:
        dims: The data-parallel dims of the mesh. `None` means its only dim, or the whole world.
        scatter: Give each rank one slice, so that later stages keep state for that slice alone
            (ZeRO), and gather the result at the end. `False` is an all-reduce.
        dtype: What to send, if not float32.
        bucket_bytes: The size of one message. A larger leaf gets a bucket of its own.
    """
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"shard_reduce: dtype must be a floating-point dtype, not {dtype}")
    if dims is not None:
        dims = tuple(dims) if isinstance(dims, list | tuple) else (dims,)  # type: ignore[assignment]
        if not dims or not all(isinstance(dim, str) for dim in dims):
            raise ValueError(f"shard_reduce: dims must name dims of the mesh, not {dims}")
    stage = ShardReduce(
        "shard_reduce",
        traits=Trait.REDUCE,
        dims=dims,
        scatter=bool(scatter),
        dtype=dtype,
        bucket_bytes=check_count("shard_reduce: bucket_bytes", bucket_bytes),
    )
    return of_stages(stage)
