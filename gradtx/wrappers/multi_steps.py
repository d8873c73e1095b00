"""`MultiSteps`, and the functions that tell it to skip a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import POSITIVE, Schedule, check_count
from gradtx.core.stage import Count, Number, PerElement, Setup, Slot, Values, hyperparam
from gradtx.core.state import State
from gradtx.core.steps import at_step
from gradtx.core.value import Value, lift, where
from gradtx.core.wrapper import Wrapper
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path
from gradtx.transformation.custom import tree_of
from gradtx.transformation.norm import global_norm
from gradtx.transformation.protocol import GradientTransformation, stages_of
from gradtx.transforms.storage import stored_as

Decision = tuple[Tensor, dict[str, Tensor]]


def skip_not_finite(updates: Tree, gradient_step: Any, params: Tree) -> Decision:
    """For `MultiSteps`: whether any element is NaN or inf, and a dict with their number.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.skip_not_finite(x, 0, None)[0]
    tensor(False)
    """
    leaves = [leaf for leaf in by_path(updates).values() if leaf is not None]
    count = sum(((~leaf.isfinite()).sum() for leaf in leaves), torch.tensor(0))
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


def skip_large_updates(
    updates: Tree, gradient_step: Any, params: Tree, max_squared_norm: float
) -> Decision:
    """For `MultiSteps`: whether the squared norm is not below a limit, and a dict with it.

    Give the limit with `functools.partial`.

    Args:
        max_squared_norm: The limit.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.skip_large_updates(x, 0, None, 9.0)[0]
    tensor(True)
    """
    square = global_norm(updates).square()
    skips = ~(square < max_squared_norm)
    return skips, {"should_skip": skips, "norm_squared": square}


@dataclass(frozen=True, eq=False, repr=False)
class Steps(Wrapper):
    factory, has_moments, every_leaf, holds_back = "MultiSteps", True, True, True

    every_k_schedule: Any = hyperparam(POSITIVE)
    use_grad_mean: bool = True
    should_skip_update_fn: Any = None
    token: object = field(default_factory=object)  # Tells it from others, also when masked.

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings.items() if name != "token"}

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        slots = {**super().init(setup), "acc_grads": PerElement(least_bits=32), "weight": Number()}
        slots |= dict.fromkeys(("mini_step", "gradient_step"), Number(0, torch.int64))
        return slots | ({"seen": Count()} if setup.skips_missing else {})

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        counts, old = self._counts(g, state, ctx), state.get("acc_grads", 0)
        weight, calls = state["weight"] + g.weight, state["mini_step"] + 1
        share = g.weight * inverse(weight)
        total = old + ((g.values - old) * share if self.use_grad_mean else g.values)
        closes = counts & (calls >= self.every_k_schedule)
        # A leaf moves if any call of the window has brought it a gradient.
        seen = {"seen": state["seen"] + g.present} if "seen" in state else {}
        present = seen["seen"] > 0 if seen else g.present
        window = replace(g.with_values(total), weight=weight, present=present)
        result = replace(ctx.inner[0](window, closes), weight=g.weight)
        growing = {"acc_grads": total, "weight": weight, "mini_step": calls} | seen
        new = {
            slot: where(closes, 0, where(counts, value, state.get(slot, 0)))
            for slot, value in growing.items()
        }
        result = result.reporting(g, counts) if self.should_skip_update_fn else result
        return result, new | {"gradient_step": state["gradient_step"] + closes}

    def _counts(self, g: Grads, state: Values, ctx: Context) -> Value:
        """Whether the call takes a place in the window. gradtx's two functions are fused."""
        function = self.should_skip_update_fn
        if function is None:
            return lift(1)
        if function is skip_not_finite:
            return g.all_finite()
        if getattr(function, "func", None) is skip_large_updates:
            limit = function.keywords.get("max_squared_norm")
            if isinstance(limit, int | float):
                return g.norm().square() < limit
        inputs = [g.values, ctx.params] if ctx.has_params else [g.values]
        ask = partial(self._ask, ctx)
        return ~ctx.decide(ask, "should_skip_update_fn", inputs, [state["gradient_step"]])

    def _ask(self, ctx: Context, given: Arguments) -> Any:
        grads, params = [*(tree_of(ctx.layout, ctx.leaves, x) for x in given.leaves), None][:2]
        ask = self.should_skip_update_fn
        return at_step(lambda step: ask(grads, step, params)[0], given.numbers[0])


class MultiSteps(GradientTransformation):
    """Give `opt` the mean, or the sum, of every `every_k_schedule` calls, and zeros between.

    A call that `should_skip_update_fn(updates, gradient_step, params)` refuses takes no place in
    the window. The size may be a schedule of the windows closed so far. Prefer `accumulate`, after
    which a held call runs no later stage and sends nothing.

    Args:
        opt: The transform that gets each window's result.
        every_k_schedule: The calls in a window, or a function from the number of closed windows to
            that.
        use_grad_mean: Pass on the mean, and not the sum.
        should_skip_update_fn: Such as `skip_not_finite`.
        accumulator_dtype: optax's argument. The sum is never narrower than float32.

    >>> tx = gx.MultiSteps(gx.sgd(1.0), 2, should_skip_update_fn=gx.skip_not_finite)
    >>> state = tx.init(torch.zeros(1))
    >>> for g in (1.0, torch.nan, 3.0):
    ...     update, state = tx.update(torch.tensor([g]), state)
    >>> update, tx.has_updated(state)
    (tensor([-2.]), tensor(True))
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Schedule,
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., Decision] | None = None,
        accumulator_dtype: Any = torch.float32,
    ) -> None:
        if torch.compiler.is_dynamo_compiling():
            given = opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype
            self._deferred = MultiSteps, given, {}
            return
        if not callable(every_k_schedule):
            check_count("MultiSteps: every_k_schedule", every_k_schedule)
        stages, self.inner_opt = stages_of(opt, "MultiSteps"), opt
        options = every_k_schedule, bool(use_grad_mean), should_skip_update_fn
        storage = stored_as("acc_grads", accumulator_dtype=accumulator_dtype)
        self._adopt([Steps(*options, spans=(len(stages),), storage=storage), *stages])

    def has_updated(self, state: State) -> Tensor:
        """Whether a window has closed, and no call has entered the next.

        >>> tx = gx.MultiSteps(gx.sgd(0.1), 2)
        >>> _, state = tx.update(torch.ones(1), tx.init(torch.ones(1)))
        >>> tx.has_updated(state)
        tensor(False)
        """
        pairs = zip(state._plan.names, state._stages, strict=True)
        tokens = {name: stage.token for name, stage in pairs if isinstance(stage, Steps)}
        own: Any = self._stages[0]
        names = [name for name in tokens if len(tokens) == 1 or tokens[name] is own.token]
        if len(names) != 1:
            raise ValueError(
                f"this MultiSteps is {len(names)} of the {len(tokens)} in the state's chain; ask "
                "one that the chain was built from, and build each part from one of its own"
            )
        held, closed = (state._read(f"{names[0]}/{x}") for x in ("mini_step", "gradient_step"))
        return (held == 0) & (closed > 0)

    def gradient_transformation(self) -> GradientTransformation:
        """Itself, since it already is one.

        >>> tx = gx.MultiSteps(gx.sgd(0.1), 2)
        >>> tx.gradient_transformation() is tx
        True
        """
        return self
