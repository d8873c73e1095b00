"""A state as optax would hold it: for each stage, a named tuple of its fields."""

from collections import Counter, defaultdict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.local import leaf_views
from gradtx.checkpoint.pieces import local_leaves, piece_of
from gradtx.checkpoint.schema import own_tensors
from gradtx.core import outcomes
from gradtx.core.hyperparams import follows_schedule, is_tree
from gradtx.core.plan import OVERRIDES, POSITION, Chunks
from gradtx.core.state import State, check_tensors
from gradtx.distributed.dtensors import copy_like, local, whole
from gradtx.layout.layout import Layout, Leaf
from gradtx.layout.paths import Tree, listed, named
from gradtx.layout.walk import by_path, filled
from gradtx.transformation.custom import Custom
from gradtx.transformation.tuning import current, evaluated
from gradtx.wrappers.inject import Injected
from gradtx_kernels.formats import Remainder

# optax's names for stages' states, where they are not the stage's own in camel case.
_CLASSES = {
    "scale_by_learning_rate": "ScaleByScheduleState",
    "scale_by_lbfgs": "ScaleByLBFGSState",
    "scale_by_muon": "MuonState",
    "scale_by_factored_rms": "FactoredState",
}


@dataclass(frozen=True)
class Field:
    """Read only when it is asked for, as under ZeRO that is collective."""

    read: Callable[[], Any]  # It may give views of the state.
    write: Callable[[State, Any], Any]  # In place, into a copy of the state.
    like_params: bool = False
    opens: bool = False  # Its value is a tree with fields of its own.


@dataclass(frozen=True)
class Setting:
    """A hyperparameter, which `set_hyperparams` writes."""

    name: str
    keys: tuple[str, ...]  # As "stage.name". A factory may pass one argument to several stages.
    read: Callable[[], Any]


def fields_of(state: State) -> dict[str, Any]:
    """By stage, and then `hyperparams`."""
    plan = state._plan
    found: dict[str, Any] = {name: {} for name in plan.names}
    for key in (key for key in plan.entries if key != POSITION):  # The host keeps that too.
        name, _, slot = key.partition("/")
        found.get(name, {})[slot] = _number(state, key)
    # optax counts a schedule's steps in its stage.
    declared = state._chain.declared.items()
    for name in {key.partition(".")[0] for key, (x, _) in declared if follows_schedule(x)}:
        found[name]["count"] = _schedules_count(state, name, found[name].get("count"))
    moments: dict[str, list[Chunks]] = defaultdict(list)
    for chunks in plan.chunks:
        if not isinstance(chunks.format, Remainder):  # Those are bits, and no field of optax's.
            moments[chunks.name].append(chunks)
    for key, parts in moments.items():
        name, _, slot = key.partition("/")
        found[name][slot] = Field(partial(_moment, state, parts), partial(_set_moment, parts), True)
    tensors = own_tensors(state)
    for name, stage in zip(plan.names, state._stages, strict=True):
        tree = None
        if name in plan.specs:
            spec, keys = plan.specs[name]
            tree = spec.unflatten([key and tensors[f"{name}/{key}"] for key in keys])
        if rows := [key for key in plan.rows if key.startswith(f"{name}/") and key in tensors]:
            tree = {key.partition("/")[2]: tensors[key] for key in rows}
        if isinstance(stage, Custom):
            found[name] = _subtree(name, "", tree)
        else:
            own = found[name] | _callback_fields(plan.layout, name, tree)
            found[name] = _class_for(stage.factory, tuple(own))(*own.values())
    return found | {OVERRIDES: _settings(state)}


@cache
def _class_for(factory: str, fields: tuple[str, ...]) -> Any:
    name = _CLASSES.get(factory, factory.title().replace("_", "") + "State")
    return namedtuple(name if name.isidentifier() else "State", fields, rename=True)


def _like_params(layout: Layout, pairs: Sequence[tuple[Leaf, Any]]) -> Tree:
    return filled(layout.skeleton, {name: x for leaf, x in pairs for name in leaf.names})


def _entries(layout: Layout, leaves: Sequence[Leaf], tree: Tree, what: str) -> list[Any]:
    """What a tree like the parameters holds for these leaves, under any of their names."""
    given = {path: x for path, x in by_path(tree).items() if x is not None}
    if unknown := [p for p in given if p not in layout.leaf_of and p not in layout.frozen]:
        raise ValueError(f"{what} must be a tree like the parameters, which lack {listed(unknown)}")
    if missing := [leaf.path for leaf in leaves if given.keys().isdisjoint(leaf.names)]:
        raise ValueError(f"{what} has no value for {listed(missing)}; give each leaf one")
    return [next(given[name] for name in leaf.names if name in given) for leaf in leaves]


def _checked(value: Any, shape: Sequence[int], dtype: torch.dtype, what: str) -> Tensor:
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if not isinstance(value, Tensor) or value.shape != tuple(shape):
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, not {found}")
    if not torch.can_cast(value.dtype, dtype):
        raise TypeError(f"{what} must be {dtype}, not {value.dtype}; cast it")
    if value.grad_fn is not None and torch.is_grad_enabled():
        raise ValueError(f"{what} cannot be differentiated through tree.set; detach it")
    return value.detach()


def _number(state: State, key: str) -> Field:
    """One for the stage, or a tree with one for each leaf."""
    layout, entry = state._plan.layout, state._plan.entries[key]
    places = {number: i for i, number in enumerate(entry.extent or ())}
    leaves = [leaf for leaf in layout.leaves if leaf.number in places]

    def read() -> Any:
        values = state._read(key).to(entry.dtype)
        if entry.extent is None:
            return values
        return _like_params(layout, [(leaf, values[..., places[leaf.number]]) for leaf in leaves])

    def put(target: Tensor, value: Any) -> None:
        value = whole(_checked(value, (), entry.dtype, key))
        target.copy_(value.to(entry.dtype))

    def write(copy: State, value: Any) -> None:
        if entry.extent is None or not is_tree(value):
            put(copy._read(key), value)
        else:
            for leaf, x in zip(leaves, _entries(layout, leaves, value, key), strict=True):
                put(copy._read(key)[..., places[leaf.number]], x)

    return Field(read, write)


def _schedules_count(state: State, stage: str, own: Field | None) -> Field:
    """The chain's step, less the lag of a wrapper that does not run its stages on every one.

    A stage with a count of its `own` shows that, and setting it sets both.
    """
    lags = state._chain.lags

    def write(copy: State, value: Any) -> None:
        if own:
            own.write(copy, value)
            value = copy._read(f"{stage}/count").max().long()
        value = _checked(value, (), torch.int64, f"the count of {stage}")
        ahead = value.to(copy._plan.layout.home) - copy._chain.step_for(stage, copy._read)
        if lag := lags.get(stage):
            copy._read(lag).sub_(ahead)
        else:  # The wrapped schedules stay where they are.
            for key in {outcomes.STEP, *filter(None, lags.values())}:
                copy._read(key).add_(ahead)

    return Field(
        own.read if own else lambda: state._chain.step_for(stage, state._read).long(), write
    )


def _moment(state: State, parts: Sequence[Chunks]) -> Tree:
    plan = state._plan
    check_tensors(plan, state._tensors)
    pairs = [pair for chunks in parts for pair in local_leaves(plan, chunks, state._tensors)]
    return _like_params(plan.layout, [(leaf, leaf.wrap(piece)) for leaf, piece in pairs])


def _set_moment(parts: Sequence[Chunks], copy: State, tree: Tree) -> None:
    plan, name = copy._plan, parts[0].name
    check_tensors(plan, copy._tensors)
    views = [view for view in leaf_views(plan, copy._tensors).values() if view.chunks.name == name]
    values = _entries(plan.layout, [view.leaf for view in views], tree, name)
    for view, value in zip(views, values, strict=True):
        leaf, group = view.leaf, view.group
        shape = leaf.whole if leaf.form else leaf.shape
        value = _checked(value, shape, group.compute, f"{name} of {leaf.path!r}")
        piece = piece_of(leaf, value, group.device) if leaf.form else whole(value)
        view.write(view.cut(piece.to(group.device, group.compute)))


def _callback_fields(layout: Layout, name: str, tree: Any) -> dict[str, Field]:
    """gradtx's own callbacks keep a dict, in which "field/path" belongs to a leaf."""
    if not isinstance(tree, Mapping):
        return {} if tree is None else {"state": _subtree(name, "", tree)}
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    fields, by_leaf = {}, defaultdict(list)
    for key, value in tree.items():
        field, slash, path = key.partition("/")
        if slash:
            by_leaf[field].append((leaves[path], value))
        else:
            fields[key] = _subtree(name, key, value)

    def write(field: str, copy: State, tree: Tree) -> None:
        own = [leaf for leaf, _ in by_leaf[field]]
        values = _entries(layout, own, tree, f"{name}/{field}")
        for (leaf, old), value in zip(by_leaf[field], values, strict=True):
            _put(copy, f"{name}/{field}/{leaf.path}", old, value)

    for field, pairs in by_leaf.items():
        alike = all(x.shape == leaf.whole for leaf, x in pairs)
        fields[field] = Field(partial(_like_params, layout, pairs), partial(write, field), alike)
    return fields


def _subtree(name: str, start: str, old: Tree) -> Field:
    def keyed(tree: Tree) -> dict[str, Any]:
        found = named({start: tree} if start else tree)
        return {path or "state": x for path, x in found.items() if x is not None}

    def write(copy: State, tree: Tree) -> None:
        before, after = keyed(old), keyed(tree)
        if missing := sorted(before.keys() - after.keys()):
            raise ValueError(f"the new state of {name} lacks {listed(missing)}; keep its structure")
        # Frozen leaves and later tied names hold None, and a tree like the parameters need not.
        known = named({start: old} if start else old)
        if unknown := sorted(after.keys() - before.keys() - known.keys()):
            raise ValueError(f"the state of {name} has no {listed(unknown)}; keep its structure")
        for key, like in before.items():
            if after[key] is not like:
                _put(copy, f"{name}/{key}", like, after[key])

    return Field(lambda: old, write, opens=True)


def _put(copy: State, key: str, like: Tensor, value: Any) -> None:
    value = local(copy_like(_checked(value, like.shape, like.dtype, key), like))
    if (row := copy._plan.rows.get(key)) and row.batch:
        copy._tensors[row.batch][row.place] = value
    else:
        copy._tensors[key] = value


def _settings(state: State) -> dict[str, Setting]:
    """Each by its own name, or as "stage.name" where stages share that."""
    chain, layout = state._chain, state._plan.layout

    def read(key: str) -> Any:
        stage, _, name = key.partition(".")
        if not is_tree(chain.declared[key][0]):
            return current(state, name)[stage]
        leaves = layout.reaching(state._plan.names.index(stage))
        entries = layout.scope().entries(chain.declared[key][0], key, [x.names[0] for x in leaves])
        return _like_params(
            layout, [(x, evaluated(state, key, entries[x.names[0]])) for x in leaves]
        )

    found: list[Setting] = []
    for place, stage in enumerate(state._stages):
        if isinstance(stage, Injected):  # They go by the names of the factory's arguments.
            for name in (name for name in stage.given if stage.places[name]):
                keys = tuple(map(".".join, stage._keys(state, place, name)))
                found.append(Setting(name, keys, partial(stage.read, state, place, name)))
    injected = {key for setting in found for key in setting.keys}
    for key in chain.declared:
        if key not in injected:
            found.append(Setting(key.partition(".")[2], (key,), partial(read, key)))
    uses = Counter(setting.name for setting in found)
    return {x.name if uses[x.name] == 1 else x.keys[0]: x for x in found}


def copied(state: State) -> State:
    """With memory of its own, so that donating either state leaves the other whole."""
    return state._with({key: tensor.clone() for key, tensor in state._tensors.items()})
