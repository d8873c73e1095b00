"""`shard_reduce`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Role, Stage, Values
from gradtx.transformation.chain import GradientTransformation, of_stages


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
        # The total comes first, so that what is sent is a mean and cannot overflow.
        loss = [g.summed_value] if g.value.node.known is None else []
        total, holders, *loss = ctx.sum_over_data_ranks(g.weight, g.brought, *loss)
        g = replace(g, value=loss[0] * inverse(total)) if loss else g
        present = g.present if g.present.node.extent is None else holders > 0
        share = g.times(g.items(g.weight) * inverse(total)).values
        sent, mean = ctx.send_to_data_ranks(share, self.dtype)
        return replace(g.summed(sent, mean), weight=total, present=present), state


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
        dims=dims,  # type: ignore[arg-type]
        scatter=bool(scatter),
        dtype=dtype,
        bucket_bytes=check_count("shard_reduce: bucket_bytes", bucket_bytes),
    )
    return of_stages(stage)
