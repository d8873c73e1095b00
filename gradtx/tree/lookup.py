"""Reading and replacing fields by name, in states and in any tree of dicts and named tuples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optree
from torch import Tensor

from gradtx.checkpoint.portable import load_state_dict, state_dict
from gradtx.core.plan import OVERRIDES
from gradtx.core.state import State, optimizer_of, state_of, usable
from gradtx.internals import NAMESPACE
from gradtx.layout.paths import Tree, dotted, listed
from gradtx.layout.walk import by_path, mapped
from gradtx.transformation.custom import Custom
from gradtx.transformation.tuning import set_hyperparams
from gradtx.tree.fields import Field, Setting, copied, fields_of

Path = tuple[Any, ...]
Filter = Callable[[Path, Any], Any] | None


class NamedTupleKey(str):
    """A step of a path: the `name` of a field, which also knows its `tuple_name`.

    Args:
        tuple_name: The name of the tuple's class.
        name: The name of the field.

    >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
    >>> gx.tree.get_all_with_path(tx.init(w), "mu")[0][0][-1].tuple_name
    'ScaleByAdamState'
    """

    tuple_name: str
    name: str

    def __new__(cls, tuple_name: str, name: str) -> "NamedTupleKey":
        key = super().__new__(cls, name)
        key.tuple_name, key.name = tuple_name, name
        return key

    def __getnewargs__(self) -> Any:
        return self.tuple_name, self.name

    def __repr__(self) -> str:
        return f"NamedTupleKey({self.tuple_name!r}, {self.name!r})"


def _opened(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """The children of a container, and how to make one like it from others."""
    if optree.is_namedtuple_instance(node):
        keys = (NamedTupleKey(type(node).__name__, field) for field in node._fields)
        return dict(zip(keys, node, strict=True)), type(node)._make
    if optree.tree_is_leaf(node, none_is_leaf=True, namespace=NAMESPACE):
        return {}, lambda _: node
    children, metadata, entries, rebuild = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
    return dict(zip(entries, children, strict=True)), lambda new: rebuild(metadata, new)


def _search(node: Any, key: Any, path: Path, own: bool) -> Iterator[tuple[Path, Any, bool]]:
    """Each match, and whether it is a state's `own` memory."""
    if isinstance(node, Field) and node.opens:
        node = node.read()
    if isinstance(node, State):  # The names of its stages are not fields.
        for name, fields in fields_of(usable(node)).items():
            if name == key == OVERRIDES:
                yield (*path, name), fields, True
            yield from _search(fields, key, (*path, name), True)
        return
    is_tuple = optree.is_namedtuple_instance(node)
    if is_tuple and type(node).__name__ == key:
        yield path, node, own
    for entry, child in _opened(node)[0].items():
        short = isinstance(child, Setting) and key in (child.name, *child.keys)
        if short or (entry == key and (is_tuple or isinstance(node, Mapping))):
            yield (*path, entry), child, own
        yield from _search(child, key, (*path, entry), own)


def _value(node: Any) -> Any:
    """A copy of what a part of a state holds. Tied names stay one tensor."""
    read = mapped(lambda _, x: x.read() if isinstance(x, Field | Setting) else x, node)
    copies = {id(x): x.clone() for x in by_path(read).values() if isinstance(x, Tensor)}
    return mapped(lambda _, x: copies.get(id(x), x), read)


def _is_settings(node: Any) -> bool:
    return any(isinstance(x, Setting) for x in (node.values() if type(node) is dict else [node]))


def _found(tree: Tree, key: Any, filtering: Filter) -> list[tuple[Path, Any, bool]]:
    found = list(_search(tree if optimizer_of(tree) is None else state_of(tree), key, (), False))
    if filtering:
        found = [(p, x, own) for p, x, own in found if filtering(p, _value(x) if own else x)]
    # optax's states hold no hyperparameters, so one must not make a field's name ambiguous.
    return [match for match in found if not _is_settings(match[1])] or found


def get_all_with_path(tree: Tree, key: Any, filtering: Filter = None) -> list[tuple[Path, Any]]:
    """Every `(path, value)` that `get` chooses from. In a state, a path starts with the stage.

    Args:
        tree: A `State`, or any pytree.
        key: The name to look for.

    >>> tx, w = gx.adam(0.1), {"w": torch.ones(2)}
    >>> [path[0] for path, _ in gx.tree.get_all_with_path(tx.init(w), "mu")]
    ['scale_by_adam']
    """
    return [(path, _value(x) if own else x) for path, x, own in _found(tree, key, filtering)]


def get(tree: Tree, key: Any, default: Any = None, filtering: Filter = None) -> Any:
    """The one field, dict entry or named tuple of this name, or `default` if there is none.

    A state's fields have optax's names, and are copies. A moment is a tree like the parameters,
    with `None` where its stage does not reach; under ZeRO reading one is collective. Where no field
    has the name, a hyperparameter may. Several matches are a `KeyError`, unless
    `filtering(path, value)` passes only one. It also takes a `gx.Optimizer`.

    Args:
        tree: A `State`, or any pytree.
        key: The name to look for.
        default: What to return if nothing has that name.

    >>> tx, params = gx.adam(0.1), {"w": torch.zeros(2)}
    >>> _, state = tx.update({"w": torch.ones(2)}, tx.init(params))
    >>> gx.tree.get(state, "count"), gx.tree.get(state, "mu")
    (tensor(1), {'w': tensor([0.1000, 0.1000])})
    """
    found = _found(tree, key, filtering)
    if len(found) > 1:
        raise KeyError(
            f"Found multiple values for {key!r}, at {listed(dotted(p) for p, *_ in found)}; pick "
            "one with filtering=lambda path, value: ..., or use get_all_with_path"
        )
    return next((_value(x) if own else x for _, x, own in found), default)


def set(tree: Tree, filtering: Filter = None, /, **kwargs: Any) -> Tree:
    """The tree with new values for all the fields that `get_all_with_path` finds by these names.

    A name that is not found is a `KeyError`. The new state is a copy, unless only hyperparameters
    change: then it is that of `set_hyperparams`. A `gx.Optimizer` is changed in place.

    Args:
        tree: A `State`, or any pytree.
        **kwargs: The new values, by name.

    >>> state = gx.adam(0.1).init({"w": torch.zeros(2)})
    >>> state = gx.tree.set(state, count=5, mu={"w": torch.ones(2)})
    >>> gx.tree.get(state, "mu")
    {'w': tensor([1., 1.])}
    """
    changes: dict[Path, Any] = {}
    for key, value in kwargs.items():
        if not (found := _found(tree, key, filtering)):
            raise KeyError(
                f"Found no values matching {key!r}{' and the filter' if filtering else ''}; "
                "gx.state_dict shows what a state holds"
            )
        changes |= {path: value for path, *_ in found}
    return _replaced(tree, changes)


def _below(changes: Mapping[Path, Any], entry: Any) -> dict[Path, Any]:
    return {path[1:]: value for path, value in changes.items() if path[0] == entry}


def _replaced(node: Any, changes: Mapping[Path, Any]) -> Any:
    if not changes or () in changes:
        return changes.get((), node)
    if isinstance(node, State) or optimizer_of(node) is not None:
        return _written(node, changes)
    children, rebuild = _opened(node)
    return rebuild([_replaced(child, _below(changes, entry)) for entry, child in children.items()])


def _writes(node: Any, changes: Mapping[Path, Any]) -> Iterator[tuple[Field | Setting, Any]]:
    if not changes:
        return
    if isinstance(node, Field | Setting):
        yield node, changes[()] if () in changes else _replaced(node.read(), changes)
        return
    children = _opened(node)[0]
    if () in changes:  # All of a stage's fields at once.
        new = _opened(changes[()])[0]
        if new.keys() != children.keys():
            raise ValueError(f"expected the fields {listed(map(str, children), 20)}, as from get")
        changes = {(entry,): value for entry, value in new.items()}
    for entry, child in children.items():
        yield from _writes(child, _below(changes, entry))


def _written(source: Any, changes: Mapping[Path, Any]) -> Any:
    state = state_of(source)
    writes = list(_writes(fields_of(state), changes))
    settings = {key: x for field, x in writes if isinstance(field, Setting) for key in field.keys}
    new = set_hyperparams(state, **settings)
    if any(isinstance(field, Field) for field, _ in writes):
        new = copied(new)
        for field, value in writes:
            if isinstance(field, Field):
                field.write(new, value)
        if source is not state:
            load_state_dict(source, state_dict(new))
    return new if source is state else set_hyperparams(source, **settings)


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Any,
    /,
    *rest: Tree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """The state with `f(leaf, *rest's leaves)` in each part of it that is like the parameters.

    `initable` is the transform, or for a plain tree the `init` function that made it.
    `transform_non_params` is applied to the other tensors. In a `State` both keep shapes.

    Args:
        initable: The transform that made the state.
        f: A function of one leaf from each.
        *rest: Trees like the parameters.
        transform_non_params: A function for the state's other leaves.
        is_leaf: Says which nodes count as leaves.

    >>> tx = gx.adagrad(0.1, initial_accumulator_value=1.0)
    >>> state = gx.tree.map_params(tx, lambda x: 3 * x, tx.init({"w": torch.zeros(2)}))
    >>> gx.tree.get(state, "sum_of_squares")
    {'w': tensor([3., 3.])}
    """

    def like_params(tree: Tree) -> Tree:
        def leaf(x: Any, *others: Any) -> Any:
            return None if x is None and not (is_leaf and is_leaf(x)) else f(x, *others)

        return optree.tree_map(
            leaf, tree, *rest, is_leaf=is_leaf, none_is_leaf=True, namespace=NAMESPACE
        )

    def other(tree: Tree) -> Tree:
        return optree.tree_map(transform_non_params or (lambda x: x), tree, namespace=NAMESPACE)

    def beside(empty: Any, node: Any) -> Any:
        """`empty` is the state of no parameters, which shows where they would be."""
        if isinstance(node, State):
            return map_params(
                None, f, node, *rest, transform_non_params=transform_non_params, is_leaf=is_leaf
            )
        if type(empty) is dict and not empty:
            return like_params(node)
        (outline, _), (children, rebuild) = _opened(empty), _opened(node)
        if not outline:
            return other(node)
        return rebuild([beside(outline.get(entry), child) for entry, child in children.items()])

    if not isinstance(state, State):
        return beside(getattr(initable, "init", initable)({}), state)
    fields, changes = fields_of(usable(state)), dict[Path, Any]()
    for name, stage in zip(state._plan.names, state._stages, strict=True):
        if isinstance(stage, Custom):
            changes[name,] = beside(stage.init_fn({}), _value(fields[name]))
        for entry, field in _opened(fields[name])[0].items():
            if field.like_params or transform_non_params:
                changes[name, entry] = (like_params if field.like_params else other)(_value(field))
    return _replaced(state, changes)
