"""Selectors: globs, trees of bools, functions that make them, and the labels of a partition."""

import fnmatch
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradtx.layout.paths import Tree, listed, named, nearest, prefixes

Selector = str | Sequence[str] | Callable[[Tree], Tree] | Tree


@dataclass(frozen=True, eq=False)
class Labelled:
    """The leaves to which `labels` gives `label`, out of the `known` ones."""

    labels: Tree | Callable[[Tree], Tree]
    label: Hashable
    known: tuple[Hashable, ...]


@dataclass(frozen=True)
class Scope:
    """What selectors choose from."""

    params: Tree
    paths: Sequence[str]  # Of this rank's tensors.
    everywhere: Sequence[str]  # Over all pipeline stages.

    def select(self, selector: Selector, what: str) -> set[str]:
        if isinstance(selector, Labelled):
            labels = self._spread(selector.labels, what)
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
        flags = self._spread(selector, what)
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

    def _glob(self, glob: str, what: str) -> list[str]:
        found = [p for p in self.everywhere if p == glob or fnmatch.fnmatchcase(p, glob)]
        if not found:
            raise ValueError(f"{what}: {glob!r} matches no leaf; {nearest(glob, self.everywhere)}")
        return found

    def _spread(self, tree: Any, what: str) -> dict[str, Any]:
        """Each leaf's entry in a tree, where one entry may stand for a whole subtree."""
        entries = named(tree(self.params) if callable(tree) else tree)
        known = {prefix for path in self.everywhere for prefix in prefixes(path)}
        if unknown := [p for p, entry in entries.items() if p not in known and entry is not None]:
            raise ValueError(f"{what} names {listed(unknown)}, which the parameters do not have")
        spread = {}
        for path in self.paths:
            holder = next((prefix for prefix in prefixes(path) if prefix in entries), None)
            if holder is None:
                raise ValueError(f"{what} has no entry for {path!r}; give every leaf one")
            spread[path] = entries[holder]
        return spread
