"""Schedule-free optimizers: averaging the iterates takes the place of a decaying rate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.checkpoint.pieces import local_leaves
from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import ABOVE_ZERO, NON_NEGATIVE, Hyperparam
from gradtx.core.stage import CopyOfParams, Number, Role, Setup, Slot, Stage, Values, hyperparam
from gradtx.core.state import State, check_tensors, state_of
from gradtx.core.value import maximum, where
from gradtx.distributed.dtensors import local
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled
from gradtx.optimizers.rmsprop import scale_by_rms
from gradtx.schedules.joining import one_step_ahead
from gradtx.schedules.warmup import warmup_constant_schedule
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import require_float32


@dataclass(frozen=True, eq=False, repr=False)
class ScheduleFree(Stage):
    """The parameters are `b1 * x + (1 - b1) * z`: updates move `z`, and `x` is its average."""

    factory, role = "schedule_free", Role.OPTIMIZER
    needs_params = has_moments = whole = every_leaf = True

    weight_lr: Any = hyperparam(NON_NEGATIVE.answering("lr", follows=True))
    b1: Any = hyperparam(ABOVE_ZERO)
    weight_lr_power: Any = hyperparam(NON_NEGATIVE)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        # The slot `b1` says how the parameters were last mixed. At first they are `x` alone.
        numbers = {"b1": Number(1), "weight_sum": Number(), "max_lr": Number()}
        return {
            **numbers,
            "step_count": Number(1, torch.int64),
            "z": CopyOfParams(list(setup.groups)),
        }

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        max_lr = maximum(state["max_lr"], self.weight_lr)
        weight = max_lr**self.weight_lr_power
        total = state["weight_sum"] + weight
        kept = self.b1 * (1 - weight * inverse(total))  # The old average's share in the parameters.
        # Weights may be loaded after init.
        z = where(state["step_count"] == 1, ctx.params, state.get("z", ctx.params))
        update = (1 - kept / state["b1"]) * (z - ctx.params) + (1 - kept) * g.values
        return g.with_values(update), {
            "b1": self.b1,
            "weight_sum": total,
            "max_lr": max_lr,
            "step_count": state["step_count"] + 1,
            "z": where(g.present, z + g.values, z),
        }


@factory
def schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    weight_lr_power: Hyperparam = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """Move a copy `z` of the parameters by `base_optimizer`, which should have no momentum.

    `x` averages `z`, weighting each step by the largest `learning_rate` so far to the power
    `weight_lr_power`. The parameters are `b1 * x + (1 - b1) * z`; evaluate at `x`, which
    `schedule_free_eval_params` gives. `set_hyperparams` knows this rate as `weight_lr`.

    Args:
        base_optimizer: A transform with its own learning rate.
        learning_rate: That same rate.
        b1: The share of `x` in the parameters.

    >>> tx, w = gx.contrib.schedule_free(gx.sgd(0.1), 0.1), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     w, state = tx.step(torch.tensor([3.0, -4.0]), state, w)
    >>> w
    tensor([0.5350, 1.6200])
    """
    require_float32("state_dtype", state_dtype)
    if callable(learning_rate):  # As in optax, it counts from 1.
        learning_rate = one_step_ahead(learning_rate)
    return chain(base_optimizer, of_stages(ScheduleFree(learning_rate, b1, weight_lr_power)))


def _warmed_up(learning_rate: Any, steps: int | None) -> Hyperparam:
    return learning_rate if steps is None else warmup_constant_schedule(0.0, learning_rate, steps)


@factory
def schedule_free_sgd(
    learning_rate: Hyperparam = 1.0,
    warmup_steps: int | None = None,
    b1: Hyperparam = 0.9,
    weight_decay: Hyperparam | None = None,
    weight_lr_power: Hyperparam = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """`schedule_free` around SGD, with any weight decay and a linear warm-up.

    Args:
        b1: The share of the average in the parameters.

    >>> tx, w = gx.contrib.schedule_free_sgd(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.7000, 1.4000])
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    decay = chain() if weight_decay is None else add_decayed_weights(weight_decay)
    return schedule_free(
        chain(decay, scale_by_learning_rate(rate)), rate, b1, weight_lr_power, state_dtype
    )


@factory
def schedule_free_adamw(
    learning_rate: Hyperparam = 0.0025,
    warmup_steps: int | None = None,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    weight_lr_power: Hyperparam = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """`schedule_free` around AdamW without momentum, with any linear warm-up.

    Args:
        b1: The share of the average in the parameters.

    >>> tx, w = gx.contrib.schedule_free_adamw(0.1), torch.ones(2)
    >>> tx.step(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([0.9000, 1.1000])
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


def schedule_free_eval_params(state: State, params: Tree) -> Tree:
    """The average `x`, at which to evaluate and to save the model.

    Leaves that no `schedule_free` reaches are returned as they are. Under ZeRO it is collective.
    It also takes a `gx.Optimizer`, with `dict(model.named_parameters())`.

    >>> tx, w = gx.contrib.schedule_free_sgd(1.0), torch.zeros(1)
    >>> state = tx.init(w)
    >>> for _ in range(3):
    ...     w, state = tx.step(torch.ones(1), state, w)
    >>> w, gx.contrib.schedule_free_eval_params(state, w)
    (tensor([-2.1000]), tensor([-2.0000]))
    """
    state, values = state_of(state), by_path(params)
    plan = state._plan
    check_tensors(plan, state._tensors)
    names = [
        n for n, s in zip(plan.names, state._stages, strict=True) if isinstance(s, ScheduleFree)
    ]
    if not names:
        raise ValueError("the chain has no schedule_free, so its parameters are those to evaluate")
    for name, chunks in ((n, c) for n in names for c in plan.chunks if c.name == f"{n}/z"):
        for leaf, z in local_leaves(plan, chunks, state._tensors):
            if not (paths := [path for path in leaf.names if path in values]):
                raise ValueError(f"the parameters have no {leaf.path!r}; pass those given to init")
            y, lead = values[paths[0]], (1 / state._read(f"{name}/b1") - 1).to(z.device)
            wide = local(y).to(z.dtype)
            values.update(dict.fromkeys(paths, leaf.wrap((wide + lead * (wide - z)).to(y.dtype))))
    return filled(params, values)
