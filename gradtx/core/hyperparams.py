"""Hyperparameters: a float, a 0-d tensor, a schedule or a tree of those."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from gradtx.core.counts import at_count
from gradtx.core.steps import at_step
from gradtx.core.value import Value
from gradtx.layout.aliasing import visible
from gradtx.layout.walk import by_path, mapped
from gradtx_kernels.internals import observed, transformed
from gradtx_kernels.norms import widest

Schedule = Callable[[Any], Any]
Hyperparam = TypeAliasType(
    "Hyperparam", float | Tensor | Schedule | Mapping[Any, Any] | Sequence[Any]
)


_TUPLES_IN_TORCH = (": b1", ": eta_minus")  # Where torch.optim takes `betas` and `etas`.
_OF_PARAMETERS = (("params",), ("parameters",), ("tree",))
_BY_LEAF = (
    "For a value for each leaf, pass a dict from globs, or the tree that your function makes of "
    "the parameters"
)


class Key(NamedTuple):
    """The key of torch's param groups that sets a hyperparameter."""

    name: str
    part: int | None = None  # The index, if the key holds a tuple such as `betas`.
    # This hyperparameter moves with the key, but the group shows another one's value.
    follows: bool = False
    per_rate: bool = False  # The hyperparameter is the key times the group's `lr`.
    words: tuple[Any, ...] = ()  # The key's non-numeric values, encoded as -1, -2, ...

    def number(self, value: Any) -> Any:
        return -1 - self.words.index(value) if value in self.words else value

    def value(self, number: float) -> Any:
        return self.words[-1 - int(number)] if self.words and number < 0 else number


class Limit(NamedTuple):
    """The values that a hyperparameter may take, and the param group's key that sets it."""

    words: str
    holds: Callable[[float], bool]
    key: Key | None = None

    def answering(self, name: str, part: int | None = None, **how: Any) -> "Limit":
        """This limit, for a hyperparameter that the key `name` of torch's param groups sets."""
        return self._replace(key=Key(name, part, **how))

    def on(self, **hyperparams: Hyperparam) -> dict[str, tuple[Hyperparam, "Limit"]]:
        """Pair each of these hyperparameters with this limit."""
        return {name: (value, self) for name, value in hyperparams.items()}


@dataclass(frozen=True)
class _Interval:
    low: float
    high: float
    has_low: bool
    has_high: bool

    def __call__(self, x: float) -> bool:
        low, high = self.low, self.high
        return low < x < high or (self.has_low and x == low) or (self.has_high and x == high)


def interval(text: str) -> Limit:
    """The limit that is written as in mathematics, such as "[0, 1)"."""
    try:
        low, high = map(float, text[1:-1].split(","))
    except (AttributeError, TypeError, ValueError):
        low = high = math.nan
    if not (low < high and text[0] in "[(" and text[-1] in "])"):
        raise ValueError(f'a limit is an interval such as "[0, 1)" or "(0, inf)", not {text!r}')
    x = _Interval(low, high, text[0] == "[", text[-1] == "]")
    words = ["finite"] * (not (x(low) or low > -math.inf) or not (x(high) or high < math.inf))
    words += [f"{'at least' if x.has_low else 'above'} {low:g}"] * (low > -math.inf)
    words += [f"{'at most' if x.has_high else 'below'} {high:g}"] * (high < math.inf)
    return Limit(" and ".join(words) or "a number", x)


def _anything(x: float) -> bool:
    return True


def _is_whole(x: float) -> bool:
    return math.isfinite(x) and x % 1 == 0


ANY, WHOLE = Limit("anything", _anything), Limit("a whole number", _is_whole)
NUMBER, FINITE = interval("[-inf, inf]"), interval("(-inf, inf)")
BOUND, NON_NEGATIVE, POSITIVE = map(interval, ("[0, inf]", "[0, inf)", "(0, inf)"))
FRACTION, ABOVE_ZERO, BELOW_ONE = map(interval, ("[0, 1]", "(0, 1]", "[0, 1)"))

RATE, EPS, WEIGHT_DECAY = map(NON_NEGATIVE.answering, ("lr", "eps", "weight_decay"))


def betas(
    b1: Hyperparam, b2: Hyperparam, first: Limit = BELOW_ONE, second: Limit | None = None
) -> dict[str, tuple[Hyperparam, Limit]]:
    """Two decays that torch's `betas` sets. The second has the first's limit by default."""
    return first.answering("betas", 0).on(b1=b1) | (second or first).answering("betas", 1).on(b2=b2)


def check_value(what: str, value: Any, limit: Limit) -> None:
    """Refuse anything but a number or a 0-d tensor, and a value out of range if the host has it."""
    if type(value) in (int, float):  # The tests below would slow a small step by 5%.
        pass
    elif isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
        if observed() or not value.is_cpu or not visible(value):
            return
        value = value.item()
    elif not isinstance(value, Real):
        shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
        raise TypeError(
            f"{what} must be a number or a 0-d tensor, not {type(value).__name__}{shape}"
        )
    if not limit.holds(value):
        raise ValueError(f"{what} must be {limit.words}, not {value}")


def is_tree(value: Any) -> bool:
    """Whether a hyperparameter gives each leaf its own value."""
    return isinstance(value, Mapping | list | tuple)


def check_hyperparam(what: str, value: Any, limit: Limit, by_leaf: bool) -> None:
    if is_tree(value) and by_leaf:
        if what.endswith(_TUPLES_IN_TORCH) and _is_row_of_numbers(value):
            raise TypeError(
                f"{what} is one number, not {value}; pass each of torch's tuple as an argument of "
                "its own. For a value for each leaf, pass a dict from their paths or places"
            )
        for path, entry in by_path(value).items():
            if entry is not None:
                check_hyperparam(f"{what}[{path!r}]", entry, limit, False)
    elif not callable(value):
        check_value(what, value, limit)
    elif isinstance(value, FunctionType) and value.__code__.co_varnames[:1] in _OF_PARAMETERS:
        raise TypeError(f"{what} is a function of the parameters, not of the step. {_BY_LEAF}")


def _is_row_of_numbers(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 1 and all(map(is_number, value))


def is_number(value: Any) -> bool:
    return isinstance(value, Real)


def entries_of(value: Any) -> list[Any]:
    """The entries of a tree that are not None, or the hyperparameter itself if it is no tree."""
    return [x for x in by_path(value).values() if x is not None] if is_tree(value) else [value]


def follows_schedule(value: Any) -> bool:
    return any(map(callable, entries_of(value)))


def check_number(what: str, value: Any, limit: Limit) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    check_value(what, value, limit)
    return float(value)


def check_count(what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def as_scalar(value: Any, device: torch.device) -> Tensor:
    """A 0-d tensor of the device's widest float.

    A number is filled in on the device, as copying it there would make the host wait.
    """
    if isinstance(value, Tensor):
        return value.to(device, widest(device), non_blocking=device.type == "cuda")
    return torch.full((), float(value), dtype=widest(device), device=device)


@dataclass(frozen=True, repr=False)
class Curve:
    """A schedule that is data, and so can be compiled into a step.

    `formula(step, *args)` gets the numbers among its arguments as it gets the step: as float64
    tensors, or as symbolic inputs of a program. Between its `knots` it only rises or only falls.
    """

    formula: Callable[..., Any]
    args: tuple[Any, ...]
    knots: tuple[Any, ...] = ()

    def __call__(self, count: Any) -> Any:
        if isinstance(count, Value):
            return self.formula(count, *self.args)
        if isinstance(count, Tensor):
            return self.formula(count.to(widest(count.device)), *_wide(self.args, count.device))
        value = self(torch.as_tensor(count, dtype=torch.float64, device="cpu"))
        return value if value.requires_grad or transformed() else value.tolist()

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))  # Dynamo in torch 2.11 hashes one without fields.

    def __repr__(self) -> str:
        return f"{self.formula.__name__.strip('_')}_schedule{self.args}"


def _wide(arg: Any, device: torch.device) -> Any:
    if isinstance(arg, tuple):
        return tuple(_wide(item, device) for item in arg)
    return as_scalar(arg, device) if isinstance(arg, Real | Tensor) else arg


def split(value: Any, inputs: list[Any]) -> Hashable:
    """The form of a hyperparameter. Its numbers, tensors and functions are added to `inputs`."""
    if isinstance(value, Curve):
        return Curve(value.formula, tuple(split(arg, inputs) for arg in value.args))
    if isinstance(value, tuple):
        return tuple(split(item, inputs) for item in value)
    if value is None or isinstance(value, str):
        return value
    inputs.append(value)
    return ...


def join(form: Any, inputs: Iterator[Any]) -> Any:
    """Undo `split`: the hyperparameter with this form, whose numbers come from `inputs`."""
    if isinstance(form, Curve):
        return Curve(form.formula, join(form.args, inputs))
    if isinstance(form, tuple):
        return tuple(join(item, inputs) for item in form)
    return next(inputs) if form is ... else form


def tensors_in(value: Any) -> list[Tensor]:
    inputs: list[Any] = []
    split(tuple(entries_of(value)), inputs)
    return [x for x in inputs if isinstance(x, Tensor)]


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """The hyperparameter with each of its tensors replaced by the next of `tensors`."""
    if isinstance(value, Curve):
        return Curve(value.formula, with_tensors(value.args, tensors), value.knots)
    if is_tree(value):
        return mapped(lambda _, x: with_tensors(x, tensors), value)
    return next(tensors) if isinstance(value, Tensor) else value


def compilable(schedule: Schedule, limit: Limit) -> bool:
    """Whether a schedule is a `Curve` of plain numbers that always stays within its limit.

    Such a schedule needs no check on each step, and so can be compiled in.
    """
    inputs: list[Any] = []
    split(schedule, inputs)
    if (
        observed()
        or not isinstance(schedule, Curve)
        or not all(isinstance(x, Real) for x in inputs)
    ):
        return False
    steps = [0, *(max(knot, 0) for knot in schedule.knots), 2**53]
    return all(map(limit.holds, schedule(steps)))


def scheduled(name: str, schedule: Schedule, limit: Limit, step: Tensor | float) -> Any:
    """A schedule's checked value at `step`: a float64 tensor, or a number if the host has it."""
    if not isinstance(step, Tensor):
        if not isinstance(schedule, Curve) and (value := at_count(schedule, int(step))) is not None:
            if not limit.holds(value):
                check_value(f"the schedule of {name}", value, limit)
            return value
        step = torch.tensor(step, dtype=torch.float64, device="cpu")
    try:
        value = at_step(schedule, step)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"the schedule of {name} failed on the step, a 0-d integer tensor: {error}. {_BY_LEAF}"
        ) from error
    if step.ndim == 0:  # The metrics of a batch of states pass a step for each member.
        check_value(f"the schedule of {name}", value, limit)
    return value
