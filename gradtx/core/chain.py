"""A sequence of stages, with the numbers that a program takes as inputs set apart."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from torch import Tensor

from gradtx.core.hyperparams import (
    Limit,
    Schedule,
    compilable,
    entries_of,
    is_number,
    is_tree,
    split,
    tensors_in,
    with_tensors,
)
from gradtx.core.kinds import Adapter, Retraced, Search
from gradtx.core.outcomes import STEP
from gradtx.core.plan import Plan, stage_names
from gradtx.core.stage import Stage
from gradtx.core.wrapper import lag_keys
from gradtx.layout.selectors import Scope
from gradtx.layout.walk import mapped

# Indices of the inputs that each call brings. The chain's own inputs count from 0, and the tensors
# that users' rules refer to follow those.
GRAD_SCALE, FOUND_INF, VALUE, WEIGHT, PRESENT, FLUSHED, FINGERPRINT = range(-7, 0)
_OPTIONAL = ("value", "grad", "value_fn")  # Code written for optax passes these to any chain.
PARAMS = "params"  # The keyword under which a line search gets the caller's whole tree.


# Every live chain, by its transform's key: a compiled graph can hold a name, but not an object.
chains: "WeakValueDictionary[str, Chain]" = WeakValueDictionary()


class Form(NamedTuple):
    """How a program computes a hyperparameter from the inputs that start at `first`.

    If the hyperparameter is a tree, input `first` has each leaf's number. If some entries are
    schedules or tensors, the next input says which of `parts` each leaf takes instead, from 1.
    """

    first: int
    form: Any  # As from `split`.
    parts: tuple["Form", ...] | None = None  # None unless the hyperparameter is a tree.


class Chain:
    """A flat sequence of stages, with their hyperparameters split into forms and inputs.

    Chains that differ only in their inputs have one `key`, and share their programs.
    """

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        self.declared: dict[str, tuple[Any, Limit]] = {}  # By "stage.name", in the chain's order.
        self.forms: dict[str, Form] = {}
        # The schedules that are not compiled in, by input index. The host calls them on each step.
        self.schedules: dict[int, tuple[str, Schedule, Limit]] = {}
        inputs: list[Any] = []
        names = stage_names(self.stages)
        self.lags = lag_keys(self.stages, names)
        for stage_name, stage in zip(names, self.stages, strict=True):
            for key, (value, limit) in stage.hyperparams.items():
                name = f"{stage_name}.{key}"
                self.declared[name] = value, limit
                self.forms[name] = self._add(name, value, limit, inputs)
        self.tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        self.numbers = tuple(0.0 if isinstance(x, Tensor) else float(x) for x in inputs)
        self.retraced = {i: x for i, x in enumerate(self.stages) if isinstance(x, Retraced)}
        self.adapters = tuple(stage for stage in self.stages if isinstance(stage, Adapter))
        # The name of the first stage that needs the loss, or None.
        self.needs_value = next((s.factory for s in self.stages if s.needs_value), None)
        self.searches = any(isinstance(stage, Search) for stage in self.stages)
        self.ignored = tuple(k for k in _OPTIONAL if not any(s.takes(k) for s in self.stages))
        keys: Any = [stage.key() for stage in self.stages], self.forms, list(self.schedules)
        self.key = hashlib.sha256(repr((keys, len(inputs))).encode()).hexdigest()
        self._bound: WeakKeyDictionary[Plan, tuple[Any, ...]] = WeakKeyDictionary()

    def _add(self, name: str, value: Any, limit: Limit, inputs: list[Any]) -> Form:
        first = len(inputs)
        if is_tree(value):
            parts = _parts(value)
            inputs += [0.0, 0.0] if parts else [0.0]
            return Form(first, ..., tuple(self._add(name, x, limit, inputs) for x in parts))
        if callable(value) and not compilable(value, limit):
            self.schedules[first] = name, value, limit
            inputs += [0.0, *tensors_in(value)]  # The schedule's value, then its tensor arguments.
            return Form(first, ...)
        return Form(first, split(value, inputs))

    def __reduce__(self) -> Any:
        return Chain, (self.stages,)

    def __deepcopy__(self, _: Any) -> "Chain":
        return self

    def step_for(self, name: str, read: Callable[[str], Any]) -> Any:
        """The step for a stage's or hyperparameter's schedule. `read` gives the state's entries."""
        lag = self.lags.get(name.partition(".")[0])
        return read(STEP) - read(lag) if lag else read(STEP)

    def with_values(self, change: Callable[[Any], Any]) -> "Chain":
        """A chain in which each hyperparameter is `change(value)`, called in the chain's order."""
        return Chain(
            stage.bound({key: change(value) for key, (value, _) in stage.hyperparams.items()})
            for stage in self.stages
        )

    def numbers_for(self, plan: Plan, made_it: bool = False) -> tuple[Any, ...]:
        """The chain's inputs, with an array over a stage's leaves for each tree of values.

        Refuses a plan that does not fit this chain, unless `made_it` says that the chain made it.
        """
        if (numbers := self._bound.get(plan)) is None:
            if not made_it:
                self._check(plan)
            numbers = self._bound[plan] = self._resolved(plan)
        return numbers

    def _check(self, plan: Plan) -> None:
        if tuple(stage.structure() for stage in self.stages) != plan.structure:
            raise ValueError(
                f"this state was made by another chain ({', '.join(plan.names)}), or by one with "
                "other settings; use the state from this chain's init"
            )
        scope = plan.layout.scope() if any(stage.masks for stage in self.stages) else None
        for place, (name, stage) in enumerate(zip(plan.names, self.stages, strict=True)):
            if scope and stage.masks and (paths := scope.recheck(stage.masks)) is not None:
                for group in plan.layout.groups:
                    for leaf in group.leaves:
                        if (leaf.names[0] in paths) != (place in group.stages):
                            raise ValueError(
                                f"this state was made with another mask for {name}: they differ "
                                f"in {leaf.names[0]!r}. Call init, and carry the values over with "
                                "load_state_dict(state, state_dict(old), strict=False)"
                            )

    def _resolved(self, plan: Plan) -> tuple[Any, ...]:
        numbers: list[Any] = list(self.numbers)
        scope: Scope | None = None
        for name, (first, *_) in (x for x in self.forms.items() if x[1].parts is not None):
            scope = scope or plan.layout.scope()
            leaves = plan.layout.reaching(plan.names.index(name.partition(".")[0]))
            names = [path for leaf in leaves for path in leaf.names]
            choices = mapped(partial(_choice, count(1)), self.declared[name][0])
            values = scope.entries(choices, name, names)
            for leaf in leaves:
                if values[leaf.names[0]] is None:
                    raise ValueError(f"{name} is None for {leaf.path!r}; give it a value")
                if len({values[path] for path in leaf.names}) > 1:
                    raise ValueError(f"{name} differs between the tied names {leaf.names}")
            chosen = [values[leaf.names[0]] for leaf in leaves]
            numbers[first] = np.array([x.number for x in chosen], dtype=float)
            if self.forms[name].parts:
                numbers[first + 1] = np.array([x.part for x in chosen], dtype=float)
        return tuple(numbers)


def _parts(tree: Any) -> list[Any]:
    return [entry for entry in entries_of(tree) if not is_number(entry)]


@dataclass(frozen=True)
class _Choice:
    """One entry of a tree of hyperparameters: a number, or a schedule or tensor in `Form.parts`.

    Tied names must have equal choices.
    """

    number: float
    entry: int = 0  # The id of the schedule or tensor.
    part: int = field(default=0, compare=False)


def _choice(places: Iterator[int], _: str, entry: Any) -> _Choice | None:
    if entry is None:
        return None
    return _Choice(float(entry)) if is_number(entry) else _Choice(0.0, id(entry), next(places))


class TracedChain:
    """Stands in a state for a chain that a compiled function built from its own tensors.

    `blank` is that chain with NaN in the place of each tensor.
    """

    def __init__(self, blank: Chain, tensors: Sequence[Tensor]) -> None:
        self.blank, self.values = blank, tensors

    @property
    def declared(self) -> dict[str, tuple[Any, Limit]]:
        values, pairs = iter(self.values), self.blank.declared.items()
        return {name: (with_tensors(value, values), limit) for name, (value, limit) in pairs}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.blank, name)

    def __reduce__(self) -> Any:
        return TracedChain, (self.blank, self.values)
