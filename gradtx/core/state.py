"""The state: an immutable pytree of tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core.plan import Plan
from gradtx.core.stage import Stage
from gradtx.internals import MappingKey, register_pytree_node

# Donation marks the tensor objects that it uses up. Every state that holds one is then refused.
SPENT = "_gradtx_spent"


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that a chain remembers between calls. Make one with `tx.init`.

    It is immutable, and a node of torch's pytree whose leaves are all tensors. Look into it with
    `report`, `metrics` and `state_dict`, or print it to see its layout.
    """

    _stages: tuple[Stage, ...]
    _plan: Plan
    _tensors: dict[str, Tensor]
    _position: int  # Calls in the open window. It decides what runs, so the host keeps it.

    def __repr__(self) -> str:
        from gradtx.reporting.views import state_view

        return state_view(self).text()

    def _repr_html_(self) -> str:
        from gradtx.reporting.views import state_view

        return state_view(self).html()


def usable(state: Any) -> State:
    """Refuse what is not a state, or has been donated."""
    if not isinstance(state, State):
        raise TypeError(f"expected the State from tx.init(params), not {type(state).__name__}")
    if not torch.compiler.is_dynamo_compiling() and any(
        SPENT in tensor.__dict__ for tensor in state._tensors.values()
    ):
        raise RuntimeError(
            "this state was used up by a call with donate=True, or shares buffers with one that "
            "was; use the state that the call returned. If the call was interrupted, its "
            "parameters may be half updated too: load a checkpoint into a fresh tx.init(params)"
        )
    return state


def check_slots(plan: Plan, tensors: Mapping[str, Tensor]) -> None:
    home = plan.layout.home
    for key, (shape, dtype) in plan.slots.items():
        tensor = tensors[key]
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"the state's {key!r} is {tensor.dtype} {tuple(tensor.shape)}, not {dtype} "
                f"{tuple(shape)}; use a batch of states under vmap, or pick one with tree_map"
            )
    if tensors["report/step"].device != home:
        raise ValueError(
            f"the state was made for {home} and has been moved; call tx.init on the moved "
            "parameters, and carry the values over with state_dict and load_state_dict"
        )


@dataclass(frozen=True)
class _Context:
    """States with one plan have one structure, wherever their windows stand."""

    plan: Plan = field(repr=False)
    stages: tuple[Stage, ...] = field(compare=False)
    position: int = field(compare=False)


def _flatten(state: State) -> tuple[list[Tensor], _Context]:
    leaves = [state._tensors[key] for key in state._plan.slots]
    return leaves, _Context(state._plan, state._stages, state._position)


def _flatten_with_keys(state: State) -> tuple[list[tuple[Any, Tensor]], _Context]:
    leaves, context = _flatten(state)
    return list(zip(map(MappingKey, state._plan.slots), leaves, strict=True)), context


def _unflatten(leaves: Iterable[Tensor], context: _Context) -> State:
    tensors = dict(zip(context.plan.slots, leaves, strict=True))
    return State(context.stages, context.plan, tensors, context.position)


register_pytree_node(
    State,
    _flatten,
    _unflatten,
    serialized_type_name="gradtx.State",
    flatten_with_keys_fn=_flatten_with_keys,
)
