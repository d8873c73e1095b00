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

# What a program is compiled for, and the inputs that a user's code has read from outside itself.
Variant = tuple[Hashable, Sequence[Tensor | float]]


class Outcome(NamedTuple):
    """How a call ends."""

    verdict: Verdict | None
    params: Value | None  # As the next call will see them. None if the gradient is held back.


class How(NamedTuple):
    """What a call asks for, beside its trees."""

    steps: bool  # New parameters, not updates.
    donate: bool
    extra: dict[str, Any]


class Surrounding(Stage):
    """It acts before and after all other stages, and so means the same wherever it stands."""

    def prepare(self, state: Values, ctx: Context) -> Context:
        """What all stages are to take for the parameters and for the loss scale."""
        return ctx

    def rounded(self, params: Value, ctx: Context) -> Value:
        """What the parameters are to hold of their new values, if that is not the nearest."""
        return params

    def finish(self, outcome: Outcome, state: Values, ctx: Context) -> Mapping[str, Operand]:
        """The state, once all stages have run."""
        return state


class Retraced(Stage):
    """It holds a user's code, which may mean something else from one call to the next."""

    def variant(self, layout: Layout, place: int) -> Variant:
        raise NotImplementedError


class Injecting(Stage):
    """It keeps the arguments of a factory, which can be read and set by their names."""

    given: Mapping[str, Any]

    def write(self, state: Any, place: int, name: str, value: Any) -> Any:
        """A state in which one has this value."""
        raise NotImplementedError


class OnOwners(Stage):
    """It gives each leaf to one rank, and so must know which piece of it each rank holds."""


class Search(Stage):
    """Its callback evaluates the loss, and branches on that."""


class Adapter(Stage):
    """The caller's trees have another form than those that the program steps."""

    def trained(self, params: Tree) -> Tree:
        """The part of the caller's parameters that the program steps."""
        return params

    def adapt(
        self, call: Callable[..., Any], grads: Tree, state: Any, params: Tree, how: How
    ) -> tuple[Tree, Any]:
        """Make `call(grads, state, params, how)`, and return what the caller expects."""
        raise NotImplementedError

    def check_place(self, before: Sequence[Stage], after: Sequence[Stage]) -> None:
        """Refuse neighbours that the order rules do not know to be wrong."""
