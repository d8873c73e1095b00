"""Wide copies of the parameters: master weights, and a moving average."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gradtx.core.context import Context
from gradtx.core.hyperparams import (
    FRACTION,
    Hyperparam,
)
from gradtx.core.stage import CopyOfParams, Outcome, Setup, Slot, Stage, Values, hyperparam
from gradtx.core.value import Value, where
from gradtx.transformation.chain import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class MasterWeights(Stage):
    factory, linear, needs_params = "master_weights", True, True

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {
            "params": CopyOfParams([i for i, g in setup.groups.items() if g.dtype != g.compute])
        }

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


def master_weights() -> GradientTransformation:
    """Keep float32 copies of half-precision parameters, so that small steps add up.

    Every stage sees the copies, wherever this one stands, and the parameters are the copies
    rounded. A parameter that has been set from outside takes the place of its copy.

    >>> tx = gx.chain(gx.sgd(1e-3), gx.master_weights())
    >>> w = torch.ones(1, dtype=torch.bfloat16)
    >>> state = tx.init(w)
    >>> for _ in range(250):
    ...     w, state = tx.step(torch.ones_like(w), state, w)
    >>> w
    tensor([0.7500], dtype=torch.bfloat16)
    """
    return of_stages(MasterWeights())


@dataclass(frozen=True, eq=False, repr=False)
class TrackEma(Stage):
    factory, linear, needs_params, every_leaf = "track_ema", True, True, True

    decay: Any = hyperparam(FRACTION)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {"params": CopyOfParams(list(setup.groups))}

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Values:
        if outcome.params is None or not state:
            return state
        old = where(ctx.step == 0, ctx.params, state["params"])  # Weights may be loaded after init.
        return {"params": old + (outcome.params - old) * (1 - self.decay)}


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
