"""`inject_hyperparams`: a factory's arguments, readable and settable as `state.hyperparams`.

A state already holds its stages' hyperparameters. So where a factory only passes its arguments on,
the chain is the plain one, with a note of where each went. Any other factory is called again on
every step.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.hyperparams import NUMBER, as_scalar, scheduled, split
from gradtx.core.kinds import Injecting, Retraced
from gradtx.core.plan import OVERRIDES
from gradtx.core.stage import Stage
from gradtx.core.state import State
from gradtx.layout.paths import Tree, flatten, listed
from gradtx.transformation.custom import Custom
from gradtx.transformation.factory import deferred, factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.transformation.tuning import check_setting, current, set_hyperparams
from gradtx.wrappers.nested import Nested, nestable, plain, update_nested

Factory = Callable[..., GradientTransformation]
Places = list[tuple[int, str]]  # Stages, counted from the note, and their hyperparameters.
_NAME = "inject_hyperparams"


class Hyperparams(MutableMapping[str, Tensor]):
    """As in optax, assigning to it changes the state that it came from."""

    def __init__(self, state: State, place: int) -> None:
        self._state, self._place, self._stage = state, place, state._stages[place]

    def __getitem__(self, name: str) -> Tensor:
        value = self._stage.read(self._state, self._place, name)  # type: ignore[attr-defined]
        dtype = self._stage.dtype  # type: ignore[attr-defined]
        return value.to(dtype) if dtype and value.is_floating_point() else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            raise KeyError(f"{name!r} was not injected; the hyperparameters are {listed(self, 20)}")
        new = self._stage.write(self._state, self._place, name, value)  # type: ignore[attr-defined]
        self._state._tensors.update(new._tensors)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a hyperparameter cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._stage.given)  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass(frozen=True, eq=False, repr=False)
class Injected(Injecting):
    factory, linear = _NAME, True

    given: Mapping[str, Any]
    places: Mapping[str, Places]  # Empty for an argument that is compiled in.
    dtype: torch.dtype | None

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def attribute(self, state: State, place: int, name: str) -> Any:
        return Hyperparams(state, place) if name == "hyperparams" else None

    def _keys(self, state: State, place: int, name: str) -> list[tuple[str, str]]:
        return [(state._plan.names[place + offset], key) for offset, key in self.places[name]]

    def read(self, state: State, place: int, name: str) -> Tensor:
        for stage, key in self._keys(state, place, name):
            return current(state, key, latest=True)[stage]
        return torch.as_tensor(self.given[name])

    def write(self, state: State, place: int, name: str, value: Any) -> State:
        if not (keys := self._keys(state, place, name)) and value != self.given[name]:
            raise ValueError(f"{name} is compiled into the chain; build another to change it")
        return set_hyperparams(state, **dict.fromkeys(map(".".join, keys), value))


@dataclass(frozen=True, eq=False, repr=False)
class Rebuilt(Nested, Injecting):
    given: Mapping[str, Any]
    dtype: torch.dtype | None

    def attribute(self, state: State, place: int, name: str) -> Any:
        return Hyperparams(state, place) if name == "hyperparams" else None

    def read(self, state: State, place: int, name: str) -> Tensor:
        return state._tensors[f"{state._plan.names[place]}/hyperparams.{name}"].clone()

    def write(self, state: State, place: int, name: str, value: Any) -> State:
        if callable(self.given[name]):
            raise ValueError(f"{name!r} follows a schedule; inject a number to set it by hand")
        check_setting(name, value, NUMBER, tuple(state._tensors[OVERRIDES].shape[:-1]))
        key = f"{state._plan.names[place]}/hyperparams.{name}"
        old = state._tensors[key]
        return state._with({key: torch.zeros_like(old) + as_scalar(value, old.device)})


def _build(factory: Factory, bound: inspect.BoundArguments, /, **values: Any) -> Any:
    given = inspect.BoundArguments(bound.signature, bound.arguments | values)
    return factory(*given.args, **given.kwargs)


def _at(given: Mapping[str, Any], step: Tensor) -> dict[str, Tensor]:
    schedules = ((name, x) for name, x in given.items() if callable(x))
    return {name: as_scalar(scheduled(name, x, NUMBER, step), step.device) for name, x in schedules}


def _init(build: Factory, given: Mapping[str, Any], params: Tree) -> Any:
    device = next((x.device for x in flatten(params)[0] if x is not None), torch.device("cpu"))
    values = {name: as_scalar(0 if callable(x) else x, device) for name, x in given.items()}
    values |= _at(given, as_scalar(0, device))
    inner = nestable(build(**values), _NAME)
    return {"hyperparams": values, "inner_state": inner.init(plain(params))}


def _update(
    build: Factory, given: Mapping[str, Any], updates: Tree, state: Any, params: Tree, **extra: Any
) -> Any:
    inner = state["inner_state"]
    values = state["hyperparams"] | _at(given, inner._read(outcomes.STEP))
    updates, inner = update_nested(build(**values), updates, inner, params, extra)
    return updates, {"hyperparams": values, "inner_state": inner}


class _Probe:
    """It passes for a schedule, and fails in any arithmetic or test."""

    def __call__(self, step: Any) -> Any:
        raise TypeError

    __bool__ = __eq__ = __call__
    __hash__ = object.__hash__


def _places(build: Factory, given: Mapping[str, Any], name: str) -> Places:
    """The hyperparameters that an argument is passed on to, if nothing else is done with it."""
    probe = _Probe()
    try:
        stages = build(**{**given, name: probe})._stages
    except (TypeError, ValueError, AttributeError):
        return []
    return [
        (1 + i, key)
        for i, stage in enumerate(stages)
        for key, (value, _) in stage.hyperparams.items()
        if value is probe
    ]


def _may_close_over(stages: Iterable[Stage], given: Mapping[str, Any]) -> bool:
    """Whether they hold a function of the factory's making, which may use any argument."""
    found: list[Any] = []
    for stage in stages:
        if isinstance(stage, Custom | Retraced):
            return True
        values = [value for value, _ in stage.hyperparams.values()] + [*stage.settings.values()]
        split(tuple(x for x in values if not any(x is y for y in given.values())), found)
    return any(map(callable, found))


def inject_hyperparams(
    inner_factory: Factory,
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: torch.dtype | None = None,
) -> Factory:
    """A factory whose numbers and schedules can be read and set as `state.hyperparams`.

    A schedule shows the value of the last update. `set_hyperparams` and `report` do the same for
    any chain. A factory of your own that computes with its arguments, or has functions of its own,
    is called again with 0-d tensors on every step, and is not fused with its neighbours.

    Args:
        inner_factory: A function that returns a transform.
        static_args: Names of its arguments that stay plain numbers.
        hyperparam_dtype: The dtype in which `state.hyperparams` shows them.

    >>> tx = gx.inject_hyperparams(gx.sgd)(learning_rate=0.1)
    >>> state = tx.init(torch.zeros(1))
    >>> state.hyperparams["learning_rate"] = 0.5
    >>> tx.update(torch.ones(1), state)[0]
    tensor([-0.5000])
    """
    if torch.compiler.is_dynamo_compiling():
        outer = inner_factory, static_args, hyperparam_dtype
        return lambda *args, **kwargs: deferred(_injected, (outer, *args), kwargs)
    signature = inspect.signature(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    if unknown := sorted(static - signature.parameters.keys()):
        raise ValueError(
            f"static_args names {listed(unknown)}, and the factory takes "
            f"{listed(signature.parameters, 20)}"
        )
    own = getattr(inner_factory, "__module__", "").partition(".")[0] == "gradtx"

    @factory
    @functools.wraps(inner_factory)
    def injected(*args: Any, **kwargs: Any) -> GradientTransformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        build = functools.partial(_build, inner_factory, bound)
        given = {
            name: x
            for name, x in bound.arguments.items()
            if name not in static and not isinstance(x, bool)
            if isinstance(x, Real | Tensor) or callable(x)
        }
        places = {name: _places(build, given, name) for name in given}
        unused = {name for name in given if not places[name]}
        if own or all(isinstance(given[name], int) for name in unused):
            stages = stages_of(build(), _NAME)
            if own or not _may_close_over(stages, given):
                shown = {k: x for k, x in given.items() if places[k] or not callable(x)}
                return of_stages(Injected(shown, places, hyperparam_dtype), *stages)
        given = {k: x for k, x in given.items() if places[k] or not isinstance(x, int)}
        functions = (functools.partial(f, build, given) for f in (_init, _update))
        return of_stages(Rebuilt(*functions, None, _NAME, given, hyperparam_dtype))  # type: ignore[call-arg, arg-type]

    return injected


def _injected(outer: Any, /, *args: Any, **kwargs: Any) -> GradientTransformation:
    return inject_hyperparams(*outer)(*args, **kwargs)
