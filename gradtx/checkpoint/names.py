"""Giving a checkpoint's keys the names that a state has for the same leaves and stages."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gradtx.checkpoint.counts import is_leaf_count
from gradtx.layout.paths import DDP, WRAPPERS, parametrized

_DDP = re.compile(f"(?<![^./]){re.escape(DDP)}")


def factory_of(stage: str) -> str:
    return re.sub(r"_\d+$", "", stage)


def with_own_paths(saved: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """`saved` with its paths spelled as in `keys`.

    They may have been saved with the prefixes of torch's wrappers, or under torch's older names.
    """
    ends = {key.partition("/")[2] for key in keys}
    # DDP's prefix is also a name that a submodule may have, and is left out only if all share it.
    spellings = {_DDP.sub("", end, count=1): end for end in ends} | {end: end for end in ends}

    def respelled(key: str) -> str:
        stage, slash, end = key.partition("/")
        bare = WRAPPERS.sub("", end)
        inner = _DDP.sub("", bare, count=1)
        known = (spellings[x] for x in (end, bare, inner, parametrized(inner)) if x in spellings)
        new = stage + slash + next(known, end)
        return key if new in saved else new

    return {respelled(key): value for key, value in saved.items()}


def with_own_stages(saved: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """`saved` with its stages named as in `keys`.

    Repeats of a factory are numbered by their order, which may change, so their leaves match them.
    """
    theirs = _ends_by_stage(key for key in saved if not is_leaf_count(key, saved))
    names = _paired(theirs, _ends_by_stage(keys))
    displaced = set(names.values()) - names.keys()
    names |= {name: f"{name} (saved)" for name in displaced}
    renamed = {}
    for key, value in saved.items():
        stage, slash, end = key.partition("/")
        renamed[names.get(stage, stage) + slash + end] = value
    return renamed


def _paired(theirs: Mapping[str, set[str]], mine: Mapping[str, set[str]]) -> dict[str, str]:
    """Map saved stage names to the state's: by most keys in common, then by equal names."""
    names = {name: name for name, ends in mine.items() if theirs.get(name) == ends}
    candidates = [
        (-len(ends & theirs[other]), other != name, name, other)
        for name, ends in mine.items()
        if name not in names
        for other in theirs
        if factory_of(other) == factory_of(name)
    ]
    for *_, name, other in sorted(candidates):
        if other not in names and name not in names.values():
            names[other] = name
    return names


def _ends_by_stage(keys: Iterable[str]) -> dict[str, set[str]]:
    stages = defaultdict(set)
    for key in keys:
        stage, _, end = key.partition("/")
        stages[stage].add(end)
    return stages
