"""Which leaf each tensor of a callback's state belongs to, as far as its key shows."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from torch import Tensor

from gradtx.layout.layout import Leaf

_SEPARATOR = re.compile(r"[./]")


def paths_in(key: str, paths: Container[str]) -> Iterator[tuple[str, str, str]]:
    """Each way to split the key into a start, one of `paths` and an end, longest path first."""
    cuts = [found.start() for found in _SEPARATOR.finditer(key)]
    spans = [(a + 1, b) for a in (-1, *cuts) for b in (*cuts, len(key)) if a < b]
    for a, b in sorted(spans, key=lambda span: span[0] - span[1]):
        if key[a:b] in paths:
            yield key[:a], key[a:b], key[b:]


def leaves_by_key(state: Mapping[str, Tensor], leaves: Sequence[Leaf]) -> dict[str, int]:
    """By key, the number of the leaf that a tensor belongs to, where the key holds its path.

    A key may hold a path by chance: a user's `count` is not the state of a parameter of that name,
    nor is a tuple's first entry that of the parameter `0`. So every leaf must have such a key,
    unless the path has several parts, or follows a slash as in gradtx's own keys, or the shapes
    agree.
    """
    by_path = {path: leaf for leaf in leaves for path in (leaf.path, leaf.names[0])}
    readings = {key: list(paths_in(key, by_path)) for key in state}
    alike: dict[tuple[str, str], set[int]] = defaultdict(set)
    for start, path, end in (reading for found in readings.values() for reading in found):
        alike[start, end].add(by_path[path].number)
    leaf_of: dict[str, int] = {}
    for key, found in readings.items():
        for start, path, end in found:
            leaf, shape = by_path[path], state[key].shape
            named = "." in path or start.endswith("/") or (shape and shape == leaf.shape)
            if named or len(alike[start, end]) == len(leaves):
                leaf_of.setdefault(key, leaf.number)
    return leaf_of
