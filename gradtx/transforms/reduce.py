"""`shard_reduce`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Role, Stage, Values
from gradtx.core.tally import with_totals
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class ShardReduce(Stage):
    factory, role = "shard_reduce", Role.REDUCE

    dims: tuple[str, ...] | None
    scatter: bool
    dtype: torch.dtype | None
    bucket_bytes: int

    def structure(self) -> Any:
        return super().structure(), self.dims, self.scatter

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        if not ctx.layout.topology.data:
            return g, state
        # Sum the weights first, so that each rank sends its share of a mean, which cannot overflow.
        shares = {"weight": g.weight, "seen": g.brought, "value": g.summed_value}
        shares = {name: x for name, x in shares.items() if name == "weight" or x.node.known is None}
        totals = dict(zip(shares, ctx.sum_over_data_ranks(*shares.values()), strict=True))
        share = g.times(g.items(g.weight) * inverse(totals["weight"])).values
        return with_totals(g.summed(*ctx.send_to_data_ranks(share, self.dtype)), totals), state


@factory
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

    >>> tx, w = gx.shard_reduce(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -4.])
    """
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"shard_reduce: dtype must be a floating-point dtype, not {dtype}")
    if dims is not None:
        dims = tuple(dims) if isinstance(dims, list | tuple) else (dims,)  # type: ignore[assignment]
        if not dims or not all(isinstance(dim, str) for dim in dims):
            raise ValueError(f"shard_reduce: dims must name dims of the mesh, not {dims}")
    stage = ShardReduce(
        dims=dims,  # type: ignore[arg-type]
        scatter=bool(scatter),
        dtype=dtype,
        bucket_bytes=check_count("shard_reduce: bucket_bytes", bucket_bytes),
    )
    return of_stages(stage)
