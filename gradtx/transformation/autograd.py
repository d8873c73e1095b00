"""`scaled` and `grad_and_value`: scaled gradients of a function of the parameters."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradtx.core.state import State, usable
from gradtx.distributed.ddp import wrappers_in
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, filled, mapped
from gradtx.runtime.backward import survey
from gradtx.runtime.growth import keep_quiet
from gradtx.transformation.installing import gathers_its_own, installed_in, own_parameters
from gradtx_kernels.internals import transformed

_CHECKPOINTING = (
    "activation checkpointing recomputes after functional_call has put the module's own weights "
    "back. Pass gx.grad_and_value(fn, state, module=model), which keeps these installed until "
    "backward ends; other saved-tensor hooks need it too"
)


# Given the scaled loss, the function's result, the weights and whether the loss may be a constant,
# it may run backward and say so.
Backward = Callable[[Tensor, Any, dict[str, Tensor], bool], bool]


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
    return differentiator(fn, state, has_aux, module, create_graph, None, False)


def differentiator(
    fn: Callable[..., Any],
    state: State,
    has_aux: bool,
    module: torch.nn.Module | None,
    create_graph: bool | None,
    backward: Backward | None,
    may_be_constant: bool,
) -> Callable[..., tuple[Tree, Any]]:
    layout = usable(state)._plan.layout
    if module is not None and wrappers_in(module):
        raise ValueError(
            "DDP averages only what .backward() leaves in the module's own .grad, so these "
            "gradients would differ by rank; pass the module without DDP, and put "
            "gx.shard_reduce in the chain"
        )
    may_be_constant = may_be_constant or layout.topology.process_group is not None  # An idle rank.

    def differentiate(params: Tree, *args: Any, **kwargs: Any) -> tuple[Tree, Any]:
        leaves = by_path(params)
        weights, aliases = {}, {}
        for name, leaf in leaves.items():
            if name not in layout.frozen and not (
                name in layout.owners and isinstance(leaf, Tensor)
            ):
                raise ValueError(
                    f"{name!r} is not a tensor that init saw; pass the parameters given to init"
                )
            if layout.aliases.get(name) in leaves:
                aliases[name] = layout.aliases[name]
            elif name in layout.owners:
                weights[name] = leaf

        def everywhere(weights: dict[str, Tensor]) -> dict[str, Any]:
            return {**leaves, **weights, **{name: weights[to] for name, to in aliases.items()}}

        def installed(weights: dict[str, Tensor]) -> AbstractContextManager[Any]:
            return nullcontext() if module is None else installed_in(module, everywhere(weights))

        def forward(weights: dict[str, Tensor]) -> tuple[Tensor, Any]:
            result = fn(filled(params, everywhere(weights)), *args, **kwargs)
            return scaled(loss_of(result, has_aux), state), result

        if torch.compiler.is_dynamo_compiling() or transformed():
            grads, result = _with_func(weights, forward, installed, create_graph, may_be_constant)
        elif gathers_its_own(module, weights):
            grads, result = _with_fsdp(own_parameters(module, weights), forward)
        else:
            if create_graph:
                keep_quiet(state._tensors)
            grads, result = _with_autograd(
                weights, forward, installed, create_graph, module is None, backward, may_be_constant
            )
        return filled(params, grads), result

    return differentiate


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
    """For a loss that depends on none of the parameters that its function was given."""
    if loss.requires_grad or not may_be_constant:
        raise ValueError(
            "the loss depends on none of the parameters that its function was given, so nothing "
            "would train; compute it with torch.func.functional_call(model, params, x), not with "
            "model(x). For a batch with no items, pass weight=0 to grad_step"
        )


def _detached(tree: Any) -> Any:
    return mapped(lambda _, x: x.detach() if isinstance(x, Tensor) else x, tree)


def _refuse_reentrant(loss: Tensor) -> None:
    """A reentrant checkpoint hides its weights from autograd.grad, as if they were unused."""
    if survey(loss, ())[1]:
        raise RuntimeError("checkpoint with use_reentrant=False, and pass module=model")


@torch.enable_grad()
def _with_fsdp(params: dict[str, Tensor], forward: Any) -> tuple[dict[str, Any], Any]:
    loss, result = forward(params)
    loss.backward()
    grads = {name: param.grad for name, param in params.items()}
    for param in params.values():
        param.grad = None
    return grads, _detached(result)


def _with_func(
    weights: dict[str, Tensor],
    forward: Any,
    installed: Any,
    create_graph: bool | None,
    may_be_constant: bool,
) -> tuple[dict[str, Any], Any]:
    def objective(weights: dict[str, Tensor]) -> Any:
        with installed(weights):
            loss, result = forward(weights)
        if weights and not loss.requires_grad:
            refuse_unused(loss, may_be_constant)
        return loss, result

    grads, result = torch.func.grad(objective, has_aux=True)(weights)
    # Only an enclosing transform asks for a graph by itself.
    keep = transformed() if create_graph is None else create_graph
    return (grads, result) if keep else (_detached(grads), _detached(result))


def _with_autograd(
    weights: dict[str, Tensor],
    forward: Any,
    installed: Any,
    create_graph: bool | None,
    guard: bool,
    backward: Backward | None,
    may_be_constant: bool,
) -> tuple[dict[str, Any], Any]:
    for name, weight in weights.items():
        if create_graph is None and weight.grad_fn is not None:
            raise ValueError(
                f"the parameter {name!r} has a grad_fn; pass create_graph=True to differentiate "
                "through these gradients, or create_graph=False for first order"
            )
    with torch.enable_grad():
        inputs = {
            name: w.view_as(w) if create_graph and w.requires_grad else w.detach().requires_grad_()
            for name, w in weights.items()
        }
        with installed(inputs):
            with (
                torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING)
                if guard
                else nullcontext()
            ):
                loss, result = forward(inputs)
            if backward and backward(loss, result, inputs, may_be_constant):
                return {}, _detached(result)
            grads: Any = [None] * len(inputs)
            if inputs and loss.requires_grad:
                grads = torch.autograd.grad(
                    loss, list(inputs.values()), create_graph=bool(create_graph), allow_unused=True
                )
    if any(grad is None for grad in grads):
        _refuse_reentrant(loss)
        if all(grad is None for grad in grads):
            refuse_unused(loss, may_be_constant)
    return dict(zip(inputs, grads, strict=True)), result if create_graph else _detached(result)
