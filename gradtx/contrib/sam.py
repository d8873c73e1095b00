"""Sharpness-aware minimisation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradtx.core.chain import PARAMS
from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import check_count
from gradtx.core.kinds import Search
from gradtx.core.stage import CopyOfParams, Number, Setup, Slot, Values
from gradtx.core.state import State
from gradtx.core.value import lift, where
from gradtx.core.wrapper import Wrapper
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled
from gradtx.runtime.leaves import GRADIENT, piece_of
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.wrappers.nested import Nested, nestable, plain, update_nested


@dataclass(frozen=True, eq=False, repr=False)
class Sam(Wrapper):
    factory, has_moments, every_leaf = "sam", True, True

    sync_period: int
    reset_state: bool

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        own: dict[str, Slot] = {
            "steps_since_sync": Number(0, torch.int64),
            "cache": CopyOfParams([*setup.groups]),
        }
        return {**super().init(setup), **own}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        steps = state["steps_since_sync"]
        last, start = (
            steps + 1 >= self.sync_period,
            where(steps == 0, ctx.params, state.get("cache", 0)),
        )
        descent = ctx.inner[0](g, last, params=start)
        ascent = ctx.inner[1](g, ~last, restarts=last if self.reset_state else None)
        down, up = (where(g.present, x.values, 0) for x in (descent, ascent))
        # A leaf without a gradient still has to come back from the ascent.
        result = replace(
            g.with_values(where(last, start - ctx.params + down, -up)), present=lift(1)
        )
        return result, {"steps_since_sync": where(last, 0, steps + 1), "cache": start}


@dataclass(frozen=True, eq=False, repr=False)
class Ascent(Nested, Search):
    """The opaque mode: all steps up within one call, which leave the gradient at the top."""

    def takes(self, keyword: str) -> bool:
        return keyword in ("grad_fn", PARAMS)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if setup.layout.topology.data:
            raise ValueError(
                "with opaque_mode, the gradients of sam's grad_fn would not pass through "
                "shard_reduce; use opaque_mode=False"
            )
        return super().init(setup)

    def _run(self, ctx: Context, given: Arguments) -> Any:
        keywords = {**given.keywords, PARAMS: (ctx.layout, given.keywords[PARAMS])}
        return super()._run(ctx, given._replace(keywords=keywords))


def _init(adv: GradientTransformation, params: Tree) -> State:
    return adv.init(plain(params))


def _ascend(
    adv: GradientTransformation, steps: int, resets: bool,
    grads: Tree, state: State, weights: Tree, /,
    grad_fn: Callable[[Tree, int], Tree] | None = None, **extra: Any,
) -> tuple[Tree, State]:  # fmt: skip
    if grad_fn is None:
        raise TypeError("with opaque_mode, sam needs grad_fn=, a function of (params, index)")
    (layout, given), start = extra[PARAMS], state
    moving = {path: x for path, x in by_path(weights).items() if x is not None}
    for index in range(steps):
        updates, state = update_nested(adv, grads, state, filled(weights, moving), {})
        moving = {path: moving[path] - x for path, x in by_path(updates).items() if path in moving}
        pairs = zip(given.match.paths, given.leaves, strict=True)
        point = [moving.get(layout.aliases.get(path, path), x) for path, x in pairs]
        point = [x if x is y else x.to(y.dtype) for x, y in zip(point, given.leaves, strict=True)]
        with torch.enable_grad():
            found = match_tree(layout, grad_fn(given.holding(point), index))
        places = {path: layout.leaf_of[path] for path in moving}
        pieces = {path: piece_of(layout, i, found, GRADIENT) for path, i in places.items()}
        grads = filled(
            weights,
            {
                k: x if x is None else layout.leaves[places[k]].wrap(x.detach())
                for k, x in pieces.items()
            },
        )
    return grads, start if resets else state


@factory
def sam(
    optimizer: GradientTransformation,
    adv_optimizer: GradientTransformation,
    sync_period: int = 2,
    reset_state: bool = True,
    opaque_mode: bool = False,
    batch_axis_name: None = None,
) -> GradientTransformation:
    """Climb with `adv_optimizer`, then step from the start with the gradient found up there.

    Of every `sync_period` calls, all but the last climb. With `opaque_mode` each call does all of
    that, and takes `grad_fn(params, index)` as a keyword. `reset_state` starts `adv_optimizer`
    afresh for each climb.

    Args:
        optimizer: Takes the real step.
        adv_optimizer: Takes the steps up.
        opaque_mode: Climb within one call, with a function that you pass as `grad_fn=`.
        batch_axis_name: optax's argument, which is refused. Put `shard_reduce` in front.

    >>> tx = gx.contrib.sam(gx.sgd(0.25), gx.sgd(0.5))
    >>> w = torch.ones(1)
    >>> state = tx.init(w)
    >>> for _ in range(2):  # The gradient of w**2 is 4 at the top, where w is 2.
    ...     w, state = tx.step(2 * w, state, w)
    >>> w
    tensor([0.])
    """
    period = check_count("sam: sync_period", sync_period)
    down, up = stages_of(optimizer, "sam"), stages_of(adv_optimizer, "sam")
    if batch_axis_name is not None:
        raise ValueError("sam has no batch_axis_name; put shard_reduce before it in the chain")
    if not opaque_mode:
        return of_stages(Sam(period, bool(reset_state), spans=(len(down), len(up))), *down, *up)
    ascend = partial(_ascend, nestable(adv_optimizer, "sam"), period - 1, bool(reset_state))
    return of_stages(Ascent(partial(_init, adv_optimizer), ascend, None, "sam"), *down)
