"""`GradientTransformation` and `chain`: the public face of a sequence of stages."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.call import Call, execute
from gradtx.core.compiled import chains, enter_compiled
from gradtx.core.custom import Custom
from gradtx.core.plan import declared_hyperparams
from gradtx.core.setup import initialise
from gradtx.core.stage import Stage
from gradtx.core.state import State, usable
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree
from gradtx.layout.placements import Placements
from gradtx.layout.selectors import Selector
from gradtx.layout.walk import by_path


class GradientTransformation:
    """A transform of gradients. Every factory returns one, and `chain` joins them.

    Call it with two functions to write your own, as for optax: `init(params) -> state` and
    `update(updates, state, params, **extra) -> (updates, state)`. They get whole pytrees, with
    `None` at frozen and duplicate positions. The state is a pytree of tensors of fixed structure.

    >>> def halve():
    ...     def update(updates, state, params=None):
    ...         return {name: u / 2 for name, u in updates.items()}, state
    ...     return gx.GradientTransformation(lambda params: (), update)
    >>> tx = gx.chain(halve(), gx.sgd(1.0))
    >>> tx.update({"w": torch.ones(2)}, tx.init({"w": torch.zeros(2)}))[0]
    {'w': tensor([-0.5000, -0.5000])}
    """

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        self._adopt([Custom(init, update)])

    def _adopt(self, stages: Iterable[Stage]) -> None:
        self._stages = tuple(stages)
        self._declared = declared_hyperparams(self._stages)
        self._tensors = {k: v for k, v in self._declared.items() if isinstance(v, Tensor)}
        self._key = uuid.uuid4().hex
        chains[self._key] = self

    def init(
        self,
        params: Tree,
        *,
        frozen: Selector | None = None,
        ties: Iterable[Sequence[str]] = (),
        tied_grads: str = "auto",
        mesh: Any = None,
        placements: Placements | None = None,
        pipeline: str | None = None,
    ) -> State:
        """Check the chain's order and build its state.

        It is collective where there is a mesh, a DTensor or `shard_reduce`.

        Args:
            params: Any pytree of tensors. Integer leaves are frozen.
            frozen: A selector of leaves that get no state and no update.
            ties: Groups of paths that are one weight, beyond those that share memory.
            tied_grads: What two tied names with the same gradient mean: `"once"` or `"sum"`.
                `"auto"` is once, with a warning unless it is the parameter's `.grad`.
            mesh: The `DeviceMesh` that `placements`, `pipeline` and `shard_reduce` speak of.
            placements: For plain tensors, `{selector: {dim: Shard(n) | Partial()}}`.
            pipeline: The mesh dim along which ranks hold different leaves.
        """
        return initialise(
            self._stages, params, frozen, ties, tied_grads, mesh, placements, pipeline
        )

    def update(
        self, grads: Tree, state: State, params: Tree = None, *, donate: bool = False, **extra: Any
    ) -> tuple[Tree, State]:
        """Transform gradients into updates for `apply_updates`. The keywords are `step`'s."""
        like = _fullest(grads, usable(state)._plan.layout.skeleton) if params is None else params
        return self._call(grads, state, params, like, donate, extra)

    def step(
        self, grads: Tree, state: State, params: Tree, *, donate: bool = False, **extra: Any
    ) -> tuple[Tree, State]:
        """`update` and `apply_updates` in one, with no tree of updates in between.

        Args:
            grads: A tree with the parameters' paths. `None` is a zero gradient.
            state: From `init` or the last call.
            params: The parameters.
            donate: Overwrite the parameters and the state's buffers, and use up `state`.
            **extra: `weight=n` if the gradients are a mean over n items, `count=n` if they are a
                sum, `flush=True` to close the window, and whatever your own transforms take.
        """
        if params is None:
            raise TypeError("step needs the parameters; update works without them")
        return self._call(grads, state, params, None, donate, extra)

    def _call(
        self, grads: Tree, state: State, params: Tree, like: Tree, donate: bool, extra: Any
    ) -> tuple[Tree, State]:
        """`like` is the tree that updates take the form of. None asks for new parameters."""
        plan, position = usable(state)._plan, state._position + 1
        closes = False
        if extra.get("flush") or position == plan.every:  # A branch, for the compiler to guard.
            closes = True
        enter = enter_compiled if torch.compiler.is_dynamo_compiling() else _enter
        result, tensors = enter(self, state, grads, params, like, bool(donate), closes, extra)
        position = 0 if closes or plan.every is None else position
        return result, State(self._stages, plan, tensors, position)

    def __reduce__(self) -> Any:
        return of_stages, self._stages

    def __repr__(self) -> str:
        if len(self._stages) == 1:
            return repr(self._stages[0])
        return "chain(" + "".join(f"\n    {stage}," for stage in self._stages) + "\n)"

    def _repr_html_(self) -> str:
        from gradtx.reporting.views import chain_view

        return chain_view(self._stages).html()


def _enter(
    chain: GradientTransformation, state: State, grads: Tree, params: Tree, like: Tree, *rest: Any
) -> tuple[Tree, dict[str, Tensor]]:
    layout = state._plan.layout
    given, spec = (None, None) if params is None else match_tree(layout, params)
    form, spec = (None, spec) if like is None else match_tree(layout, like)
    trees = match_tree(layout, grads)[0], given, form
    call = Call(chain._stages, chain._declared, state._plan, state._tensors, *trees, *rest)
    leaves, tensors = execute(call)
    assert spec is not None
    return spec.unflatten(leaves), tensors


def _fullest(grads: Tree, skeleton: Tree) -> Tree:
    """Updates take the form of the gradients, unless those leave positions out."""
    given = by_path(grads)
    return grads if grads is not None and set(given) == set(by_path(skeleton)) else skeleton


def of_stages(*stages: Stage) -> GradientTransformation:
    transformation = GradientTransformation.__new__(GradientTransformation)
    transformation._adopt(stages)
    return transformation


def stages_of(transformation: Any, what: str) -> tuple[Stage, ...]:
    if not isinstance(transformation, GradientTransformation):
        cure = "; call it first" if callable(transformation) else ""
        raise TypeError(
            f"{what} takes gradtx transforms, not {type(transformation).__name__}{cure}"
        )
    return transformation._stages


def chain(*args: GradientTransformation) -> GradientTransformation:
    """Apply transforms one after the other. Nested chains are flattened.

    >>> gx.chain(gx.check_finite(), gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1)))
    chain(
        check_finite(),
        clip_by_global_norm(max_norm=1, ord=2.0),
        scale_by_learning_rate(learning_rate=0.1),
    )
    """
    return of_stages(*(stage for arg in args for stage in stages_of(arg, "chain")))
