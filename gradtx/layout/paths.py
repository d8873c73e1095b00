"""Dotted paths: the names by which leaves are matched, whatever containers hold them."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import optree

from gradtx.internals import NAMESPACE
from gradtx_kernels.tensors import PLAIN

Tree = Any
TreeT = TypeVar("TreeT")  # A tree that comes back in the type that the caller gave.
WRAPPERS = re.compile(r"(?<![^./])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
DDP = "module."


def flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, none_is_leaf=True, namespace=NAMESPACE)


def is_flat(tree: Tree) -> bool:
    """Whether it is a dict of tensors, whose keys say all there is to its structure."""
    return type(tree) is dict and PLAIN.issuperset(map(type, tree.values()))


def dotted(entries: Iterable[Any]) -> str:
    return ".".join([str(entry) for entry in entries])


def paths_of(spec: optree.PyTreeSpec) -> list[str]:
    """Each leaf's dotted path. Fields of named tuples go by name."""
    paths = [
        dotted(
            step.field if isinstance(step, optree.NamedTupleEntry) else step.entry
            for step in accessor
        )
        for accessor in spec.accessors()
    ]
    if len(set(paths)) < len(paths):
        twice = [path for path, n in Counter(paths).items() if n > 1]
        raise ValueError(f"two leaves have the path {listed(twice)}; rename one")
    return paths


def named(tree: Tree) -> dict[str, Any]:
    leaves, spec = flatten(tree)
    return dict(zip(paths_of(spec), leaves, strict=True))


def unwrapped(paths: Sequence[str]) -> list[str]:
    """The paths less what torch.compile, DDP and torch's other wrappers of a module put in them."""
    bare = [WRAPPERS.sub("", path) for path in paths]
    if all(path.startswith(DDP) for path in bare):
        bare = [path.removeprefix(DDP) for path in bare]
    return bare if len(set(bare)) == len(set(paths)) else list(paths)


def parametrized(path: str) -> str:
    """The path that a weight of the old `weight_norm` or `spectral_norm` has under the new one."""
    numbers = {"g": "0", "v": "1", "orig": ""}
    return re.sub(
        r"([^./]+)_(g|v|orig)$", lambda x: f"parametrizations.{x[1]}.original{numbers[x[2]]}", path
    )


def prefixes(path: str) -> list[str]:
    """The path, then each subtree that holds it, up to the root."""
    parts = path.split(".")
    return [".".join(parts[:n]) for n in range(len(parts), -1, -1)]


def natural(path: str) -> tuple[list[Any], str]:
    """A sort key that puts `blocks.2` before `blocks.10`."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def nearest(name: str, paths: Sequence[str]) -> str:
    return f"the nearest paths are {listed(difflib.get_close_matches(name, paths, 3, 0))}"
