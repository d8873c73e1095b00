"""Noticing on every step whether a module or a list has changed, in one native loop."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import getitem, is_
from typing import Any

import torch

from gradtx.internals import registries


class Snapshot:
    """The objects in some containers, to compare with later by identity.

    The containers must show later changes, as lists and views of dicts do.
    """

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        self._live = list(containers)
        self._lengths, self._filled = list(map(len, self._live)), list(filter(len, self._live))
        self._held = list(chain.from_iterable(self._filled))

    def holds(self) -> bool:
        """Whether the containers still hold the same objects."""
        return list(map(len, self._live)) == self._lengths and all(
            map(is_, chain.from_iterable(self._filled), self._held)
        )

    def __reduce__(self) -> Any:
        return stale, ()


def stale() -> Snapshot:
    """A snapshot whose `holds` is always false."""
    snapshot = Snapshot([changed := [None]])
    changed.clear()
    return snapshot


class ModuleSnapshot(Snapshot):
    """The names and objects of a module's parameters and submodules.

    It looks each name up, which is quicker than iterating over many small dicts.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._dicts = registries(module)
        self._lengths = list(map(len, self._dicts))
        self._owners = [held for held in self._dicts for _ in range(len(held))]
        # A scripted module's registries have `keys`, but cannot be iterated over.
        self._names = [name for held in self._dicts for name in held.keys()]  # noqa: SIM118
        self._held = list(map(getitem, self._owners, self._names))

    def holds(self) -> bool:
        try:
            return list(map(len, self._dicts)) == self._lengths and all(
                map(is_, map(getitem, self._owners, self._names), self._held)
            )
        except KeyError:
            return False
