"""The entries of hyperparameters: `[tag, value]` if one was set, and otherwise zeros.

A stage without state has no other entries, so the tag, a hash of its masks, identifies it.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.names import factory_of
from gradtx.core.plan import OVERRIDES
from gradtx.core.printing import selections
from gradtx.core.state import State
from gradtx.layout.paths import listed

PREFIX = f"{OVERRIDES}/"
_PLAIN = 1  # A tag that names no mask, so the stage is known by its place among its kind.


def _tag_of(masks: list[str]) -> int:
    return 2 + zlib.crc32(repr(masks).encode()) % 2**23  # So that float32 holds it.


_UNMASKED = _tag_of([])


def _tags(state: State) -> dict[str, int]:
    stages = dict(zip(state._plan.names, state._stages, strict=True))
    return {
        PREFIX + name: _tag_of(selections(stages[name.partition(".")[0]]))
        for name in state._chain.declared
    }


def _by_kind(keys: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    kinds = defaultdict(list)
    for key in keys:
        stage, _, name = key.partition(".")
        kinds[factory_of(stage), name].append(key)
    return kinds


def override_entries(state: State) -> dict[str, Tensor]:
    tags = _tags(state)
    for keys in _by_kind(tags).values():
        if all(tags[key] == _UNMASKED for key in keys):
            tags.update(dict.fromkeys(keys, _PLAIN))
    rows = state._tensors[OVERRIDES].detach().view(-1, 2)
    return {
        key: torch.stack([is_set.clamp(max=1) * tag, value])
        for (key, tag), (is_set, value) in zip(tags.items(), rows, strict=True)
    }


def placed(state: State, saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[str]]:
    """An entry for each of the state's hyperparameters, and the problems that were met.

    Only hyperparameters that were set matter, so stages without state may be added or removed.
    """
    tags, problems = _tags(state), []
    entries, mine = dict.fromkeys(tags, torch.zeros(2, device="cpu")), _by_kind(tags)
    for kind, keys in _by_kind(saved).items():
        candidates = {key: tags[key] for key in mine[kind]}
        for key in keys:
            value = saved[key]
            if not isinstance(value, Tensor) or value.shape != (2,) or value.is_meta:
                problems.append(f"{key!r} is damaged")
            elif (tag := int(value[0])) and candidates:
                if target := _meant(key, tag, len(keys), candidates):
                    entries[target] = value
                else:
                    problems.append(f"{key!r} was set, and may be any of {listed(candidates)}")
    return entries, problems


def _meant(key: str, tag: int, among: int, candidates: Mapping[str, int]) -> str | None:
    """The candidate that a saved key refers to, or None if that is unclear.

    `among` is the number of saved keys with the same factory and hyperparameter.
    """
    in_place = key if among == len(candidates) and key in candidates else None
    if tag == _PLAIN and among >= len(candidates):
        return in_place
    same = [
        own for own, mask in candidates.items() if mask == (_UNMASKED if tag == _PLAIN else tag)
    ]
    if len(same) == 1:
        return same[0]
    return in_place if key in same or not same else None
