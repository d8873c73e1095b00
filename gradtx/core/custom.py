"""A user's own transform, written as for optax, as a stage."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core import intake
from gradtx.core.lane import Lane
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.state import State
from gradtx.internals import NAMESPACE
from gradtx.layout.layout import Group, Layout
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree, flatten, paths_of
from gradtx.layout.walk import filled
from gradtx.ranks.dtensors import copy_like, summed
from gradtx_kernels import Leaves


def factory_name(function: Callable[..., Any], default: str) -> str:
    """The function that made this one."""
    scopes = getattr(function, "__qualname__", "").split(".<locals>.")
    name = scopes[-2].rpartition(".")[2] if len(scopes) > 1 else default
    return name if name.isidentifier() else default


class Custom(Stage):
    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        if not callable(init) or not callable(update):
            raise TypeError("GradientTransformation takes two functions, init and update")
        super().__init__(factory_name(update, "custom"), traits=Trait.OPAQUE)
        self.init, self.update = init, update
        arguments = list(inspect.signature(update).parameters.values())
        self.any_keyword = any(a.kind == a.VAR_KEYWORD for a in arguments)
        self.keywords = {
            a.name for i, a in enumerate(arguments) if i > 2 or a.kind == a.KEYWORD_ONLY
        }

    def takes(self, keyword: str) -> bool:
        return self.any_keyword or keyword in self.keywords

    def structure(self) -> Any:
        return self.traits.value, len(self.masks)

    def setup(self, setup: Setup) -> None:
        params = [(group, setup.params[i].tensors) for i, group in setup.groups.items()]
        state = self.init(_tree(setup.layout, params))
        nested = optree.tree_leaves(state, lambda x: isinstance(x, State), namespace=NAMESPACE)
        if any(isinstance(inner, State) and inner._plan.windowed for inner in nested):
            raise ValueError(f"{setup.name} holds an accumulate; put that in the outer chain")
        leaves, spec = flatten(state)
        keys: list[str | None] = []
        for path, leaf in zip(paths_of(spec), leaves, strict=True):
            if leaf is not None and not isinstance(leaf, Tensor):
                raise TypeError(
                    f"the state of {setup.name} holds a {type(leaf).__name__} at {path!r}; make "
                    "it a tensor, so that a skipped step can keep the old value"
                )
            keys.append(None if leaf is None else path or "state")
            if leaf is not None:
                setup.keep(path or "state", _stored(leaf))
        setup.trees[setup.name] = spec, keys

    def apply(self, turn: Turn) -> None:
        run, layout, lanes = turn.run, turn.run.plan.layout, turn.lanes
        spec, keys = run.plan.trees[turn.name]
        grads = _tree(
            layout, [(lane.group, run.whole(lane, run.materialise(lane))) for lane in lanes]
        )
        params = None
        if all(lane.params is not None for lane in run.lanes):
            params = _tree(layout, [(lane.group, run.whole_params(lane)) for lane in lanes])
        # Copies, since an `update` that works in place must not reach the old state.
        state = optree.tree_unflatten(spec, [key and turn.get(key).clone() for key in keys])
        extra = {key: value for key, value in run.keywords.items() if self.takes(key)}

        result = self.update(grads, state, params, **extra)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"the update of {turn.name} must return (updates, state)")
        given, groups = match_tree(layout, result[0])[0], [lane.index for lane in lanes]
        columns = intake.gradients(layout, given, None, groups, f"{turn.name} update")
        for lane, column in zip(lanes, columns, strict=True):
            run.resume(lane, column)
        if run.donates and _borrows(columns, run.lanes):
            for lane in lanes:
                run.materialise(lane)
        for key, value in self._new_state(turn, result[1], keys):
            turn.propose(key, value)

    def _new_state(
        self, turn: Turn, state: Any, keys: list[str | None]
    ) -> list[tuple[str, Tensor]]:
        leaves, spec = flatten(state)
        pairs = zip(paths_of(spec), leaves, strict=True)
        found = {path or "state": leaf for path, leaf in pairs if leaf is not None}
        for key in sorted(found.keys() | set(filter(None, keys))):
            new = found.get(key)
            old = turn.get(key) if key in keys else None
            if not (
                isinstance(new, Tensor)
                and old is not None
                and new.shape == old.shape
                and torch.can_cast(new.dtype, old.dtype)
            ):
                raise ValueError(
                    f"the state of {turn.name} changed its structure or shape at {key!r}; return "
                    "tensors of the shapes and dtypes that its init made"
                )
        # Copies, as one may be a parameter that this step goes on to overwrite.
        return [(key, copy_like(new, turn.get(key))) for key, new in found.items()]


def _stored(leaf: Tensor) -> Tensor:
    """A copy for the state: no narrower than float32, and with no sum left pending."""
    half = leaf.dtype in (torch.float16, torch.bfloat16)
    return summed(leaf.to(torch.float32 if half else leaf.dtype, copy=True))


def _borrows(columns: Sequence[Leaves], lanes: Sequence[Lane]) -> bool:
    """Whether any of these updates lies in a parameter's memory."""
    held = {t.untyped_storage() for lane in lanes if lane.params for t in lane.params.tensors}
    return any(t.untyped_storage() in held for column in columns for t in column.tensors)


def _tree(layout: Layout, groups: Iterable[tuple[Group, Sequence[Tensor]]]) -> Tree:
    """The parameters' tree, with each of these weights once and None everywhere else."""
    values = {
        leaf.names[0]: leaf.wrap(piece)
        for group, pieces in groups
        for leaf, piece in zip(group.leaves, pieces, strict=True)
    }
    return filled(layout.skeleton, values)
