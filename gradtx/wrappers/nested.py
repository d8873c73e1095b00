"""Chains that run inside a callback, on a state of their own: `flatten`, and what builds on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.kinds import Adapter, Surrounding
from gradtx.core.order import FRONT
from gradtx.core.stage import Setup, Slot, refuse_pieces
from gradtx.core.state import State
from gradtx.distributed.dtensors import copy_like, whole
from gradtx.layout.paths import Tree, natural
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.transformation.custom import Custom
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of


@dataclass(frozen=True, eq=False, repr=False)
class Named(Custom):
    """A function of whole trees that gradtx has written."""

    name: str = field(repr=False)

    @property
    def factory(self) -> str:  # type: ignore[override]
        return self.name


def nestable(inner: GradientTransformation, what: str) -> GradientTransformation:
    for stage in stages_of(inner, what):
        # What it would say of the parameters or the loss scale cannot leave a callback.
        prepares = getattr(type(stage), "prepare", Surrounding.prepare) is not Surrounding.prepare
        if stage.role in FRONT or isinstance(stage, Adapter) or prepares:
            raise ValueError(
                f"{stage.factory} acts on the whole call, and cannot be inside {what}; put it in "
                "the outer chain"
            )
    return inner


@dataclass(frozen=True, eq=False, repr=False)
class Nested(Named):
    """Its chain sees whole, row-major leaves, so that its state is alike for any layout."""

    has_moments = True

    def key(self) -> Any:
        return self.structure(), id(self.update_fn)

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        refuse_pieces(setup)
        if setup.layout.topology.pipeline:
            raise ValueError(f"{setup.name} needs all leaves, and pipeline stages hold only theirs")
        return super().init(setup)


def plain(tree: Tree) -> Tree:
    """At least float32, as `init` gets the parameters and `update` may get their masters."""
    return mapped(lambda _, x: x if x is None else _wide(whole(x)).contiguous(), tree)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def update_nested(
    inner: GradientTransformation, updates: Tree, state: State, params: Tree, extra: Any
) -> tuple[Tree, State]:
    """With those of the call's keywords that its stages take."""
    taken = {k: v for k, v in extra.items() if any(stage.takes(k) for stage in inner._stages)}
    taken = {k: v for k, v in taken.items() if k not in ("weight", "count", "flush")}
    result, state = inner.update(plain(updates), state, plain(params), **taken)
    likes = by_path(updates)
    return mapped(lambda path, x: x if x is None else copy_like(x, likes[path]), result), state


@dataclass(frozen=True, eq=False, repr=False)
class Flatten(Nested):
    inner: GradientTransformation = field(repr=False)

    def takes(self, keyword: str) -> bool:
        return any(stage.takes(keyword) for stage in self.inner._stages)


def _leaves(tree: Tree) -> dict[str, Tensor]:
    found = by_path(tree)
    return {path: found[path] for path in sorted(found, key=natural) if found[path] is not None}


def _vector(tree: Tree) -> Tensor:
    leaves = [whole(leaf).reshape(-1) for leaf in _leaves(tree).values()]
    return torch.cat(leaves or [torch.zeros(0)])


def _init(inner: GradientTransformation, params: Tree) -> State:
    return inner.init(_wide(_vector(params)))


def _update(
    inner: GradientTransformation, updates: Tree, state: State, params: Tree, **extra: Any
) -> tuple[Tree, State]:
    leaves, vector = _leaves(updates), _vector(updates)
    weights = None if params is None else _vector(params).to(vector.dtype)
    result, state = update_nested(inner, vector, state, weights, extra)
    parts = result.split([leaf.numel() for leaf in leaves.values()])
    pairs = zip(leaves.items(), parts, strict=True)
    return filled(
        updates, {k: copy_like(x.view(like.shape), like) for (k, like), x in pairs}
    ), state


@factory
def flatten(inner: GradientTransformation) -> GradientTransformation:
    """Run `inner` on all leaves joined into one vector.

    It is for a transform that must see them so. gradtx already steps all leaves in one launch, and
    joining them costs copies.

    >>> tx, tree = gx.flatten(gx.clip_by_block_rms(1.0)), [torch.tensor([1.0]), torch.tensor([7.0])]
    >>> tx.update(tree, tx.init(tree))[0]
    [tensor([0.2000]), tensor([1.4000])]
    """
    functions = (partial(function, nestable(inner, "flatten")) for function in (_init, _update))
    return of_stages(Flatten(*functions, None, "flatten", inner))  # type: ignore[call-arg, arg-type]
