"""Selectors: globs, trees of bools, functions that make them, and the labels of a partition."""

import fnmatch
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from typing_extensions import TypeAliasType

from gradtx.layout.holders import Holder
from gradtx.layout.paths import DDP, WRAPPERS, Tree, listed, nearest, prefixes, unwrapped
from gradtx.layout.walk import by_path, mapped

Selector = TypeAliasType("Selector", str | Sequence[str] | Callable[[Tree], Tree] | Tree)


def as_it_is_now(tree: Any) -> Any:
    """A copy of a selector's or a hyperparameter's containers, safe from the caller's changes."""
    if isinstance(tree, set):
        return set(tree)
    return mapped(lambda _, x: x, dict(tree) if isinstance(tree, Mapping) else tree)


@dataclass(frozen=True, eq=False)
class Labelled:
    """The leaves to which `labels` gives `label`, out of the `known` ones."""

    labels: Tree | Callable[[Tree], Tree]
    label: Hashable
    known: tuple[Hashable, ...]


class OfScope:
    """A function from a `Scope` to an entry for each path, for labels that use selectors."""

    reads_names = True

    def __call__(self, scope: "Scope") -> dict[str, Any]:
        raise NotImplementedError


def reads_names(selector: Selector) -> bool:
    """Whether a selector's choice may depend on the leaves' names."""
    return getattr(getattr(selector, "labels", selector), "reads_names", True)


@dataclass(frozen=True)
class Scope:
    """What selectors choose from."""

    params: Tree
    paths: Sequence[str]  # The paths of this rank's tensors.
    # The paths on all pipeline stages, with those that may be trained later.
    everywhere: Sequence[str]
    holders: Mapping[str, Holder]

    def select(self, selector: Selector, what: str) -> set[str]:
        if isinstance(selector, Labelled):
            labels = self.entries(selector.labels, what, self.paths)
            for path, label in labels.items():
                if label not in selector.known:
                    raise ValueError(
                        f"{what}: {path!r} is labelled {label!r}, but the transforms are "
                        f"{list(selector.known)}; add one for it"
                    )
            return {path for path, label in labels.items() if label == selector.label}
        globs = [selector] if isinstance(selector, str) else selector
        if isinstance(globs, list | tuple | set) and all(isinstance(g, str) for g in globs):
            return {path for glob in globs for path in self._glob(glob, what)}
        flags = self.entries(selector, what, self.paths)
        for path, flag in flags.items():
            is_flag = isinstance(flag, bool | np.bool_) or (
                isinstance(flag, torch.Tensor) and flag.dtype == torch.bool and flag.ndim == 0
            )
            if not is_flag:
                raise TypeError(
                    f"{what} gives {path!r} a {type(flag).__name__}; pass a glob, a list of "
                    "globs, a tree of bools or a function from the parameters to one"
                )
        return {path for path, flag in flags.items() if flag}

    def recheck(self, masks: Sequence[Selector]) -> set[str] | None:
        """The paths that all the masks select.

        None if selecting fails and a mask is a function, which may need the parameters' values.
        """
        try:
            return set.intersection(*(self.select(mask, "the mask") for mask in masks))
        except Exception:
            if not any(callable(getattr(mask, "labels", mask)) for mask in masks):
                raise
            return None

    @cached_property
    def _bare(self) -> dict[str, str]:
        return dict(zip(self.everywhere, unwrapped(self.everywhere), strict=True))

    @cached_property
    def _subtrees(self) -> set[str]:
        return {p for pair in self._bare.items() for path in pair for p in prefixes(path)}

    def _glob(self, glob: str, what: str) -> list[str]:
        """The paths that a glob matches, with or without the wrappers' names in either of them."""
        bare = WRAPPERS.sub("", glob)
        for pattern in dict.fromkeys((glob, bare, bare.removeprefix(DDP))):
            fits = re.compile(fnmatch.translate(pattern)).match
            pairs = self._bare.items()
            if found := [p for p, q in pairs if pattern in (p, q) or fits(p) or fits(q)]:
                return found
        raise ValueError(f"{what}: {glob!r} matches no leaf; {nearest(glob, self.everywhere)}")

    def entries(self, tree: Any, what: str, paths: Sequence[str]) -> dict[str, Any]:
        """Each path's entry in a tree, whose keys may also name subtrees or be globs.

        A path takes its own entry, or else the first glob that matches, or else its subtree's.
        """
        if id(tree) not in self._resolved:  # A partition asks once for each of its stages.
            self._resolved[id(tree)] = tree, self.spread(tree, what)
        found = self._resolved[id(tree)][1]
        for missing in (path for path in paths if path not in found):
            raise ValueError(f"{what} has no entry for {missing!r}; give every leaf one")
        return {path: found[path] for path in paths}

    @cached_property
    def _resolved(self) -> dict[int, tuple[Any, dict[str, Any]]]:
        return {}

    def spread(self, tree: Any, what: str) -> dict[str, Any]:
        """As `entries`, but for all paths that have an entry, and with no error for the rest."""
        if isinstance(tree, OfScope):
            return tree(self)
        entries = by_path(tree(self.params) if callable(tree) else tree)
        found = {p: entries[q] for p, bare in self._bare.items() for q in (bare, p) if q in entries}
        others = [p for p, x in entries.items() if p not in self._subtrees and x is not None]
        if unknown := [p for p in others if not re.search(r"[*?[]", p) and not WRAPPERS.search(p)]:
            raise ValueError(f"{what} names {listed(unknown)}, which the parameters do not have")
        for n, glob in enumerate(others):
            new = [path for path in self._glob(glob, what) if path not in found]
            if not new and n and glob != "*":
                raise ValueError(f"{what}: earlier globs take all leaves of {glob!r}; put it first")
            found |= dict.fromkeys(new, entries[glob])
        for path in self._bare.keys() - found.keys():
            subtrees = (*prefixes(path)[:-1], *prefixes(self._bare[path]))
            if (holder := next((p for p in subtrees if p in entries), None)) is not None:
                found[path] = entries[holder]
        return found
