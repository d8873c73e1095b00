"""The entries of counts: one for a stage, and beside it one for each leaf if those may differ."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core.plan import Plan
from gradtx.core.state import State

SEEN = "accumulate/seen"


def is_leaf_count(key: str, keys: Collection[str]) -> bool:
    """Whether `key` is one leaf's count.

    Unlike a moment, a leaf's count "stage/slot/path" always has a "stage/slot" beside it.
    """
    *start, _ = key.split("/", 2)
    return len(start) == 2 and "/".join(start) in keys


def has_leaf_counts(plan: Plan) -> bool:
    return any(entry.counts and entry.extent is not None for entry in plan.entries.values())


def leaf_counts(state: State) -> dict[str, Tensor]:
    paths = state._plan.layout.saved_paths
    return {
        f"{key}/{paths[number]}": count
        for key, entry in state._plan.entries.items()
        if entry.counts and entry.extent is not None
        for number, count in zip(entry.extent, state._read(key).detach().long(), strict=True)
    }


def counted_paths(plan: Plan) -> dict[str, list[str]]:
    """For each of the stages' counts, the saved paths of the leaves that it covers."""
    layout, places = plan.layout, {name: place for place, name in enumerate(plan.names)}
    return {
        key: [layout.saved_paths[x.number] for x in layout.reaching(places[key.partition("/")[0]])]
        for key, entry in plan.entries.items()
        if entry.counts
    }


def restored_counts(
    plan: Plan, found: Mapping[str, Any], fresh: Collection[str]
) -> tuple[Plan, dict[str, Tensor]]:
    """A plan that can hold the counts, and their values. Those of `fresh` moments start at 0."""
    restarted = {tuple(key.split("/", 2)[::2]) for key in fresh}  # Pairs of stage and path.
    counts = {}
    for key, paths in counted_paths(plan).items():
        stage = key.partition("/")[0]
        # If an open window was saved without counts, every leaf is taken to have had a gradient.
        shared = int(found.get(key, found.get(f"{stage}/open", 0)))
        default = 0 if any(f"{key}/{path}" in found for path in paths) else shared
        counts[key] = [
            0 if (stage, path) in restarted else int(found.get(f"{key}/{path}", default))
            for path in paths
        ] or [shared]
    if not has_leaf_counts(plan) and any(len(set(values)) > 1 for values in counts.values()):
        plan = plan.with_own_counts()
    return plan, {
        key: torch.tensor(values, device="cpu")[: torch.Size(plan.entries[key].shape).numel()]
        for key, values in counts.items()
    }
