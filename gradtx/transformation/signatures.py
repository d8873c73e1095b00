"""The types and the empty state that a user's own transform is written with."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.hyperparams import Schedule
from gradtx.layout.paths import Tree

ArrayTree = Params = Updates = OptState = Tree
ScalarOrSchedule = float | Tensor | Schedule
MaskOrFn = Any | Callable[[Tree], Any] | None
TransformInitFn = Callable[[Tree], Tree]
TransformUpdateFn = TransformUpdateExtraArgsFn = Callable[..., tuple[Tree, Tree]]


class EmptyState(NamedTuple):
    """The state of a user's transform that remembers nothing.

    >>> gx.EmptyState()
    EmptyState()
    """


def init_empty_state(params: Tree) -> EmptyState:
    """The `init` of a user's transform that remembers nothing.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.init_empty_state(x)
    EmptyState()
    """
    return EmptyState()
