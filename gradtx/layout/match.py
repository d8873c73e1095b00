"""Matching a caller's tree to the layout, by path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree

from gradtx.layout.layout import Layout
from gradtx.layout.paths import Tree, flatten, is_flat, listed, nearest, paths_of, prefixes


@dataclass(frozen=True)
class Match:
    """Where a tree of one structure holds each of `Layout.leaves`."""

    paths: Sequence[str]
    owners: list[int | None]  # For each position, its leaf.
    places: list[list[int]]  # For each leaf, its positions.
    first: list[int]  # Only the first of them, or -1.
    shared: list[int]  # The leaves with several positions.
    strangers: list[int]  # Positions that the parameters do not have. They may only hold None.
    missing: list[str]  # Leaves that are neither there nor under a stranger.


class Given(NamedTuple):
    """A caller's tree, flattened."""

    match: Match
    leaves: Sequence[Any]


def match_paths(layout: Layout, paths: Sequence[str]) -> Match:
    owners = [layout.owners.get(path) for path in paths]
    places: list[list[int]] = [[] for _ in layout.leaves]
    # In the order of a leaf's names, so that a sum over them does not depend on the containers.
    position = {path: i for i, path in enumerate(paths)}
    for leaf, found in zip(layout.leaves, places, strict=True):
        found += [position[name] for name in leaf.names if name in position]
    strangers = {p: i for i, p in enumerate(paths) if owners[i] is None and p not in layout.frozen}
    missing = [
        leaf.names[0]
        for leaf, found in zip(layout.leaves, places, strict=True)
        if not found and not any(p in strangers for name in leaf.names for p in prefixes(name))
    ]
    first = [found[0] if found else -1 for found in places]
    shared = [i for i, found in enumerate(places) if len(found) > 1]
    return Match(paths, owners, places, first, shared, list(strangers.values()), missing)


def match_tree(layout: Layout, tree: Tree) -> tuple[Given, optree.PyTreeSpec]:
    leaves, structure = (list(tree.values()), tuple(tree)) if is_flat(tree) else flatten(tree)
    if (known := layout.matches.get(structure)) is None:
        if len(layout.matches) > 16:
            layout.matches.clear()
        spec = flatten(tree)[1]
        known = layout.matches[structure] = match_paths(layout, paths_of(spec)), spec
    return Given(known[0], leaves), known[1]


def firsts(layout: Layout, given: Given, what: str) -> list[Any]:
    """What the tree holds for each leaf, or None. Refuses a tree with other paths."""
    match, problems = given.match, []
    if unknown := [match.paths[i] for i in match.strangers if given.leaves[i] is not None]:
        hint = nearest(unknown[0], [*layout.owners, *layout.frozen])
        problems.append(f"have {listed(unknown)}, which init did not see ({hint})")
    if match.missing:
        problems.append(f"lack {listed(match.missing)}")
    if problems:
        raise ValueError(
            f"the {what} {', and '.join(problems)}; pass a tree with the paths given to init"
        )
    return list(map([*given.leaves, None].__getitem__, match.first))
