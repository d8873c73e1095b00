"""The few kinds of stage that do more than `update` a gradient."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Verdict
from gradtx.core.stage import Stage, Values
from gradtx.core.value import Operand, Value
from gradtx.layout.layout import Layout
from gradtx.layout.paths import Tree

# A user's code on one call: the part that is compiled in, and the tensors and numbers that it
# reads from outside itself, which are inputs.
Variant = tuple[Hashable, Sequence[Tensor | float]]


class Outcome(NamedTuple):
    """How a call ends."""

    verdict: Verdict | None
    params: Value | None  # The parameters as the next call will see them. None on a held call.


class How(NamedTuple):
    """What a call asks for, beside its trees."""

    steps: bool  # Whether to return new parameters, rather than updates.
    donate: bool
    extra: dict[str, Any]


class Surrounding(Stage):
    """A stage that acts before and after all others, and so means the same wherever it stands."""

    def prepare(self, state: Values, ctx: Context) -> Context:
        """The context with the parameters and the loss scale that all stages are to see."""
        return ctx

    def rounded(self, params: Value, ctx: Context) -> Value:
        """The new parameters as they are to be stored, for a stage that rounds them itself."""
        return params

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Mapping[str, Operand]:
        """The stage's new state, once all stages have run."""
        return state


class Retraced(Stage):
    """A stage that holds a user's code, whose meaning may change from one call to the next."""

    def variant(self, layout: Layout, place: int) -> Variant:
        raise NotImplementedError


class Watching(Stage):
    """A stage that sees what a call finally writes, and reports numbers for each leaf."""

    reports: tuple[str, ...]  # Their names.

    def watch(self, update: Value, ctx: Context) -> Callable[[], Mapping[str, Value]]:
        """Measure what must be known before the writes, and return what measures the rest in them.

        `ctx.params` are the new weights.
        """
        raise NotImplementedError


class Injecting(Stage):
    """A stage that keeps the arguments of a factory, so that they can be read and set by name."""

    given: Mapping[str, Any]

    def write(self, state: Any, place: int, name: str, value: Any) -> Any:
        """A state in which the argument `name` has this value."""
        raise NotImplementedError


class OnOwners(Stage):
    """A stage that gives each leaf to one owner, and so must know which piece each rank holds."""


class Search(Stage):
    """A stage whose callback evaluates the loss and branches on it, such as a line search."""


class Adapter(Stage):
    """A stage that converts between the caller's trees and those that the program steps."""

    def trained(self, params: Tree) -> Tree:
        """The part of the caller's parameters that the program steps."""
        return params

    def adapt(
        self, call: Callable[..., Any], grads: Tree, state: Any, params: Tree, how: How
    ) -> tuple[Tree, Any]:
        """Make `call(grads, state, params, how)`, and return what the caller expects."""
        raise NotImplementedError

    def check_place(self, before: Sequence[Stage], after: Sequence[Stage]) -> None:
        """Refuse wrong neighbours that the general order rules do not catch."""
