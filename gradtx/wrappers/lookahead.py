"""`lookahead`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import FRACTION, Hyperparam, check_count
from gradtx.core.kinds import Adapter, How
from gradtx.core.stage import Number, Setup, Slot, Stage, Values, hyperparam
from gradtx.core.state import State
from gradtx.core.value import where
from gradtx.core.wrapper import Wrapper
from gradtx.distributed.dtensors import form_of, local
from gradtx.layout.aliasing import identity
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.transformation.tuning import current


class LookaheadParams(NamedTuple):
    """The parameters of `lookahead`. Differentiate at the `fast` ones, and evaluate the `slow`.

    Args:
        fast: The weights that the inner optimizer moves.
        slow: The weights that follow them.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.LookaheadParams.init_synced(x).slow
    {'w': tensor([ 3., -4.])}
    """

    fast: Tree
    slow: Tree

    @classmethod
    def init_synced(cls, params: Tree) -> "LookaheadParams":
        """These parameters as the fast ones, and a copy of them as the slow."""
        return cls(params, mapped(lambda _, x: x if x is None else x.detach().clone(), params))


@dataclass(frozen=True, eq=False, repr=False)
class Lookahead(Wrapper, Adapter):
    """The program steps the fast weights. The slow ones are the caller's, and never enter it."""

    factory, has_moments = "lookahead", True

    slow_step_size: Any = hyperparam(FRACTION)
    sync_period: int = 1
    reset_state: bool = False

    def check_place(self, before: Sequence[Stage], after: Sequence[Stage]) -> None:
        if len(after) > self.spans[0]:
            raise ValueError(
                f"{after[self.spans[0]].factory} comes after lookahead, whose updates are for two "
                "sets of weights; put it inside lookahead, or before it"
            )

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if setup.skips_missing:
            raise ValueError("lookahead needs LookaheadParams; use it with tx.step, not Optimizer")
        return {**super().init(setup), "steps_since_sync": Number(0, torch.int64)}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        steps = state["steps_since_sync"] + 1
        syncs = steps >= self.sync_period
        result = ctx.inner[0](g, restarts=syncs if self.reset_state else None)
        return result.with_values(result.values), {"steps_since_sync": where(syncs, 0, steps)}

    def trained(self, params: Tree) -> Tree:
        return getattr(params, "fast", params)

    def adapt(
        self, call: Callable[..., Any], grads: Tree, state: State, params: Tree, how: How
    ) -> tuple[Tree, State]:
        if not isinstance(params, LookaheadParams):
            raise TypeError("lookahead needs its parameters as LookaheadParams.init_synced(params)")
        layout, fast, slow = state._plan.layout, by_path(params.fast), by_path(params.slow)
        names = [name for name in fast if name in layout.leaf_of]
        for name in names:
            _check_slow(name, fast[name], slow.get(name), how.donate and how.steps)
        share = current(state, "slow_step_size")[self.factory]
        result, state = call(self.trained(grads), state, params.fast, how)
        applied = state._read(outcomes.OUTCOME) == outcomes.APPLIED
        syncs = applied & (state._read(f"{self.factory}/steps_since_sync") == 0)

        def rounding(name: str) -> Tensor:
            return state._read(outcomes.STEP).long() * len(layout.leaves) + layout.leaf_of[name]

        moved = by_path(result)
        others = slow if how.steps else {k: x if x is None else x * 0 for k, x in moved.items()}
        for name in names:
            if (first := layout.aliases.get(name)) not in fast:
                moved[name], others[name] = _synced(
                    fast[name], moved[name], slow[name], syncs, share, how, rounding(name)
                )
        for name in names:
            if (first := layout.aliases.get(name)) in fast:
                moved[name], others[name] = moved[first], others[first]
        return LookaheadParams(filled(result, moved), filled(result, others)), state


def _check_slow(name: str, fast: Any, slow: Any, overwritten: bool) -> None:
    if not isinstance(slow, Tensor) or slow.shape != getattr(fast, "shape", None):
        raise ValueError(f"the slow weight {name!r} is missing, or not in the shape of the fast")
    if overwritten and len({identity(fast), identity(slow)}) == 1:
        raise ValueError(
            f"cannot donate {name!r}, whose fast and slow weights are one tensor; make them with "
            "LookaheadParams.init_synced"
        )


def _synced(
    fast: Tensor, moved: Tensor, slow: Tensor, syncs: Tensor, share: Tensor, how: How, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """The results for both weights: where it syncs, they meet at this share of the way."""
    if not moved.requires_grad:
        fast, slow = fast.detach(), slow.detach()
    wide = torch.promote_types(moved.dtype, torch.float32)
    gap = (moved.to(wide) if how.steps else fast.to(wide) + moved) - slow
    if not how.steps:
        pair = torch.where(syncs, moved - (1 - share) * gap, moved), (share * gap).where(syncs, 0)
        return pair[0].to(moved.dtype), pair[1].to(moved.dtype)
    met = _rounded_at_random(slow + share * gap, moved.dtype, seed)
    pair = torch.where(syncs, met, moved), torch.where(syncs, met, slow)
    return (moved.copy_(pair[0]), slow.copy_(pair[1])) if how.donate else pair


def _rounded_at_random(x: Tensor, dtype: torch.dtype, seed: Tensor) -> Tensor:
    """As the program rounds the fast weights. The nearest value would often be the old one."""
    if x.dtype == dtype:
        return x
    form, piece, info = form_of(x), local(x).detach(), torch.finfo(dtype)
    bits = torch.arange(piece.numel(), device=x.device).view(piece.shape) * 0x3779B1 + seed
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x2C1B3C6D):
        bits = (bits ^ bits >> 15) % 2**31 * factor % 2**31
    size = piece.abs().clamp(info.tiny, info.max)
    spacing = size * (info.eps / 2) / torch.frexp(size).mantissa
    change = ((piece / spacing + (bits >> 18) / 2**13).floor() * spacing - piece).nan_to_num(
        0, 0, 0
    )
    return (x + (form.wrap(change) if form else change)).to(dtype)


@factory
def lookahead(
    fast_optimizer: GradientTransformation,
    sync_period: int,
    slow_step_size: Hyperparam,
    reset_state: bool = False,
) -> GradientTransformation:
    """Every `sync_period` steps, move slow weights part of the way to the fast, which join them.

    The parameters and updates are `LookaheadParams`, and the gradients are those of the fast
    weights. It ends its chain. `reset_state` starts `fast_optimizer` afresh at each meeting.

    Args:
        fast_optimizer: The transform that moves the fast weights.
        slow_step_size: The share of the way that the slow weights go.

    >>> tx = gx.lookahead(gx.sgd(1.0), 2, 0.5)
    >>> params = gx.LookaheadParams.init_synced(torch.zeros(1))
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     params, state = tx.step(torch.ones(1), state, params)
    >>> params
    LookaheadParams(fast=tensor([-2.]), slow=tensor([-1.]))
    """
    stages = stages_of(fast_optimizer, "lookahead")
    period = check_count("lookahead: sync_period", sync_period)
    stage = Lookahead(slow_step_size, period, bool(reset_state), spans=(len(stages),))
    return of_stages(stage, *stages)
