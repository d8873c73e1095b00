"""Ties: several names for one weight."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import local
from gradtx.layout.aliasing import first_overlap, identity, visible
from gradtx.layout.layout import Layout
from gradtx.layout.paths import Tree, natural, nearest
from gradtx.layout.walk import by_path


def found_ties(tensors: Mapping[str, Tensor]) -> list[tuple[str, ...]]:
    """The sets of names that hold the same tensor."""
    names: dict[Hashable, list[str]] = defaultdict(list)
    for path, tensor in tensors.items():
        names[identity(tensor)].append(path)
    return [tuple(tie) for tie in names.values() if len(tie) > 1]


def refuse_untied(layout: Layout, params: Tree) -> None:
    """Refuse to donate two untied weights that are still one tensor.

    A donated step would write the new values of each into the other.
    """
    leaves, leaf_of = by_path(params), layout.leaf_of
    for a, b in (pair for names in layout.untied for pair in combinations(names, 2)):
        x, y = leaves.get(a), leaves.get(b)
        if leaf_of.get(a) != leaf_of.get(b) and isinstance(x, Tensor) and isinstance(y, Tensor):
            # A graph checks the memory of trained leaves when it runs, and never sees a frozen one.
            unseen = torch.compiler.is_dynamo_compiling() and not (a in leaf_of and b in leaf_of)
            if unseen or found_ties({a: x, b: y}):
                raise ValueError(
                    f"cannot donate: init found one tensor under {a!r} and {b!r}, which with "
                    "find_ties=False are two weights; clone one before init, or pass donate=False"
                )


def distinct_gradients(
    layout: Layout, path: str, found: Sequence[Tensor], held: Iterable[Any] = ()
) -> list[Tensor]:
    """The gradients to add up, of those `found` under a tie's names. `held` are its `.grad`s."""
    if len(found) < 2 or layout.tied_grads == "sum":
        return list(found)
    distinct = {identity(value): value for value in found}
    ambiguous = len(distinct) < len(found) and layout.tied_grads == "auto"
    if ambiguous and not any(grad is not None and identity(grad) in distinct for grad in held):
        raise ValueError(
            f"the tied names {layout.leaves[layout.leaf_of[path]].names} hold the very same "
            "gradient. From .grad that is one gradient seen twice, and from torch.func.grad of "
            'a + b it is two equal parts; say which with tx.init(params, tied_grads="once") or '
            'tied_grads="sum"'
        )
    return list(distinct.values())


def refuse_overlaps(tensors: Mapping[str, Tensor], trained: set[str]) -> None:
    """Refuse a trained weight that shares memory with another, which its update would change."""
    views = {identity(t): path for path, t in tensors.items() if visible(local(t))}
    paths = sorted(views.values(), key=lambda path: path not in trained)
    pieces, count = [local(tensors[path]) for path in paths], len(trained.intersection(paths))
    if pair := first_overlap(pieces[:count], pieces[count:]):
        raise ValueError(
            f"{paths[pair[0]]!r} and {paths[pair[1]]!r} overlap in memory without being the same "
            "view; keep one of them as the parameter and derive the other in the model, or clone it"
        )


def checked_ties(ties: Iterable[Sequence[str]], paths: Sequence[str]) -> list[tuple[str, ...]]:
    known, result = set(paths), []
    for tie in ties:
        if isinstance(tie, str) or len(tie) < 2:
            raise ValueError(f'ties takes groups of paths, such as [("a", "b")], not {tie!r}')
        for path in tie:
            if path not in known:
                raise ValueError(f"ties names {path!r}, which is no leaf; {nearest(path, paths)}")
        result.append(tuple(tie))
    return result


def weights(paths: Iterable[str], ties: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """All names of each distinct weight, in an order that does not depend on the containers."""
    names = {path: {path} for path in paths}
    for tie in ties:
        merged = set().union(*(names[path] for path in tie))
        names.update(dict.fromkeys(merged, merged))
    distinct = {id(tie): tuple(sorted(tie, key=natural)) for tie in names.values()}
    return sorted(distinct.values(), key=lambda tie: natural(tie[0]))
