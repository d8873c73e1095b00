"""A sequence of stages, with the numbers that a program takes as inputs set apart."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from gradtx.core.hyperparams import (
    Limit,
    Schedule,
    compilable,
    is_tree,
    split,
    tensors_in,
    with_tensors,
)
from gradtx.core.outcomes import STEP
from gradtx.core.plan import Plan, stage_names
from gradtx.core.stage import Stage
from gradtx.core.wrapper import lag_keys
from gradtx.layout.selectors import Scope

# The inputs that each call brings. Those of the chain count from 0, and rules' tensors follow them.
VALUE, WEIGHT, PRESENT, FLUSHED, FINGERPRINT = range(-5, 0)
_OPTIONAL = ("value", "grad", "value_fn")  # Code written for optax passes these to any chain.
PARAMS = "params"  # The keyword under which a line search gets the caller's whole tree.
BY_LEAF = "by leaf"  # The form of a hyperparameter that is a tree.


class Chain:
    """Chains that differ only in their inputs have one `key`, and share their programs."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        self.declared: dict[str, tuple[Any, Limit]] = {}  # By "stage.name", in the chain's order.
        self.forms: dict[str, Any] = {}
        self.firsts: dict[str, int] = {}  # Each hyperparameter's first input.
        self.schedules: dict[int, tuple[str, Schedule, Limit]] = {}  # Those that the host calls.
        inputs: list[Any] = []
        names = stage_names(self.stages)
        self.lags = lag_keys(self.stages, names)
        for stage_name, stage in zip(names, self.stages, strict=True):
            for key, (value, limit) in stage.hyperparams.items():
                name = f"{stage_name}.{key}"
                self.declared[name], self.firsts[name] = (value, limit), len(inputs)
                if callable(value) and not compilable(value, limit):
                    self.schedules[len(inputs)], self.forms[name] = (name, value, limit), ...
                    inputs += [0.0, *tensors_in(value)]  # Its value, and then its arguments.
                else:
                    form = split(0.0 if is_tree(value) else value, inputs)
                    self.forms[name] = BY_LEAF if is_tree(value) else form
        self.tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        self.numbers = tuple(0.0 if isinstance(x, Tensor) else float(x) for x in inputs)
        self.retraced = [place for place, stage in enumerate(self.stages) if stage.retraced]
        self.needs_value = any(stage.needs_value for stage in self.stages)
        self.narrow = [name for name, s in zip(names, self.stages, strict=True) if s.narrow]
        self.searches = any(stage.searches for stage in self.stages)
        self.ignored = tuple(k for k in _OPTIONAL if not any(s.takes(k) for s in self.stages))
        keys: Any = [stage.key() for stage in self.stages], self.forms, list(self.schedules)
        keys += self.firsts, len(inputs)
        self.key = hashlib.sha256(repr(keys).encode()).hexdigest()
        self._bound: WeakKeyDictionary[Plan, tuple[Any, ...]] = WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return Chain, (self.stages,)

    def __deepcopy__(self, _: Any) -> "Chain":
        return self

    def step_for(self, name: str, read: Callable[[str], Any]) -> Any:
        """The step at which a stage's or hyperparameter's schedule stands. `read` gives entries."""
        lag = self.lags.get(name.partition(".")[0])
        return read(STEP) - read(lag) if lag else read(STEP)

    def with_values(self, change: Callable[[Any], Any]) -> "Chain":
        """With `change(value)` for the value of each hyperparameter, in order."""
        return Chain(
            stage.bound({key: change(value) for key, (value, _) in stage.hyperparams.items()})
            for stage in self.stages
        )

    def numbers_for(self, plan: Plan, made_it: bool = False) -> tuple[Any, ...]:
        """Its inputs, with an array over a stage's leaves for a tree. Refuses another's plan."""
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
        for name in (name for name, form in self.forms.items() if form == BY_LEAF):
            scope = scope or plan.layout.scope()
            leaves = plan.layout.reaching(plan.names.index(name.partition(".")[0]))
            names = [path for leaf in leaves for path in leaf.names]
            values = scope.entries(self.declared[name][0], name, names)
            for leaf in leaves:
                if len({values[path] for path in leaf.names}) > 1:
                    raise ValueError(f"{name} differs between the tied names {leaf.names}")
            numbers[self.firsts[name]] = np.array([values[x.names[0]] for x in leaves], dtype=float)
        return tuple(numbers)


class TracedChain:
    """What a state holds of a chain that a compiled function built from its tensors.

    `blank` is that chain with NaN for each of them.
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
