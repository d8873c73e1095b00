"""Noticing on every step whether a module or a list has changed, in one native loop."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import is_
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


def of_module(module: torch.nn.Module) -> Snapshot:
    """A snapshot of the names and objects of a module's parameters and submodules."""
    return Snapshot(view for held in registries(module) for view in (held.keys(), held.values()))
