"""A chain as a graph can hold it: by key, with the tensors that it is made of or closes over."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import Chain, TracedChain, chains
from gradtx.core.hyperparams import NUMBER, Curve, as_scalar, scheduled, tensors_in, with_tensors
from gradtx.dynamo.closures import Closures, Substitution, is_real, read
from gradtx.dynamo.recipes import Recipe, described, keep, kept, rebuilt
from gradtx.dynamo.tracer import at_compile_time, make_returnable
from gradtx.internals import closures_allowed
from gradtx_kernels.internals import any_requires_grad, observed

_UNKNOWN = torch.full((), math.nan, dtype=torch.float64, device="cpu")

# A chain's key and tensors; and the name of its `Closures`, if they were read, and their tensors.
Inputs = tuple[str, list[Tensor], str | None, list[Tensor]]


class _Deferred:
    """A transform made inside a compiled function. It is rebuilt from each trace's tensors."""

    def __init__(self, recipe: Recipe, tensors: Sequence[Tensor], hidden: bool) -> None:
        self.recipe, self.traced = recipe, []  # type: ignore[var-annotated]
        # Whether a function closes over tensors, which the custom operator cannot pass to it.
        self.hidden = hidden
        with closures_allowed():
            self.transformation = rebuilt(recipe, tensors)
            self.blank = chain = self.transformation._chain
            if tensors:
                self.blank = chain.with_values(self._blanked)

    def _blanked(self, value: Any) -> Any:
        value = with_tensors(value, repeat(_UNKNOWN))
        return Curve(_unknown, (*tensors_in(value),)) if self.hidden and callable(value) else value

    def chain(self, tensors: Sequence[Tensor]) -> Chain:
        chain = rebuilt(self.recipe, tensors)._chain
        if observed():  # Keep the chain alive, as the custom operator refers to it weakly.
            self.traced.append(chain)
        return chain


def _unknown(step: Tensor, *_: Tensor) -> Tensor:
    return step * math.nan


def _deferred_key(recipe: Recipe, tensors: Sequence[Tensor], hidden: bool) -> str:
    """The key in `kept` of a recipe's `_Deferred`, which is made on first use.

    Equal recipes have equal keys, so that states from several graphs pass the same guards.
    """
    key = "_" + hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not hasattr(kept, key):
        setattr(kept, key, _Deferred(recipe, tensors, hidden))
    return key


def _key_and_tensors(transformation: Any) -> tuple[str, list[Tensor]]:
    if transformation._deferred is None:
        return transformation._key, list(transformation._tensors.values())
    found: list[tuple[Tensor, bool]] = []
    recipe = described(transformation, found)
    tensors = [tensor for tensor, _ in found]
    return at_compile_time(_deferred_key, recipe, tensors, any(x for _, x in found)), tensors


def example_of(transformation: Any) -> Any:
    """A real transform like a deferred one in all but its tensors."""
    return getattr(kept, _key_and_tensors(transformation)[0]).transformation


@torch.compiler.assume_constant_result
def _closures(key: str, plain: bool, differentiable: bool) -> str | None:
    deferred = getattr(kept, key, None)
    stages = (deferred.transformation._chain if deferred else chains[key]).stages
    found = Closures(x for stage in stages for name, x in vars(stage).items() if name != "masks")
    wanted = plain or (deferred and deferred.hidden) or (differentiable and found.requires_grad)
    return keep(found) if wanted and (found.tensors or found.others) else None


def chain_inputs(transformation: Any, plain: bool, donates: bool = False) -> Inputs:
    """The graph's inputs for a chain.

    `plain` says that the call is traced as plain torch, so closures' tensors must be inputs too.
    The custom operator reads closures itself.
    """
    key, tensors = _key_and_tensors(transformation)
    differentiable = torch.is_grad_enabled() and not donates
    plain = plain or (differentiable and any(x.requires_grad for x in tensors))
    if (name := _closures(key, plain, differentiable)) is None:
        return key, tensors, None, []
    return key, tensors, name, _closed_over(name)


def _closed_over(name: str) -> list[Tensor]:
    closures = getattr(kept, name)
    at_compile_time(len, [read(place) for place in closures.others])  # Makes Dynamo guard on them.
    return [read(place) for place in closures.tensors]


def scheduled_in_graph(key: str, schedule: Any, step: Tensor) -> Tensor:
    """A schedule's value, as eager code computes it."""
    found: list[tuple[Tensor, bool]] = []
    recipe = described(schedule, found)
    tensors = [tensor for tensor, _ in found]
    name = at_compile_time(_closures_of, recipe, tensors)
    return _scheduled(key, name, tensors, _closed_over(name), step)


def _closures_of(recipe: Recipe, tensors: Sequence[Tensor]) -> str:
    name = keep(Closures([rebuilt(recipe, tensors)]))
    setattr(kept, f"{name}_recipe", recipe)
    return name


@torch.compiler.allow_in_graph
def _scheduled(
    key: str, name: str, tensors: list[Tensor], closed: list[Tensor], step: Tensor
) -> Tensor:
    with closures_allowed(), Substitution(getattr(kept, name).tensors, closed):
        schedule = rebuilt(getattr(kept, f"{name}_recipe"), tensors)
        return as_scalar(scheduled(key, schedule, NUMBER, step), step.device).clone()


@contextmanager
def resolved(inputs: Inputs, example: Tensor | None) -> Iterator[tuple[Chain, Any, bool]]:
    """Turn `inputs` back into the chain, its tensors, and whether it must run as plain torch."""
    key, tensors, name, closed = inputs
    deferred = getattr(kept, key, None)
    tracing = example is not None and not is_real(example)
    places = getattr(kept, name).tensors if name else ()
    with closures_allowed(), Substitution(places, closed) if tracing else nullcontext():
        chain = deferred.chain(tensors) if deferred else chains[key]
        own = chain.tensors if deferred else dict(zip(chain.tensors, tensors, strict=True))
        differentiated = torch.is_grad_enabled() and any_requires_grad(closed)
        yield chain, own, differentiated or bool(deferred and deferred.hidden)


def chain_after(transformation: Any, inputs: Inputs, hyperparams: list[Tensor]) -> Any:
    """The chain for a state that the graph has made."""
    if transformation._deferred is None:
        return transformation._chain
    chain = getattr(kept, inputs[0]).blank
    if hyperparams:
        make_returnable(chain := TracedChain(chain, hyperparams), [])
    return chain
