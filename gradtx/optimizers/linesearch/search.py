"""What all line searches share: their state, their keywords, and the reuse of their last point."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.core.chain import PARAMS
from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.kinds import Search
from gradtx.core.stage import Role, Setup, Slot, Tensors, Values
from gradtx.core.state import State, usable
from gradtx.core.value import where
from gradtx.distributed.drift import refuse_unknown_peers
from gradtx.layout.match import firsts, match_tree
from gradtx.layout.paths import Tree
from gradtx.layout.walk import filled
from gradtx.optimizers.linesearch.line import Line, Point, evaluate
from gradtx.runtime.leaves import GRADIENT, PARAMETER, piece_of
from gradtx_kernels.internals import transformed

_NEEDED = ("value", "grad", "value_fn")


@dataclass(frozen=True, eq=False, repr=False)
class LineSearch(Search):
    role = Role.OPTIMIZER
    has_moments = every_leaf = True
    first_info: ClassVar[Any]  # A named tuple of numbers, which say how a search went.

    @property
    def stores_grad(self) -> bool:
        return True

    def search(self, line: Line, start: Point, previous: float) -> tuple[Point, Any]:
        """The point to step to, and the info. `previous` is the step that the last search took."""
        raise NotImplementedError

    def takes(self, keyword: str) -> bool:
        return True  # It may be value_fn's.

    def structure(self) -> Any:
        return super().structure(), self.stores_grad

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if setup.layout.topology.process_group:
            raise ValueError(
                f"{setup.name} cannot run across ranks: each would search its own loss, and take "
                "another step. Use one process, or lbfgs(learning_rate, linesearch=None)"
            )
        if not setup.skips_missing:  # An optimizer checks at its step, once DDP may have come.
            what = f"{setup.name} searches this rank's loss alone"
            refuse_unknown_peers(setup.layout.topology, what)
        groups = setup.groups.values()
        real = reduce(torch.promote_types, (g.compute for g in groups), torch.float32).to_real()

        def number(x: float) -> Tensor:
            dtype = torch.int64 if isinstance(x, int) else real
            return torch.full((), x, dtype=dtype, device=setup.layout.home)

        info = self.first_info._make(map(number, self.first_info))
        state = {"learning_rate": number(1.0), "value": number(math.inf), "info": info}
        state |= {
            f"grad/{leaf.path}": torch.zeros(leaf.shape, dtype=group.compute, device=group.device)
            for group in (groups if self.stores_grad else ())
            for leaf in group.leaves
        }
        return {"state": Tensors(state)}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        if not ctx.leaves:
            return g, state
        inputs, why = [ctx.params, where(g.present, g.values, 0)], "it evaluates the loss"
        (updates,) = ctx.callback(partial(self._run, ctx), why, inputs, [g.gate])
        return g.with_values(updates), state

    def _run(self, ctx: Context, given: Arguments) -> Any:
        layout, old, (origin, direction) = ctx.layout, given.state, given.leaves
        function = _bound(ctx.name, given.keywords)
        if not given.numbers[0]:  # A skipped step evaluates nothing.
            return [direction], old
        params = given.keywords[PARAMS]
        if params.structure is None:  # torch.compile brings the leaves alone.
            tree = filled(
                layout.skeleton, dict(zip(params.match.paths, params.leaves, strict=True))
            )
        else:
            tree = params.holding(params.leaves)
        line = Line(layout, ctx.leaves, function, tree, origin, direction)
        grad = match_tree(layout, given.keywords["grad"])
        firsts(layout, grad, "entries of grad=")
        places = (layout.leaf_of[leaf.names[0]] for leaf in ctx.leaves)
        pieces = (piece_of(layout, i, grad, GRADIENT, params) for i in places)
        pairs = zip(pieces, direction, strict=True)
        grads = [torch.zeros_like(d) if x is None else x.detach() for x, d in pairs]
        start = line.point(0.0, _number(given.keywords["value"]), grads)

        end, info = self.search(line, start, float(old["learning_rate"]))
        numbers = {"learning_rate": end.step, "value": end.value}
        numbers |= {f"info.{field}": x for field, x in info._asdict().items()}
        new = {key: old[key].new_tensor(x) for key, x in numbers.items()}
        for leaf, x in zip(ctx.leaves, end.grads, strict=True) if self.stores_grad else ():
            new[f"grad/{leaf.path}"] = x.clone()  # It may be the caller's.
        updates = [d * end.step for d in direction]
        for k, leaf in enumerate(ctx.leaves):
            i = layout.group_with(leaf)
            # Rounded at random, a weight would not land on the point that was evaluated.
            if layout.groups[i].dtype != updates[k].dtype and ctx.params.at(i) is ctx.stored.at(i):
                x = origin[k].to(updates[k].dtype)
                updates[k] = (x + updates[k]).to(layout.groups[i].dtype) - x
        return [updates], new


def _number(value: Any) -> float:
    if isinstance(value, Tensor) and value.ndim:
        raise TypeError(f"value= must be the loss, not a tensor of shape {tuple(value.shape)}")
    return float(value.detach() if isinstance(value, Tensor) else value)


def _bound(name: str, keywords: Mapping[str, Any]) -> Callable[[Tree], Any]:
    """`value_fn`, with those of the call's keywords that are its own."""
    if missing := [f"{key}=" for key in _NEEDED if keywords.get(key) is None]:
        raise TypeError(
            f"{name} needs {', '.join(missing)}: call tx.step(grads, state, params, value=loss, "
            "grad=grads, value_fn=loss_fn)"
        )
    function, own = keywords["value_fn"], {}
    for key in keywords.keys() - {*_NEEDED, PARAMS, "flush"}:
        arguments = inspect.signature(function).parameters
        if key in arguments:
            own[key] = keywords[key]
        elif key not in ("weight", "count", "grad_fn"):
            if not any(a.kind == a.VAR_KEYWORD for a in arguments.values()):
                raise TypeError(f"{name} passes {key}= on to value_fn, which does not take it")
            own[key] = keywords[key]
    return partial(function, **own)


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tree]]:
    """A function `(params, *args, state, **kwargs) -> (value, grads)` that saves an evaluation.

    It returns what the chain's line search found at its last point, and calls `value_fn` only
    where there is none. So the loss must stay the same function, and nothing else may move the
    parameters. Frozen leaves and a tied weight's later names get `None`. See `lbfgs`.

    Args:
        value_fn: From the parameters, and any more arguments, to the loss.

    >>> def loss(w):
    ...     return w.square().sum()
    >>> w = torch.ones(2)
    >>> gx.value_and_grad_from_state(loss)(w, state=gx.lbfgs().init(w))
    (tensor(2.), tensor([2., 2.]))
    """

    def value_and_grad(params: Tree, *args: Any, state: State, **kwargs: Any) -> Any:
        arguments = lambda p: value_fn(p, *args, **kwargs), params, state
        if torch.compiler.is_dynamo_compiling():
            from gradtx.dynamo.graph_break import outside_graph

            return outside_graph(_reused, *arguments)
        return _reused(*arguments)

    return value_and_grad


def _reused(function: Callable[[Tree], Any], params: Tree, state: State) -> tuple[Tensor, Tree]:
    plan, tensors = usable(state)._plan, state._tensors
    pairs = zip(plan.names, state._stages, strict=True)
    names = [name for name, stage in pairs if isinstance(stage, LineSearch) and stage.stores_grad]
    if not names:
        raise ValueError(
            "the state holds no value and gradient; end the chain with scale_by_zoom_linesearch, "
            "or with scale_by_backtracking_linesearch(store_grad=True)"
        )
    if transformed():
        raise ValueError(
            "value_and_grad_from_state branches on the state's value, so it cannot be vmapped or "
            "differentiated; use gx.grad_and_value"
        )
    layout, value = plan.layout, tensors[f"{names[-1]}/value"]
    keys = [f"{names[-1]}/grad/{leaf.path}" for leaf in layout.leaves]
    # Under a mask the search knows neither the other leaves' gradients nor where they went.
    if value.isfinite() and all(key in tensors for key in keys):
        value, grads = value.clone(), [tensors[key].clone() for key in keys]
    else:
        given = match_tree(layout, params)
        firsts(layout, given, "parameters")
        weights: Sequence[Tensor] = [
            piece_of(layout, i, given, PARAMETER) for i in range(len(keys))
        ]
        value, gradients = evaluate(function, params, layout.leaves, weights)
        grads = gradients()
    found = {leaf.names[0]: grad for leaf, grad in zip(layout.leaves, grads, strict=True)}
    return value, filled(params, found)
