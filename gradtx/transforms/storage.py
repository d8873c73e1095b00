"""Moments in 16 or 8 bits."""

from dataclasses import replace
from typing import Any, Literal

import torch

from gradtx.core.random import check_seed
from gradtx.core.stage import Storage
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of


@factory
def store_moments(
    inner: GradientTransformation, bits: Literal[8, 16], *, seed: int = 0
) -> GradientTransformation:
    """`inner`, with the moments that it keeps for each element stored in 16 or 8 `bits`.

    Arithmetic stays float32, and each store rounds stochastically, so small changes add up. The
    random bits depend only on `seed`, the step and the element. Stage names do not change, and
    checkpoints load between any two formats. The chain can no longer be differentiated.

    A window's sum, copies of the weights and the state of a `GradientTransformation` of your own
    stay as they are. Where a moment is given two formats, the inner one holds.

    Args:
        bits: 16 or 8.
        seed: Chooses the random bits.

    >>> tx = gx.store_moments(gx.adamw(1e-3), 8)
    >>> print(str(tx.init(torch.zeros(1024, 1024))).splitlines()[0])
    State of 2.125 MiB
    """
    if type(bits) is not int or bits not in (16, 8):
        raise ValueError(f"store_moments: bits must be 16 or 8, not {bits!r}")
    storage = Storage(bits, check_seed("store_moments: seed", seed))
    stages = stages_of(inner, "store_moments")
    return of_stages(
        *(replace(s, storage=(*s.storage, storage)) if s.has_moments else s for s in stages)
    )


def is_narrow(**argument: Any) -> bool:
    """Whether one of optax's dtype arguments, such as `mu_dtype`, asks for 16 bits."""
    ((name, dtype),) = argument.items()
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise ValueError(
            f"{name}={dtype!r} is not supported; pass torch.bfloat16 or torch.float32, or use "
            "gx.store_moments for 8 bits"
        )
    return dtype is torch.bfloat16


def stored_as(slot: str, **argument: Any) -> tuple[Storage, ...]:
    """The storage that such an argument asks for `slot`."""
    return (Storage(16, slot=slot),) if is_narrow(**argument) else ()


def require_float32(name: str, dtype: Any) -> None:
    if dtype not in (None, torch.float32):
        raise ValueError(
            f"{name}={dtype!r} is not supported, as this state stays wide; leave it out"
        )
