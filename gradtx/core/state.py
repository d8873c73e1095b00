"""The state: an immutable pytree of tensors."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.core.chain import Chain, TracedChain
from gradtx.core.plan import NUMBERS, POSITION, Plan
from gradtx.core.stage import Stage
from gradtx.core.views import state_view
from gradtx.display.page import Page
from gradtx.internals import MappingKey, compiler_is_running, register_pytree_node
from gradtx_kernels.internals import observed, values_of
from gradtx_kernels.tensors import PLAIN

# Donation marks the tensor objects that it uses up. Every state that holds one is then refused.
SPENT = "_gradtx_spent"


class Lineage:
    """The link from a donated state to its successors. A used-up tensor holds it under `SPENT`.

    It keeps only the newest successor, so that those in between are freed.
    """

    newest: tuple[Chain, dict[str, Tensor]] | None = None  # None while a call writes it.
    # Whether backward has added only some of its gradients to the window of `newest`.
    window_lost = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lineage, ()


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that a chain remembers between calls. Make one with `tx.init`.

    It is immutable, and a node of torch's pytree whose leaves are all tensors. Look into it with
    `report`, `metrics` and `state_dict`, or print it to see its layout.

    >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
    >>> gx.tree.get(tx.init(w), "mu")
    {'w': tensor([0., 0.])}
    """

    _chain: Chain  # The chain that made this state.
    _plan: Plan
    _tensors: dict[str, Tensor]
    _position: int  # Calls in the open window. It decides what runs, so the host keeps it.
    _lineage: Lineage  # No default, as Dynamo cannot return a state that is older than its fields.

    def __post_init__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            import gradtx.dynamo.operands  # noqa: F401
            from gradtx.dynamo.tracer import make_returnable

            make_returnable(self, _leaves(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type[State]:
        """`State`, after loading gradtx's Dynamo support if torch is compiling.

        Dynamo's `isinstance` reads this property, and no other code of gradtx runs for a state that
        goes straight into `torch.cond`.
        """
        if compiler_is_running():
            import gradtx.dynamo.operands  # noqa: F401
        return State

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return self._chain.stages

    def _read(self, key: str) -> Tensor:
        """A float64 view of a number or vector. A batch of states has its own dims in front."""
        return self._tensors[NUMBERS][..., self._plan.entries[key].place]

    def _with(self, tensors: Mapping[str, Tensor]) -> State:
        tensors = {**self._tensors, **tensors}
        return State(self._chain, self._plan, tensors, self._position, self._lineage)

    def _use_up(self, newest: tuple[Chain, dict[str, Tensor]] | None = None) -> None:
        """Mark the state as donated. Call this before the first write to its memory.

        `newest` is what `latest` finds from now on, if the memory holds a whole state throughout.
        """
        lineage = self._lineage
        lineage.newest = newest
        for key in self._plan.marked:
            setattr(self._tensors[key], SPENT, lineage)

    def _unmarked(self) -> dict[str, Tensor]:
        """The tensors for a donated call's new state: the same memory, but never marked with it."""
        tensors = self._tensors.copy()
        for key in self._plan.marked:
            tensors[key] = tensors[key].data
        return tensors

    def _use_up_window(self) -> None:
        """Mark the state as donated, before backward adds to its window.

        If backward fails, `latest` can still recover everything but the window.
        """
        self._use_up((self._chain, self._unmarked()))
        self._lineage.window_lost = True

    def _followed_by(
        self, chain: Chain, tensors: dict[str, Tensor], position: int, donated: bool
    ) -> State:
        """The state that an eager call has made. It skips `__init__`, which slows a small step."""
        lineage, new = self._lineage if donated else Lineage(), object.__new__(State)
        if donated:
            lineage.newest, lineage.window_lost = (chain, tensors), False
        own = vars(new)
        own["_chain"], own["_plan"], own["_tensors"] = chain, self._plan, tensors
        own["_position"], own["_lineage"] = position, lineage
        return new

    def _next(self, flush: Any) -> tuple[bool, bool, int]:
        """Whether the next call is held, whether it closes early, and the position after it."""
        plan, position = self._plan, self._position + 1
        if position < 1:
            raise ValueError(
                "this state was mixed from states at different places in their windows; choose "
                "whole states, and the same one for all members of a batch"
            )
        # Written as branches, so that torch.compile guards on the outcome.
        if flush and plan.every and plan.layout.topology.data and position != plan.every:
            return False, True, 0
        if flush or position == plan.every or not plan.windowed:
            return False, False, 0
        return True, False, position if plan.every else 0

    def _spent(self) -> bool:
        for key in self._plan.marked:  # noqa: SIM110  # A generator would slow a small step.
            if hasattr(self._tensors[key], SPENT):
                return True
        return False

    def __getattr__(self, name: str) -> Any:
        """The fields that optax's states have: `hyperparams`, and numbers like `gradient_step`."""
        if name in ("inner_state", "inner_opt_state"):
            return self
        places = () if name.startswith("_") else range(len(self._stages))
        found = [x for place in places if (x := self._attribute(place, name)) is not None]
        if len(found) != 1:
            raise AttributeError(
                f"{len(found) or 'no'} stages of this state have a number named {name!r}; read its "
                "fields with gx.tree.get(state, name)"
            )
        usable(self)
        return found[0]

    def _attribute(self, place: int, name: str) -> Any:
        """The field `name` of optax's state for one stage, if that is a number. Otherwise None."""
        if own := getattr(self._stages[place], "attribute", None):
            return own(self, place, name)
        entry = self._plan.entries.get(key := f"{self._plan.names[place]}/{name}")
        return entry and self._read(key).to(entry.dtype, copy=True)

    def _replace(self, *, hyperparams: Mapping[str, Any]) -> State:
        """A state with these hyperparameters, as `_replace` on optax's `inject_hyperparams`."""
        copy = self._with({})
        copy.hyperparams.update(hyperparams)
        return copy

    def _page(self) -> Page:
        declared = list(self._chain.declared)
        return state_view(self._plan, self._tensors, declared, self._position, self._spent())

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def optimizer_of(source: Any) -> Any:
    """The `gx.Optimizer` that `source` is, or that a framework has wrapped in it. Else None."""
    while not isinstance(source, State) and hasattr(source, "optimizer"):
        source = source.optimizer
    return source if not isinstance(source, State) and hasattr(source, "_as_state") else None


def state_of(source: Any, moments: bool = True) -> State:
    """`source` if it is a state, or else its `gx.Optimizer`'s state.

    An optimizer that has not made its moments yet makes them only if `moments` is set.
    """
    optimizer = optimizer_of(source)
    return usable(source if optimizer is None else optimizer._as_state(moments))


def usable(state: Any) -> State:
    """Refuse what is not a state, or has been donated."""
    if not isinstance(state, State):
        raise TypeError(f"expected the State from tx.init(params), not {type(state).__name__}")
    for key in state._plan.marked:
        if hasattr(state._tensors[key], SPENT):
            raise RuntimeError(
                "this state was used up by a call with donate=True, or shares buffers with one "
                "that was; use the state that the call returned, or get that with gx.latest(state)"
            )
    return state


def latest(state: State) -> State:
    """The live successor of a state that donation has used up. Any other is returned as it is.

    After Ctrl-C in a loop with `donate=True`, `state = gx.latest(state)` gives the state that
    belongs to the parameters as they are now. If backward failed in the middle of a `grad_step`,
    the open window is dropped, and all else is kept.

    >>> tx, w = gx.sgd(0.1), torch.zeros(2)
    >>> state = tx.init(w)
    >>> _ = tx.step(torch.ones(2), state, w, donate=True)
    >>> gx.report(gx.latest(state)).step
    1
    """
    if (found := successor(state) if isinstance(state, State) else usable(state)) is None:
        raise RuntimeError(
            "this state was used up by a call that failed in the middle of its writes, so the "
            "parameters may be half updated too; load a checkpoint into a fresh tx.init(params)"
        )
    return found


def successor(state: State) -> State | None:
    """The newest state that donation has made of this one, or None if a write failed midway."""
    plan = state._plan
    while state._spent():
        marks = (getattr(state._tensors[key], SPENT, None) for key in plan.marked)
        lineage = next(filter(None, marks))
        if lineage.newest is None:
            return None
        chain, tensors = lineage.newest
        if lineage.window_lost:
            _drop_window(plan, tensors)
            lineage.window_lost = False
        position = _position(tensors[NUMBERS], _Context(plan, chain, 0))
        state = State(chain, plan, tensors, position, lineage)
    return state


def _drop_window(plan: Plan, tensors: Mapping[str, Tensor]) -> None:
    window = POSITION.partition("/")[0] + "/"
    for key in (key for key in tensors if key.startswith(window)):
        tensors[key].zero_()
    for entry in (entry for key, entry in plan.entries.items() if key.startswith(window)):
        tensors[NUMBERS][entry.place] = 0
    logging.getLogger("gradtx").warning("A step did not finish, so its open window is dropped.")


def check_tensors(plan: Plan, tensors: Mapping[str, Tensor]) -> None:
    for key, (shape, dtype, device) in plan.tensors.items():
        tensor = tensors[key]
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"the state's {key!r} is {tensor.dtype} {tuple(tensor.shape)}, not {dtype} "
                f"{tuple(shape)}; use a batch of states under vmap, or pick one with tree_map"
            )
        if tensor.device != device:
            raise ValueError(
                f"the state was made for {device} and has been moved; call tx.init on the moved "
                "parameters, and carry the values over with state_dict and load_state_dict"
            )


@dataclass(frozen=True)
class _Context:
    """A state's pytree context. States with one plan match, whatever their window's position."""

    plan: Plan
    chain: Chain = field(compare=False)
    position: int = field(compare=False)

    def __repr__(self) -> str:
        # If a stage keeps this state inside its own, this text goes into the outer plan's key.
        return self.plan.key


def _leaves(state: State) -> list[Tensor]:
    return [state._tensors[key] for key in state._plan.tensors]


def _flatten(state: State) -> tuple[list[Tensor], _Context]:
    chain: Any = state._chain
    if torch.compiler.is_dynamo_compiling() and isinstance(chain, TracedChain):
        chain = chain.blank  # Only leaves may leave `vmap` or `scan`.
    return _leaves(state), _Context(state._plan, chain, state._position)


def _flatten_with_keys(state: State) -> tuple[list[tuple[Any, Tensor]], _Context]:
    leaves, context = _flatten(state)
    return list(zip(map(MappingKey, state._plan.tensors), leaves, strict=True)), context


def _unflatten(leaves: Iterable[Tensor], context: _Context) -> State:
    tensors = dict(zip(context.plan.tensors, leaves, strict=True))
    position = _position(tensors[NUMBERS], context)
    return State(context.chain, context.plan, tensors, position, Lineage())


def _position(numbers: Any, context: _Context) -> int:
    """The window's position in an unflattened state, or -1 for a mixture of positions.

    `tree_map` takes the context from its first state, but the numbers perhaps from another. So the
    numbers decide, wherever they can be read.
    """
    plan = context.plan
    if plan.every in (None, 1) or observed() or not isinstance(numbers, Tensor):
        return context.position
    plain, (shape, *_) = torch.func.debug_unwrap(numbers), plan.tensors[NUMBERS]
    if type(plain) not in PLAIN or plain.is_meta or numbers.shape[-1:] != shape:
        return context.position
    found = set(np.ravel(values_of(numbers[..., plan.entries[POSITION].offset])).tolist())
    return int(found.pop()) if len(found) == 1 and 0 <= min(found) < (plan.every or 1) else -1


register_pytree_node(
    State,
    _flatten,
    _unflatten,
    serialized_type_name="gradtx.State",
    flatten_with_keys_fn=_flatten_with_keys,
)
