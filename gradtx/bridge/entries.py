"""A checkpoint's flat entries in the form of torch's `optimizer.state`: by parameter."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradtx.core.plan import Plan
from gradtx.core.stage import Role
from gradtx.core.state import State
from gradtx.layout.state_keys import paths_in

# Prefixes entries that belong to no leaf. They are saved with the first parameter's.
SHARED = "shared/"
WINDOW = "accumulate/"
ByName = Mapping[str, Mapping[str, Any]]


def paths_of(plan: Plan) -> dict[str, str]:
    """For each name that holds a leaf's state, the path under which it is saved."""
    return {leaf.names[0]: plan.layout.saved_paths[leaf.number] for leaf in plan.layout.leaves}


def split(
    plan: Plan, entries: Mapping[str, Tensor]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Each leaf's moments and counts by its name, and the entries that all share."""
    slots = {chunks.name for chunks in plan.chunks}
    slots |= {key for key, entry in plan.entries.items() if entry.counts or entry.start is not None}
    # A caller may remove a parameter's entries, so they are only those that can start afresh.
    slots |= {"/".join(key.split("/")[:2]) for key, x in plan.rows.items() if x.start is not None}
    names = {path: name for name, path in paths_of(plan).items()}
    own: dict[str, dict[str, Tensor]] = defaultdict(dict)
    shared = {}
    for key, value in entries.items():
        *start, path = key.split("/", 2)
        if (slot := "/".join(start)).partition(":")[0] in slots and path in names:
            own[names[path]][slot] = value
        else:
            shared[key] = value
    return own, shared


def flattened(plan: Plan, by_name: ByName) -> dict[str, Any]:
    """The inverse of `split`: flat entries again. Shared ones must have the prefix `SHARED`."""
    paths, entries = paths_of(plan), {}
    for name, own in by_name.items():
        for key, value in own.items():
            shared = key.startswith(SHARED)
            entries[key[len(SHARED) :] if shared else f"{key}/{paths.get(name, name)}"] = value
    return entries


def renamed(
    entries: Mapping[str, Tensor], old: Plan, new: Plan, names: Mapping[str, str]
) -> dict[str, Tensor]:
    """The entries under the leaves' new names. Leaves that `names` lacks are left out."""
    own, shared = split(old, entries)
    result = flattened(new, {names[name]: by for name, by in own.items() if name in names})
    paths, theirs = paths_of(new), {path: name for name, path in paths_of(old).items()}
    for key, value in shared.items():
        stage, _, rest = key.partition("/")
        for start, path, end in paths_in(rest, theirs) if stage in old.trees else ():
            if f"{stage}/{start}{theirs[path]}{end}" in old.leaf_of:
                if (name := names.get(theirs[path])) in paths:
                    result[f"{stage}/{start}{paths[name]}{end}"] = value
                break
        else:
            result[key] = value
    return result


def unclear_leaves(state: State) -> dict[str, str]:
    """For each leaf, the key of a user's state tensor that may or may not belong to it.

    Such a tensor has the leaf's shape, but its key names no leaf.
    """
    plan, shapes = state._plan, {}
    for name, stage in zip(plan.names, state._stages, strict=True):
        for key in () if stage.role is Role.OPTIMIZER else plan.trees.get(name, ()):
            if (key := f"{name}/{key}") not in plan.leaf_of and state._tensors[key].numel() > 1:
                shapes[tuple(state._tensors[key].shape)] = key
    return {x.names[0]: shapes[x.shape] for x in plan.layout.leaves if x.shape in shapes}
