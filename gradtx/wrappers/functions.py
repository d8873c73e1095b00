"""Plain functions as transforms, and the keywords that transforms take."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradtx.core.stage import Stage
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, mapped
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.wrappers.nested import Named


def _no_state(params: Tree) -> tuple[()]:
    return ()


def _on_trees(f: Callable[..., Tree], updates: Tree, state: Any, params: Tree) -> Any:
    return f(updates, params), state


def _on_leaves(f: Callable[..., Any], updates: Tree, state: Any, params: Tree) -> Any:
    weights = {} if params is None else by_path(params)
    return mapped(lambda path, x: x if x is None else f(x, weights.get(path)), updates), state


@factory
def stateless(f: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    """A transform from `f(updates, params)`, a function of whole trees.

    Args:
        f: Returns the new updates.

    >>> tx = gx.stateless(lambda updates, params: {"w": updates["w"] + params["w"]})
    >>> tree = {"w": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree), tree)[0]
    {'w': tensor([2.])}
    """
    return of_stages(Named(_no_state, partial(_on_trees, f), frozenset(), "stateless"))


@factory
def stateless_with_tree_map(f: Callable[[Any, Any], Any]) -> GradientTransformation:
    """A transform from `f(update, param)`, a function of one leaf. `elementwise` would fuse it.

    Args:
        f: Returns a leaf's new update.

    >>> tx, w = gx.stateless_with_tree_map(torch.sub), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 2., -5.])
    """
    return of_stages(Named(_no_state, partial(_on_leaves, f), frozenset(), "stateless"))


class AnyKeywords(Stage):
    factory, linear = "with_extra_args_support", True

    def takes(self, keyword: str) -> bool:
        return True


@factory
def with_extra_args_support(tx: GradientTransformation) -> GradientTransformation:
    """The same transform, except that a keyword which no stage takes is ignored, not an error.

    Args:
        tx: A transform.

    >>> tx, g = gx.with_extra_args_support(gx.sgd(0.1)), torch.ones(1)
    >>> tx.update(g, tx.init(g), unknown=1)[0]
    tensor([-0.1000])
    """
    return of_stages(AnyKeywords(), *stages_of(tx, "with_extra_args_support"))
