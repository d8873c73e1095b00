"""Stages made from a function whose signature says what it needs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import FINITE, NUMBER, Hyperparam, Key, Limit, check_number
from gradtx.core.stage import Count, PerElement, Role, Setup, Slot, Stage, Storage, Values
from gradtx.core.value import Value, lift, where
from gradtx.layout.layout import Group, Layout
from gradtx.transformation.custom import factory_name
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.references import CONSTANTS
from gradtx_kernels import ir

T = TypeVar("T")
_HEADROOM = 1024  # Keeps sums of many `saturated` elements from overflowing.
ELEMENTS = ir.Elements(-1)  # In a trace, all that is not one number has this extent.
Hyperparams = Mapping[str, tuple[Hyperparam, Limit]]


@dataclass(frozen=True, eq=False, repr=False)
class Rule(Stage):
    """`rule(g, *moments, **keywords)` returns the update, and then the new moments.

    It gets its hyperparameters and options, and `param`, `grad`, `count` and `ctx` by name.
    """

    factory: str = field()  # type: ignore[misc]
    role: Role = field()  # type: ignore[misc]
    rule: Callable[..., Any] = field()
    given: Hyperparams = field()
    options: Mapping[str, Any] = field()
    # Each is a slot, or the starting value of one with a value for each element.
    moments: Mapping[str, Any] = field(default_factory=dict)

    # The power of the gradient that its moments add up, if huge elements could overflow them.
    power: float = field(default=0, kw_only=True)
    least_bits: int = field(default=8, kw_only=True)  # For the moments that are not slots.
    rate_factor: str | None = field(default=None, kw_only=True)  # type: ignore[misc]
    before_rate: bool = field(default=False, kw_only=True)  # type: ignore[misc]
    holds_back: bool = field(default=False, kw_only=True)  # type: ignore[misc]
    hides: tuple[Role, ...] = field(default=(), kw_only=True)  # type: ignore[misc]

    @cached_property
    def wants(self) -> set[str]:
        return set(inspect.signature(self.rule).parameters)

    @property
    def leaf_keywords(self) -> list[str]:
        """The rule's keywords that have a value for each element."""
        return [name for name in ("param", "grad") if name in self._keywords]

    @cached_property
    def _keywords(self) -> set[str]:
        """The rule's arguments after the first, which may itself be called `grad`."""
        return set(list(inspect.signature(self.rule).parameters)[1:])

    def leaf_values(self, ctx: Context) -> dict[str, Any]:
        return {name: ctx.params if name == "param" else ctx.grad for name in self.leaf_keywords}

    @property
    def has_moments(self) -> bool:  # type: ignore[override]
        return bool(self.moments)

    @property
    def hyperparams(self) -> dict[str, tuple[Hyperparam, Limit]]:
        return dict(self.given)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.options)

    def bound(self, values: Mapping[str, Any]) -> Stage:
        return super().bound(
            {"given": {name: (values[name], x[1]) for name, x in self.given.items()}}
        )

    def structure(self) -> Any:
        return super().structure(), tuple(self.moments), "count" in self.wants, self.least_bits

    def key(self) -> Any:
        return super().key(), id(self.rule), self.power

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        counts: dict[str, Slot] = {"count": Count()} if "count" in self.wants else {}
        pairs = self.moments.items()
        return counts | {
            name: x if isinstance(x, Slot) else PerElement(x, self.least_bits) for name, x in pairs
        }

    def numbers(self, state: Values) -> dict[str, Any]:
        """The keywords that are one number for the tree, or for each leaf."""
        numbers = {name: value for name, (value, _) in self.given.items()}
        return numbers | ({"count": state["count"] + 1} if "count" in self.wants else {})

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        numbers = self.numbers(state)
        elements = [
            saturated(g, self.power) if self.power else g.values,
            *(state.get(name, Value({})) for name in self.moments),
        ]
        update, *moments = self.results(elements, numbers, ctx)
        new = dict(zip(self.moments, moments, strict=True))
        return g.with_values(update), new | {k: v for k, v in numbers.items() if k == "count"}

    def results(
        self, elements: list[Value], numbers: dict[str, Any], ctx: Context
    ) -> Sequence[Any]:
        extras = self.leaf_values(ctx) | ({"ctx": ctx} if "ctx" in self.wants else {})
        return self.call(elements, numbers | extras)

    def call(self, elements: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
        results = self.rule(*elements, **{**self.options, **keywords})
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(elements):
            raise TypeError(
                f"the rule of {self.factory} returned {len(results)} values; return the update, "
                f"then each of its {len(elements) - 1} moments"
            )
        return results


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Rule):
    """A rule that needs nothing but its own element."""

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        any_complex = any(group.dtype.is_complex for group in setup.groups.values())
        if any_complex and compares_elements(self.sample()):
            refuse_complex(setup)
        return super().init(setup)

    def trial(self, number: Callable[[str], Any], call: Callable[..., Any]) -> list[ir.Node]:
        """Trace the rule on symbolic arguments. The gradient and moments are named by index."""
        elements = [argument(i, ELEMENTS) for i in range(1 + len(self.moments))]
        keywords = {name: number(name) for name in (*self.given, *self.wants & {"count"})}
        keywords |= {name: argument(name, ELEMENTS) for name in self.leaf_keywords}
        return [lift(result).node for result in call(elements, keywords)]

    def sample(self) -> list[ir.Node]:
        return self.trial(argument, self.call)


def compares_elements(roots: Sequence[ir.Node]) -> bool:
    return any(n.op in ("lt", "le") and n.per_element for n in ir.walk(roots))


def refuse_complex(setup: Setup) -> None:
    for group in setup.groups.values():
        if group.dtype.is_complex:
            raise TypeError(
                f"{setup.name} compares elements, and {group.leaves[0].path!r} is complex; mask it "
                "out, or train torch.view_as_real of it"
            )


def saturated(g: Grads, power: float) -> Value:
    """The gradient, clamped so that its `power` cannot overflow and leave an inf in the state."""
    values = g.values

    def of(i: int, group: Group) -> Value:
        x, limit = Value(values.at(i)), (torch.finfo(group.compute).max / _HEADROOM) ** (1 / power)
        if group.dtype.is_complex:
            # Dividing by a small element, even in a branch not taken, would make derivatives NaN.
            return x * (limit / where(abs(x) > limit, abs(x), limit))
        cut = where(x < -limit, -limit, x)  # As two selects, each is a single instruction.
        cut = where(cut > limit, limit, cut)
        # With no earlier check, `x * 0` turns an inf into NaN, so the clamp does not hide it.
        return cut if g.verdict else cut + x * 0

    return g.ctx.per_group(of)


def argument(name: Any, extent: ir.Extent = None) -> Value:
    return Value(ir.node("argument", attr=name, extent=extent))


def with_keys(hyperparams: Mapping[str, Hyperparam]) -> Hyperparams:
    """A user's hyperparameters. Those with torch's or optax's usual names answer to those keys."""
    keys = {name: Key(name) for name in ("lr", "eps", "weight_decay", "momentum", "alpha")}
    keys["learning_rate"] = keys["lr"]
    if {"b1", "b2"} <= hyperparams.keys():
        keys |= {"b1": Key("betas", 0), "b2": Key("betas", 1)}
    return {name: (x, NUMBER._replace(key=keys.get(name))) for name, x in hyperparams.items()}


def options_of(rule: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A `partial` that fixes constants by keyword, as its function and those. Else (rule, {}).

    Two equal partials are different objects, and would not share their programs.
    """
    if type(rule) is partial and not rule.args and _is_constant(tuple(rule.keywords.values())):
        return rule.func, dict(rule.keywords)
    return rule, {}


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in CONSTANTS


def users_rule(maker: str, rule: Callable[..., Any], name: str | None, words: Sequence[str]) -> str:
    """Check a user's rule, and return its stage's name.

    `words` are the names of its moments and hyperparameters.
    """
    if not callable(rule):
        raise TypeError(f"{maker} takes a function as its rule, not {type(rule).__name__}")
    own = getattr(rule, "__name__", "")
    name = name or factory_name(rule, own if own.isidentifier() else maker)
    for word in (name, *words):
        if not word.isidentifier() or word in ("param", "grad", "count"):
            raise ValueError(
                f"{maker}: {word!r} must be an identifier, and not param, grad or count"
            )
    return name


class ByLayout(Generic[T]):
    """What a stage has worked out for each layout. It lasts as long as the layout does."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Layout, T] = WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return ByLayout, ()

    def get(self, layout: Layout, make: Callable[[], T]) -> T:
        if (found := self._known.get(layout)) is None:
            found = self._known[layout] = make()
        return found


def starts(factory: str, moments: Mapping[str, Any] | None) -> dict[str, Any]:
    return {
        name: x
        if isinstance(x, Slot)
        else check_number(f"{factory}: the start of {name}", x, FINITE)
        for name, x in (moments or {}).items()
    }


def rule_stage(
    factory: str,
    rule: Callable[..., Any],
    hyper: Hyperparams,
    moments: Mapping[str, Any] | None = None,
    *,
    role: Role = Role.OPTIMIZER,
    power: float = 0,
    storage: tuple[Storage, ...] = (),
    rate_factor: str | None = None,
    hides: tuple[Role, ...] = (),
    holds_back: bool = False,
    **options: Any,
) -> GradientTransformation:
    """A transform from one of gradtx's own rules. One that takes `ctx` can reduce over leaves."""
    kind = Rule if "ctx" in inspect.signature(rule).parameters else Elementwise
    return of_stages(
        kind(
            factory,
            role,
            rule,
            hyper,
            options,
            starts(factory, moments),
            power=power,
            storage=storage,
            rate_factor=rate_factor,
            hides=hides,
            holds_back=holds_back,
        )
    )
