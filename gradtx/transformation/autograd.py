"""`scaled` and `grad_and_value`: scaled gradients of a function of the parameters."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import repeat
from operator import attrgetter, is_, setitem
from typing import Any

import torch
from torch import Tensor

from gradtx.core.state import State, usable
from gradtx.internals import run_backward
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.runtime.backward import survey
from gradtx.runtime.growth import keep_quiet
from gradtx.transformation.installing import (
    Installed,
    gathers_its_own,
    installed_in_graph,
    own_parameters,
)
from gradtx_kernels.internals import any_requires_grad, transformed

_CHECKPOINTING = (
    "activation checkpointing recomputes after functional_call has put the module's own weights "
    "back. Pass gx.grad_and_value(fn, state, module=model), which keeps these installed until "
    "backward ends; other saved-tensor hooks need it too"
)


# Takes the scaled loss, the function's result and the weights. Returns whether it ran backward.
Backward = Callable[[Tensor, Any, list[Tensor]], bool]
_TENSORS, _grad_fn = repeat(Tensor), attrgetter("grad_fn")


def scaled(loss: Tensor, state: State) -> Tensor:
    """The loss times the current scale, in at least float32. The loss itself without a scale.

    >>> state = gx.chain(gx.scale_loss(), gx.unscale(), gx.check_finite()).init(torch.zeros(1))
    >>> gx.scaled(torch.tensor(2.0, dtype=torch.float16), state)
    tensor(131072.)
    """
    key = usable(state)._plan.scale
    if key is None:
        return loss
    wide = torch.promote_types(loss.dtype, torch.float32)
    return loss.to(wide) * state._read(key).detach().to(loss.device, wide, copy=True)


def grad_and_value(
    fn: Callable[..., Any],
    state: State,
    *,
    has_aux: bool = False,
    module: torch.nn.Module | None = None,
    create_graph: bool | None = None,
) -> Callable[..., tuple[Tree, Any]]:
    """As in `torch.func`: scaled gradients of the first argument, and the unscaled loss.

    Each tied weight is differentiated once, and no frozen or unused leaf: those positions hold
    `None`. In eager code it costs what `.backward()` costs. Inside `torch.func` and
    `torch.compile` it uses `torch.func`, which gives zeros for an unused leaf.

    Args:
        fn: `fn(params, *args, **kwargs)` returns a scalar loss, or `(loss, aux)` with `has_aux`.
        state: The current state, for its loss scale and its layout.
        has_aux: Return `(grads, (loss, aux))`.
        module: Keeps the parameters installed in it until backward ends, which activation
            checkpointing needs. Under FSDP2 they must be its own.
        create_graph: Whether the gradients can be differentiated. It must be given if a
            parameter has a `grad_fn`.

    >>> params = {"w": torch.tensor(3.0)}
    >>> gx.grad_and_value(lambda p: p["w"] ** 2, gx.sgd(0.1).init(params))(params)
    ({'w': tensor(6.)}, tensor(9.))
    """
    objective = Objective(fn, usable(state), has_aux, module, create_graph, False)
    return lambda params, *args, **kwargs: objective.differentiate(params, args, kwargs)


class Objective:
    """A user's function, and how it is to be differentiated."""

    backward: Backward | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        state: State,
        has_aux: bool,
        module: torch.nn.Module | None,
        create_graph: bool | None,
        may_be_constant: bool,
    ) -> None:
        self.fn, self.state, self.layout, self.has_aux = fn, state, state._plan.layout, has_aux
        self.module, self.create_graph = module, create_graph
        # In a distributed job one rank may have no data, and so a constant loss.
        self.may_be_constant = may_be_constant or self.layout.topology.process_group is not None

    def differentiate(self, params: Tree, args: Any, kwargs: Any) -> tuple[Tree, Any]:
        if torch.compiler.is_dynamo_compiling() or transformed():
            return self._with_func(params, args, kwargs)
        if self.module is not None and self.layout.has_dtensors and gathers_its_own(self.module):
            return self._with_fsdp(params, args, kwargs)
        if torch.is_grad_enabled():
            return self._with_autograd(params, args, kwargs)
        with torch.enable_grad():
            return self._with_autograd(params, args, kwargs)

    def _weights(self, leaves: dict[str, Any]) -> dict[str, Tensor]:
        """The trained weights by path, with a tied weight under only one of its names."""
        layout, weights = self.layout, {}
        for name, leaf in leaves.items():
            if name not in layout.frozen and not (
                name in layout.leaf_of and isinstance(leaf, Tensor)
            ):
                raise ValueError(
                    f"{name!r} is not a tensor that init saw; pass the parameters given to init"
                )
            if name in layout.leaf_of and layout.aliases.get(name) not in leaves:
                weights[name] = leaf
        return weights

    def _everywhere(self, leaves: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        """The leaves with `weights` in place of their own, also under each tied name."""
        aliases = self.layout.aliases.items()
        tied = {name: weights[to] for name, to in aliases if name in leaves and to in weights}
        return {**leaves, **weights, **tied}

    def _with_func(self, params: Tree, args: Any, kwargs: Any) -> tuple[Tree, Any]:
        leaves, module = by_path(params), self.module

        def objective(weights: dict[str, Tensor]) -> Any:
            tensors = self._everywhere(leaves, weights)
            with nullcontext() if module is None else installed_in_graph(module, tensors):
                result = self.fn(filled(params, tensors), *args, **kwargs)
            loss = scaled(loss_of(result, self.has_aux), self.state)
            if weights and not loss.requires_grad:
                refuse_unused(loss, self.may_be_constant)
            return loss, result

        grads, result = torch.func.grad(objective, has_aux=True)(self._weights(leaves))
        # Without `create_graph`, the graph is kept only inside another `torch.func` transform.
        if not (transformed() if self.create_graph is None else self.create_graph):
            grads, result = _detached(grads), _detached(result)
        return filled(params, grads), result

    @torch.enable_grad()
    def _with_fsdp(self, params: Tree, args: Any, kwargs: Any) -> tuple[Tree, Any]:
        own = own_parameters(self.module, self._weights(leaves := by_path(params)))
        result = self.fn(filled(params, self._everywhere(leaves, own)), *args, **kwargs)
        scaled(loss_of(result, self.has_aux), self.state).backward()
        grads = {name: param.grad for name, param in own.items()}
        for param in own.values():
            param.grad = None
        return filled(params, grads), _detached(result)

    def _with_autograd(self, params: Tree, args: Any, kwargs: Any) -> tuple[Tree, Any]:
        given, create_graph = match_tree(self.layout, params), self.create_graph
        match, leaves = given.match, list(given.leaves)
        places = [place for place in match.first if place >= 0] if match.missing else match.first
        weights = list(map(leaves.__getitem__, places))
        if match.strangers or not all(map(isinstance, weights, _TENSORS)):
            self._weights(dict(zip(match.paths, leaves, strict=True)))  # Raises, naming the leaf.
        if create_graph is None and any_requires_grad(weights) and any(map(_grad_fn, weights)):
            path = next(match.paths[place] for place in places if leaves[place].grad_fn)
            raise ValueError(
                f"the parameter {path!r} has a grad_fn; pass create_graph=True to differentiate "
                "through these gradients, or False for first order"
            )
        if create_graph:
            keep_quiet(self.state._tensors)
        inputs = [
            x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
            for x in weights
        ]
        _put(leaves, places, inputs)
        for i in match.shared:
            for place in match.places[i]:
                leaves[place] = leaves[match.first[i]]
        tree = given.holding(leaves)
        if self.module is None:
            with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING):
                result = self.fn(tree, *args, **kwargs)
            found = self._gradients(result, inputs)
        else:
            with Installed(self.module, match.paths, leaves):
                found = self._gradients(result := self.fn(tree, *args, **kwargs), inputs)
        _put(grads := [None] * len(leaves), places, found)
        return given.holding(grads), result if create_graph else _detached(result)

    def _gradients(self, result: Any, inputs: list[Tensor]) -> Sequence[Tensor | None]:
        loss = loss_of(result, self.has_aux)
        loss = scaled(loss, self.state) if self.state._plan.scale else loss
        if not inputs or (self.backward and self.backward(loss, result, inputs)):
            return ()
        grads: Sequence[Tensor | None] = [None]
        if loss.requires_grad and self.create_graph:
            grads = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        elif loss.requires_grad:
            grads = run_backward(loss, inputs)
        if any(map(is_, grads, repeat(None))):
            if survey(loss, ())[1]:  # A reentrant checkpoint hides its weights, as if unused.
                raise RuntimeError("checkpoint with use_reentrant=False, and pass module=model")
            if all(grad is None for grad in grads):
                refuse_unused(loss, self.may_be_constant)
        return grads


def loss_of(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return (loss, aux)")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"the loss must be a 0-d tensor, not {found}; return more with has_aux=True"
        )
    return loss


def refuse_unused(loss: Tensor, may_be_constant: bool) -> None:
    """Raise for a loss that uses none of the parameters, unless it is an allowed constant."""
    if loss.requires_grad or not may_be_constant:
        raise ValueError(
            "the loss depends on none of the parameters that its function was given, so nothing "
            "would train; compute it with torch.func.functional_call(model, params, x), not with "
            "model(x). For a batch with no items, pass weight=0 to grad_step"
        )


def _put(target: list[Any], places: Sequence[int], values: Sequence[Any]) -> None:
    deque(map(setitem, repeat(target), places, values), maxlen=0)


def _detached(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree.detach()
    return mapped(lambda _, x: x.detach() if isinstance(x, Tensor) else x, tree)
