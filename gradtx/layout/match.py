"""Matching a caller's tree to the layout, by path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from gradtx.layout.layout import Layout
from gradtx.layout.paths import Tree, flatten, is_flat, listed, nearest, paths_of, prefixes
from gradtx.layout.walk import by_path


@dataclass(frozen=True, eq=False)
class Match:
    """Where a tree of one structure holds each of `Layout.leaves`."""

    paths: Sequence[str]
    leaf_of: list[int | None]  # For each position, its leaf.
    places: list[list[int]]  # For each leaf, its positions.
    first: list[int]  # For each leaf, its first position, or -1.
    shared: list[int]  # The leaves with several positions.
    strangers: list[int]  # Positions that the parameters do not have. They may only hold None.
    # Leaves that are not in the tree, nor in a subtree that a stranger replaces.
    missing: list[str]
    local: bool = False  # Whether the tree holds DTensors' local pieces.

    @cached_property
    def in_order(self) -> bool:
        """Whether the tree holds each of `Layout.leaves` once, in their order, and nothing else."""
        return self.leaf_of == list(range(len(self.first)))


class Given(NamedTuple):
    """A caller's tree, flattened."""

    match: Match
    leaves: Sequence[Any]
    structure: Any = None  # The keys of a flat dict, or else optree's description.

    def holding(self, leaves: Sequence[Any]) -> Tree:
        """A tree of this structure, with these leaves."""
        if type(self.structure) is tuple:
            return dict(zip(self.structure, leaves, strict=True))
        return self.structure.unflatten(leaves)


def match_paths(layout: Layout, paths: Sequence[str]) -> Match:
    leaf_of = [layout.leaf_of.get(path) for path in paths]
    places: list[list[int]] = [[] for _ in layout.leaves]
    # In the order of a leaf's names, so that a sum over them does not depend on the containers.
    position = {path: i for i, path in enumerate(paths)}
    for leaf, found in zip(layout.leaves, places, strict=True):
        found += [position[name] for name in leaf.names if name in position]
    strangers = {p: i for i, p in enumerate(paths) if leaf_of[i] is None and p not in layout.frozen}
    missing = [
        leaf.names[0]
        for leaf, found in zip(layout.leaves, places, strict=True)
        if not found and not any(p in strangers for name in leaf.names for p in prefixes(name))
    ]
    first = [found[0] if found else -1 for found in places]
    shared = [i for i, found in enumerate(places) if len(found) > 1]
    return Match(paths, leaf_of, places, first, shared, list(strangers.values()), missing)


def match_tree(layout: Layout, tree: Tree) -> Given:
    # Fast path: a dict with the keys of an earlier flat one that had no strangers. Its values are
    # checked later.
    if (
        type(tree) is dict
        and (match := layout.matches.get(keys := tuple(tree)))
        and not match.strangers
    ):
        return tuple.__new__(Given, (match, [*tree.values()], keys))  # Twice as fast as Given().
    leaves, structure = (list(tree.values()), tuple(tree)) if is_flat(tree) else flatten(tree)
    if (match := layout.matches.get(structure)) is None:
        if len(layout.matches) > 16:
            layout.matches.clear()
        paths = list(by_path(tree)) if isinstance(structure, tuple) else paths_of(structure)
        match = layout.matches[structure] = match_paths(layout, paths)
    return Given(match, leaves, structure)


def as_pieces(layout: Layout, pieces: Sequence[Any]) -> Given:
    """The `Given` for a list with this rank's piece of each of `Layout.leaves`."""
    if (match := layout.matches.get(None)) is None:
        names = [leaf.names[0] for leaf in layout.leaves]
        match = layout.matches[None] = replace(match_paths(layout, names), local=True)
    return Given(match, pieces)


def firsts(layout: Layout, given: Given, what: str) -> list[Any]:
    """What the tree holds for each leaf, or None. Refuses a tree with other paths."""
    match, problems = given.match, []
    if unknown := [match.paths[i] for i in match.strangers if given.leaves[i] is not None]:
        hint = nearest(unknown[0], [*layout.leaf_of, *layout.frozen])
        problems.append(f"have {listed(unknown)}, which init did not see ({hint})")
    if match.missing:
        problems.append(f"lack {listed(match.missing)}")
    if problems:
        raise ValueError(
            f"the {what} {', and '.join(problems)}; pass a tree with the paths given to init"
        )
    return list(map([*given.leaves, None].__getitem__, match.first))
