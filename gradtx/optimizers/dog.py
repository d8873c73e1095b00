"""Distance over gradients (DoG), leaf by leaf."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import EPS, FINITE, POSITIVE, Hyperparam
from gradtx.core.stage import CopyOfParams, PerLeaf, Role, Setup, Slot, Stage, Values, hyperparam
from gradtx.core.value import maximum, where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.storage import require_float32


@dataclass(frozen=True, eq=False, repr=False)
class DistanceOverGradients(Stage):
    factory, role = "scale_by_distance_over_gradients", Role.OPTIMIZER
    has_moments = True

    reps_rel: Any = hyperparam(POSITIVE)
    eps: Any = hyperparam(EPS)
    global_scale: Any = hyperparam(FINITE)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {
            "max_dist": PerLeaf(),
            "grad_sum_of_squares": PerLeaf(),
            "init_params": CopyOfParams(list(setup.groups)),
        }

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        first = state["max_dist"] == 0  # Weights may be loaded after init.
        start = where(first, ctx.params, state.get("init_params", ctx.params))
        # One norm serves both: of the weights on the first step, and then of their change.
        norm = ctx.leaf_norms(ctx.params - where(first, 0, start))
        distance = where(first, self.reps_rel * (1 + norm), maximum(state["max_dist"], norm))
        total = state["grad_sum_of_squares"] + ctx.leaf_norms(g.values).square()
        rate = self.global_scale * distance * inverse((total + self.eps).sqrt())
        new = {"max_dist": distance, "grad_sum_of_squares": total, "init_params": start}
        return g.with_values(g.values * rate), new


@factory
def scale_by_distance_over_gradients(
    reps_rel: Hyperparam = 1e-6,
    eps: Hyperparam = 1e-8,
    param_dtype: Any = torch.float32,
    global_scale: Hyperparam = 1.0,
) -> GradientTransformation:
    """Multiply each leaf by `global_scale * max_dist / sqrt(grad_sum_of_squares + eps)`.

    `max_dist` is the furthest that the leaf has been from its start, and at least
    `reps_rel * (1 + |start|)`. It needs no learning rate, only `scale(-1.0)` after it.

    Args:
        reps_rel: The least distance, relative to the size of the start.
        param_dtype: optax's argument. The copy of the start is never narrower than float32.
        global_scale: Multiplies every step.

    >>> tx, w = gx.scale_by_distance_over_gradients(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 1.4485e-06, -1.9314e-06])
    """
    require_float32("param_dtype", param_dtype)
    return of_stages(DistanceOverGradients(reps_rel, eps, global_scale))
