"""Wide copies of the parameters: master weights, and a moving average."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from gradtx.core.context import Context
from gradtx.core.hyperparams import (
    FRACTION,
    Hyperparam,
)
from gradtx.core.kinds import Outcome, Surrounding
from gradtx.core.random import weight_bits
from gradtx.core.stage import CopyOfParams, Setup, Slot, Values, hyperparam
from gradtx.core.value import Value, where
from gradtx.layout.layout import Group
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx_kernels.formats import cut_to_bfloat16
from gradtx_kernels.ir import Elements, Node
from gradtx_kernels.words import Word


@dataclass(frozen=True, eq=False, repr=False)
class MasterWeights(Surrounding):
    factory, linear = "master_weights", True

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {"params": CopyOfParams(_halves(setup.groups))}

    def prepare(self, state: Values, ctx: Context) -> Context:
        params = ctx.params.on(range(len(ctx.layout.groups)))
        for i, node in state["params"].nodes.items() if state else ():
            master, stored = Value(node), Value(ctx.stored.at(i))
            # A call leaves each parameter equal to its master, rounded, unless someone has set it.
            kept = master.rounded(ctx.layout.groups[i].dtype) == stored
            params[i] = where(kept, master, stored).node
        return replace(ctx, params=Value(params))

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Values:
        return state if outcome.params is None or not state else {"params": outcome.params}


@dataclass(frozen=True, eq=False, repr=False)
class SplitWeights(Surrounding):
    """Master weights split in two: the bfloat16 parameter, and `extra_bits` more in the state."""

    factory, linear = "master_weights", True
    extra_bits: int

    def structure(self) -> Any:
        return super().structure(), self.extra_bits

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        for group in setup.groups.values():
            if group.dtype not in (torch.bfloat16, group.compute):
                raise TypeError(
                    f"master_weights(extra_bits=) needs bfloat16, and {group.leaves[0].path!r} is "
                    f"{group.dtype}; leave extra_bits out for a float32 copy"
                )
        slot = CopyOfParams(_halves(setup.groups), self.extra_bits)
        return {"params": slot} if self.extra_bits else {}

    def prepare(self, state: Values, ctx: Context) -> Context:
        params = ctx.params.on(range(len(ctx.layout.groups)))
        for i, remainder in state["params"].nodes.items() if state else ():
            bits = Word.bits(stored := ctx.stored.at(i), Elements(i))
            # A weight set to 0 ignores its remainder, as a negative one would wrap to a NaN's bits.
            params[i] = (bits + Word(remainder)).where(stored, bits).from_bits()
        return replace(ctx, params=Value(params))

    def _split(self, params: Value, i: int, ctx: Context) -> tuple[Node, Node]:
        x, dropped = params.at(i), 16 - self.extra_bits
        bits = Word.bits(x, Elements(i))
        if dropped:
            bits += weight_bits(ctx, i) >> (32 - dropped)
        nearest = (bits + 0x8000) & ~0xFFFF if self.extra_bits else bits
        return cut_to_bfloat16(x, nearest), (bits - nearest).node

    def rounded(self, params: Value, ctx: Context) -> Value:
        held = {i: self._split(params, i, ctx)[0] for i in _halves(ctx.groups)}
        return Value(params.on(range(len(ctx.layout.groups))) | held)

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Values:
        if (params := outcome.params) is None or not state:
            return state
        return {"params": Value({i: self._split(params, i, ctx)[1] for i in _halves(ctx.groups)})}


def _halves(groups: Mapping[int, Group]) -> list[int]:
    return [i for i, group in groups.items() if group.dtype != group.compute]


@factory
def master_weights(extra_bits: Literal[0, 8, 16] | None = None) -> GradientTransformation:
    """Keep float32 copies of half-precision parameters, so that steps add up without noise.

    Without it `step` rounds them stochastically. With it, every stage sees the copies, wherever
    this one stands, and the parameters are the copies rounded. A parameter that has been set from
    outside takes the place of its copy.

    For bfloat16 parameters, `extra_bits` keeps less than a copy: with 16 the exact remainder, with
    8 a stochastically rounded one. With 0 it keeps nothing, and only has `update` round as `step`
    does, so that `apply_updates` loses nothing.

    Args:
        extra_bits: For bfloat16, the bits to keep beside each weight. `None` keeps a float32 copy.

    >>> tx = gx.chain(gx.sgd(1e-3), gx.master_weights())
    >>> w = torch.ones(1, dtype=torch.bfloat16)
    >>> state = tx.init(w)
    >>> for _ in range(250):
    ...     w, state = tx.step(torch.ones_like(w), state, w)
    >>> w
    tensor([0.7500], dtype=torch.bfloat16)
    """
    if extra_bits is None:
        return of_stages(MasterWeights())
    if type(extra_bits) is not int or extra_bits not in (16, 8, 0):
        raise ValueError(f"master_weights: extra_bits must be 16, 8, 0 or None, not {extra_bits!r}")
    return of_stages(SplitWeights(extra_bits))


@dataclass(frozen=True, eq=False, repr=False)
class TrackEma(Surrounding):
    factory, linear, every_leaf = "track_ema", True, True

    decay: Any = hyperparam(FRACTION)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {"params": CopyOfParams(list(setup.groups))}

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Values:
        if outcome.params is None or not state:
            return state
        old = where(ctx.step == 0, ctx.params, state["params"])  # Weights may be loaded after init.
        return {"params": old + (outcome.params - old) * (1 - self.decay)}


@factory
def track_ema(decay: Hyperparam) -> GradientTransformation:
    """Keep a float32 moving average of the parameters, over applied steps only.

    It starts at the parameters that the first step is given, and follows the result of the whole
    chain, wherever it stands: `ema = decay * ema + (1 - decay) * params`.

    >>> tx = gx.chain(gx.sgd(1.0), gx.track_ema(0.75))
    >>> params = {"w": torch.zeros(1)}
    >>> params, state = tx.step({"w": torch.ones(1)}, tx.init(params), params)
    >>> gx.ema_params(state)
    {'w': tensor([-0.2500])}
    """
    return of_stages(TrackEma(decay))
