"""`GradientTransformation`: the public face of a sequence of stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, Literal

import torch

from gradtx.core.chain import Chain, chains
from gradtx.core.hyperparams import with_tensors
from gradtx.core.kinds import Adapter, How
from gradtx.core.stage import Stage
from gradtx.core.state import State, usable
from gradtx.core.views import chain_view
from gradtx.core.wrapper import enclosing
from gradtx.layout.build import Options
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree, TreeT
from gradtx.layout.placements import Placements
from gradtx.layout.selectors import Selector
from gradtx.layout.walk import by_path
from gradtx.runtime import results
from gradtx.runtime.call import run
from gradtx.runtime.changes import refuse_changes
from gradtx.runtime.request import Request
from gradtx.transformation.custom import Custom
from gradtx.transformation.grad_step import grad_step
from gradtx.transformation.reinitialise import reinitialise

_keys = count()


class GradientTransformation:
    """A transform of gradients. Every factory returns one, and `chain` joins them.

    Call it with two functions to write your own, as for optax: `init(params) -> state` and
    `update(updates, state, params, **extra) -> (updates, state)`. They get whole pytrees, with
    `None` at frozen and duplicate positions. The state is a pytree of tensors of fixed structure.

    Args:
        init: `init(params)` returns the first state.
        update: `update(updates, state, params, **extra)` returns the new updates and state.

    >>> def halve():
    ...     def update(updates, state, params=None):
    ...         return {name: u / 2 for name, u in updates.items()}, state
    ...     return gx.GradientTransformation(lambda params: (), update)
    >>> tx = gx.chain(halve(), gx.sgd(1.0))
    >>> tx.update({"w": torch.ones(2)}, tx.init({"w": torch.zeros(2)}))[0]
    {'w': tensor([-0.5000, -0.5000])}
    """

    # Set if it was made inside a compiled function: the (function, args, keywords) that build it.
    _deferred: Any = None

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._deferred = type(self), (init, update), {}
        else:
            self._adopt([Custom.of(init, update)])

    def __getattr__(self, name: str) -> Any:
        """Build a transform that was made inside a compiled function, when it is first used."""
        if self._deferred is None or "_chain" in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if torch.compiler.is_dynamo_compiling():
            from gradtx.dynamo.chains import example_of

            return getattr(example_of(self), name)
        torch.compiler.disable(self._build)()
        return getattr(self, name)

    def _build(self) -> None:
        vars(self).update(vars(_called(*self._deferred)))

    def _recipe(self) -> tuple[Any, ...]:
        """A function that rebuilds this transform, followed by its arguments."""
        if self._deferred is not None:
            return _called, *self._deferred
        return _with_tensors, self._chain, list(self._tensors.values())

    def _adopt(self, stages: Iterable[Stage]) -> None:
        self._chain = Chain(stages)
        # Copied out of the chain, or Dynamo would guard on the chain in order to read them.
        self._stages, self._tensors, self._key = (
            self._chain.stages,
            self._chain.tensors,
            str(next(_keys)),
        )
        self._adapters = self._chain.adapters
        chains[self._key] = self._chain

    def init(
        self,
        params: Tree,
        *,
        frozen: Selector | None = None,
        ties: Iterable[Sequence[str]] = (),
        find_ties: bool = True,
        tied_grads: Literal["auto", "once", "sum"] = "auto",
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
            find_ties: Whether names that hold the same tensor are one weight. With `False` they
                only start equal, as in JAX, and cannot be donated until a pure step parts them.
            tied_grads: What two tied names with the same gradient mean: `"once"` or `"sum"`.
                `"auto"` is once if it is the parameter's `.grad`, and otherwise an error.
            mesh: The `DeviceMesh` that `placements`, `pipeline` and `shard_reduce` speak of.
            placements: For plain tensors, `{selector: {dim: Shard(n) | Partial()}}`.
            pipeline: The mesh dim along which ranks hold different leaves.

        >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
        >>> gx.report(tx.init(w)).step
        0
        """
        options = Options(frozen, ties, find_ties, tied_grads, mesh, placements, pipeline)
        for stage in self._adapters:
            params = stage.trained(params)
        if torch.compiler.is_dynamo_compiling():
            from gradtx.dynamo.init import compiled_init

            if state := compiled_init(self, params, options):
                return state
        return reinitialise(self._chain, params, options)

    def update(
        self, grads: Tree, state: State, params: Tree = None, *, donate: bool = False, **extra: Any
    ) -> tuple[Tree, State]:
        """Transform gradients into updates for `apply_updates`. The keywords are `step`'s.

        Args:
            grads: A tree with the parameters' paths. `None` is a zero gradient.

        >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
        >>> updates, state = tx.update({"w": torch.ones(2)}, tx.init(w), w)
        >>> gx.apply_updates(w, updates)
        {'w': tensor([0.9000, 0.9000])}
        """
        if self._adapters:
            return self._adapted(self._adapters, grads, state, params, How(False, donate, extra))
        return self._call(grads, state, params, _form(grads, state, params), donate, extra)

    def step(
        self, grads: Tree, state: State, params: TreeT, *, donate: bool = False, **extra: Any
    ) -> tuple[TreeT, State]:
        """`update` and `apply_updates` in one, with no tree of updates in between.

        Args:
            grads: A tree with the parameters' paths. `None` is a zero gradient.
            state: From `init` or the last call.
            params: The parameters.
            donate: Overwrite the parameters and the state's buffers, and use up `state`.
            **extra: `weight=n` if the gradients are a mean over n items, `count=n` if they are a
                sum, `flush=True` to close the window, and whatever your own transforms take.

        >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
        >>> w, state = tx.step({"w": torch.ones(2)}, tx.init(w), w)
        >>> w
        {'w': tensor([0.9000, 0.9000])}
        """
        if params is None:
            raise TypeError("step needs the parameters; update works without them")
        if self._adapters:
            return self._adapted(self._adapters, grads, state, params, How(True, donate, extra))
        return self._call(grads, state, params, None, donate, extra)

    def grad_step(
        self,
        fn: Callable[..., Any],
        state: State,
        params: TreeT,
        *args: Any,
        has_aux: bool = False,
        module: torch.nn.Module | None = None,
        create_graph: bool | None = None,
        donate: bool = False,
        **extra: Any,
    ) -> tuple[TreeT, State, Any]:
        """`grad_and_value` of `fn(params, *args)` and `step` in one. It also returns the value.

        Each leaf's gradient is added to the window, or put in its bucket and sent, as soon as
        backward has made it, and is then freed. Where that cannot be done it takes the two in turn,
        and `explain` says why. The keywords are those of the two. A stage that needs the loss or
        the function gets it.

        Args:
            fn: `fn(params, *args)` returns the loss, or `(loss, aux)` with `has_aux`.
            *args: Passed on to `fn`.
            has_aux: Return `(loss, aux)` as the value.
            module: Keeps the parameters installed in it until backward ends, so `fn` can call it.
            create_graph: Whether the step can be differentiated through its gradients. It must be
                given if a parameter has a `grad_fn`.

        >>> tx, w = gx.chain(gx.accumulate(2), gx.sgd(0.5)), torch.zeros(1)
        >>> state = tx.init(w)
        >>> for x in (1.0, 3.0):
        ...     w, state, loss = tx.grad_step(lambda w, x: (w * x).sum(), state, w, x)
        >>> w
        tensor([-1.])
        """
        return grad_step(
            self, fn, state, params, args, has_aux, module, create_graph, donate, extra
        )

    def _adapted(
        self, stages: Sequence[Adapter], grads: Tree, state: State, params: Tree, how: How
    ) -> tuple[Tree, State]:
        """Make the call through the `adapt` of each of `stages`, the first outermost."""
        usable(state)
        if stages:
            return stages[0].adapt(partial(self._adapted, stages[1:]), grads, state, params, how)
        like = None if how.steps else _form(grads, state, params)
        return self._call(grads, state, params, like, how.donate, how.extra)

    def _call(
        self, grads: Tree, state: State, params: Tree, like: Tree, donate: bool, extra: Any
    ) -> tuple[Tree, State]:
        """Run one call, and return updates shaped as the tree `like`, or new parameters if None."""
        layout, steps = usable(state)._plan.layout, like is None
        if layout.untied or layout.requires_grad:
            refuse_changes(layout, params, donate and steps)
        held, flushed, position = window = state._next(extra.get("flush"))
        if torch.compiler.is_dynamo_compiling():
            from gradtx.dynamo.calls import compiled_call

            return compiled_call(self, state, (grads, params, like), bool(donate), window, extra)
        given: Any = None if params is None else match_tree(layout, params)
        chain, grads, donate = self._chain, match_tree(layout, grads), bool(donate)
        request = Request(
            chain, state, grads, given, steps, donate, extra, held, flushed, position, chain.tensors
        )
        pieces, state = run(request)
        if steps:
            if not (pieces or given.match.shared) and type(given.structure) is tuple:
                return params.copy(), state
            return given.holding(results.new_params(layout, given, pieces)), state
        form = given or match_tree(layout, like)
        return form.holding(results.updates(layout, form, pieces)), state

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        """So that `init, update = tx` unpacks."""
        return iter((self.init, self.update))

    def __reduce__(self) -> Any:
        return of_stages, self._stages

    def __repr__(self) -> str:
        if len(self._stages) == 1:
            return repr(self._stages[0])
        pairs = zip(self._stages, enclosing(self._stages), strict=True)
        lines = (f"\n{'    ' * (1 + len(around))}{stage}," for stage, around in pairs)
        return f"chain({''.join(lines)}\n)"

    def _repr_html_(self) -> str:
        return chain_view(self._stages).html()


GradientTransformationExtraArgs = GradientTransformation  # Any transform may take keywords.


def _form(grads: Tree, state: State, params: Tree) -> Tree:
    """The tree whose structure the updates take.

    That is the parameters, else the gradients if they have every path, else the tree `init` saw.
    """
    if params is not None:
        return params
    given, skeleton = by_path(grads), usable(state)._plan.layout.skeleton
    return grads if grads is not None and set(given) == set(by_path(skeleton)) else skeleton


def of_stages(*stages: Stage) -> GradientTransformation:
    transformation = GradientTransformation.__new__(GradientTransformation)
    transformation._adopt(stages)
    return transformation


def _called(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


def _with_tensors(chain: Chain, tensors: Sequence[Any]) -> GradientTransformation:
    values = iter(tensors)
    return of_stages(*chain.with_values(lambda value: with_tensors(value, values)).stages)


def stages_of(transformation: Any, what: str) -> tuple[Stage, ...]:
    if not isinstance(transformation, GradientTransformation):
        cure = "; call it first" if callable(transformation) else ""
        raise TypeError(
            f"{what} takes gradtx transforms, not {type(transformation).__name__}{cure}"
        )
    return transformation._stages
