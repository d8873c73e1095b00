"""A user's own transform, written as for optax, as a stage."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.chain import PARAMS
from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.stage import Setup, Slot, Stage, Tensors, Values
from gradtx.core.state import State
from gradtx.distributed.dtensors import copy_like, local, summed
from gradtx.internals import NAMESPACE, copy_on_write, is_untouched
from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.match import firsts, match_tree
from gradtx.layout.paths import Tree, named
from gradtx.layout.walk import by_path, filled
from gradtx.runtime.leaves import piece_of
from gradtx_kernels.norms import widest


def factory_name(function: Callable[..., Any], default: str) -> str:
    """The name of the function that `function` was defined in, or `default`."""
    scopes = getattr(function, "__qualname__", "").split(".<locals>.")
    name = scopes[-2].rpartition(".")[2] if len(scopes) > 1 else default
    return name if name.isidentifier() else default


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Stage):
    """A stage that calls a user's `init` and `update` on whole trees."""

    init_fn: Callable[..., Any] = field(repr=False)
    update_fn: Callable[..., Any] = field(repr=False)
    # The keywords that `update_fn` takes. None if it takes any.
    keywords: frozenset[str] | None = field(repr=False)
    # Whether the stage's mask also applies to keywords that are trees like the parameters.
    masks_keywords: bool = field(default=False, kw_only=True, repr=False)

    @staticmethod
    def of(init: Callable[..., Any], update: Callable[..., Any]) -> "Custom":
        if not callable(init) or not callable(update):
            raise TypeError("GradientTransformation takes two functions, init and update")
        arguments = list(inspect.signature(update).parameters.values())
        names = frozenset(
            a.name for i, a in enumerate(arguments) if i > 2 or a.kind == a.KEYWORD_ONLY
        )
        return Custom(
            init, update, None if any(a.kind == a.VAR_KEYWORD for a in arguments) else names
        )

    @property
    def factory(self) -> str:  # type: ignore[override]
        return factory_name(self.update_fn, "custom")

    def takes(self, keyword: str) -> bool:
        return keyword != PARAMS and (self.keywords is None or keyword in self.keywords)

    def structure(self) -> Any:
        return "custom", len(self.masks)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        leaves = [leaf for group in setup.groups.values() for leaf in group.leaves]
        state = self.init_fn(tree_of(setup.layout, leaves, setup.params))
        nested = optree.tree_leaves(state, lambda x: isinstance(x, State), namespace=NAMESPACE)
        if any(isinstance(inner, State) and inner._plan.windowed for inner in nested):
            raise ValueError(f"{setup.name} holds an accumulate; put that in the outer chain")
        for path, leaf in named(state).items():
            if leaf is not None and not isinstance(leaf, Tensor):
                raise TypeError(
                    f"the state of {setup.name} holds a {type(leaf).__name__} at {path!r}; make "
                    "it a tensor, so that a skipped step can keep the old value"
                )
        return {
            "state": Tensors(
                optree.tree_map(partial(_stored, setup.layout.home), state, namespace=NAMESPACE)
            )
        }

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        # The user's function may not be linear, so it always gets unscaled gradients.
        scaled = g.scale.node.known != 1
        true = (g * (1 / g.scale) if scaled else g).values
        inputs = [true, ctx.params] if ctx.has_params else [true]
        (updates,) = ctx.callback(
            partial(self._run, ctx), "it is a function of whole trees", inputs, when_due=True
        )
        # `g.values * 0` is NaN after an overflow, so `check_finite` still lowers the loss scale.
        return g.with_values(updates * g.scale + g.values * 0 if scaled else updates), state

    def _run(self, ctx: Context, given: Arguments) -> tuple[Any, Mapping[str, Tensor]]:
        layout, name = ctx.layout, ctx.name
        grads, params = [*(tree_of(layout, ctx.leaves, x) for x in given.leaves), None][:2]
        # Copies, since an `update` that works in place must not reach the old state.
        spec, keys = given.structure
        lent = {key: copy_on_write(tensor) for key, tensor in given.state.items()}
        state = spec.unflatten([key and lent[key] for key in keys])
        extra = {key: value for key, value in given.keywords.items() if self.takes(key)}
        if self.masks_keywords:
            extra = {key: _masked(ctx, value) for key, value in extra.items()}
        result = self.update_fn(grads, state, params, **extra)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"the update of {name} must return (updates, state)")
        updates = match_tree(layout, result[0])
        firsts(layout, updates, f"{name} updates")
        places = (i for group in ctx.groups for i in range(len(layout.leaves))[layout.spans[group]])
        pieces = [piece_of(layout, i, updates, f"{name} update") for i in places]
        new = _new_state(name, result[1], given.state)
        changed = (key for key, x in new.items() if not (x is lent[key] and is_untouched(x)))
        # Copy the new state, as it may hold a parameter that this step goes on to overwrite.
        return [pieces], {key: local(copy_like(new[key], given.state[key])) for key in changed}


def _masked(ctx: Context, value: Any) -> Any:
    given, skeleton = by_path(value), ctx.layout.skeleton
    if given.keys() != by_path(skeleton).keys():
        return value
    return filled(skeleton, {leaf.names[0]: given[leaf.names[0]] for leaf in ctx.leaves})


def _new_state(name: str, state: Any, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {path or "state": leaf for path, leaf in named(state).items() if leaf is not None}
    for key in sorted(found.keys() | before.keys()):
        new, old = found.get(key), before.get(key)
        if not (
            isinstance(new, Tensor)
            and old is not None
            and new.shape == old.shape
            and (new.dtype == old.dtype or torch.can_cast(new.dtype, old.dtype))
        ):
            raise ValueError(
                f"the state of {name} changed its structure or shape at {key!r}; return tensors "
                "of the shapes and dtypes that its init made"
            )
    return found


def _stored(home: torch.device, leaf: Tensor) -> Tensor:
    """A copy of a tensor for the state: no narrower than float32, and with `Partial` sums done.

    A 0-d tensor moves to `home`, where skips are decided, so the host need not wait for a verdict.
    """
    dtype = torch.float32 if leaf.dtype in (torch.float16, torch.bfloat16) else leaf.dtype
    moves = leaf.ndim == 0 and leaf.is_cpu and (dtype != torch.float64 or widest(home) == dtype)
    return summed(leaf.to(home if moves else leaf.device, dtype, copy=True))


def tree_of(layout: Layout, leaves: Sequence[Leaf], pieces: Sequence[Tensor]) -> Tree:
    """The parameters' tree, with each of these weights once and None everywhere else."""
    values = {leaf.names[0]: leaf.wrap(piece) for leaf, piece in zip(leaves, pieces, strict=True)}
    return filled(layout.skeleton, values)
