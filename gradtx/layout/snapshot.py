"""Noticing on every step whether a module or a list has changed, in one native loop."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch

from gradtx.internals import registries

_END = (object(),)  # After each container, so that a change of its length shows.


class Snapshot:
    """Of the objects in some containers, which must be live: lists, or views of dicts."""

    def __init__(self, containers: Iterable[Iterable[Any]]) -> None:
        self._live = [part for container in containers for part in (container, _END)]
        self._held = list(chain.from_iterable(self._live))

    def holds(self) -> bool:
        return all(map(is_, chain.from_iterable(self._live), self._held))

    def __reduce__(self) -> Any:
        return stale, ()


def stale() -> Snapshot:
    """One that never holds."""
    snapshot = Snapshot([changed := [None]])
    changed.clear()
    return snapshot


def of_module(module: torch.nn.Module) -> Snapshot:
    """Of the names and objects of its parameters and submodules."""
    return Snapshot(view for held in registries(module) for view in (held.keys(), held.values()))
