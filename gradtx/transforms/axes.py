"""Which of a weight's axes are its inputs: optax holds (in, out), and torch (out, in, ...)."""

import gc
import re
import warnings
from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor, nn

from gradtx.core.stage import Setup, Stage
from gradtx.distributed.dtensors import local
from gradtx.layout.aliasing import identity
from gradtx.layout.layout import Leaf
from gradtx.layout.paths import listed

_WEIGHT = re.compile(r"(^|[._])weight(_[^.]*)?$")
_EMBEDDING = re.compile(r"(^|[._])(emb|embed|embeddings?|embed_tokens|wte|wpe)\.weight$")
_warned: WeakSet[Stage] = WeakSet()


def check_layout(factory: str, layout: str | None) -> str | None:
    if layout not in (None, "torch", "optax"):
        raise ValueError(f'{factory}: layout must be "torch" or "optax", not {layout!r}')
    return layout


def warn_of_layout(stage: Stage, setup: Setup, factory: str, embeddings: str) -> None:
    """Once for a stage that was given no layout, if its leaves are a module's weights.

    `embeddings` finishes a sentence about any among them.
    """
    leaves = (leaf for group in setup.groups.values() for leaf in group.leaves)
    weights = [
        (leaf, piece)
        for leaf, piece in zip(leaves, setup.params, strict=True)
        if len(leaf.whole) > 1
        # Only gx.Optimizer skips missing gradients, and its parameters may have no names.
        and (setup.skips_missing or isinstance(piece, nn.Parameter) or _WEIGHT.search(leaf.path))
    ]
    if weights and stage not in _warned:
        tables = _embeddings(weights)
        warnings.warn(
            f"{factory} reads a matrix as (in, out), as optax does, but a module holds its weights "
            f'as (out, in), such as {weights[0][0].path!r}; pass layout="torch", or layout="optax" '
            "to keep this reading"
            + (f". Among them is the embedding {listed(tables)}, {embeddings}" if tables else ""),
            stacklevel=2,
        )
        _warned.add(stage)


def _embeddings(weights: Iterable[tuple[Leaf, Tensor]]) -> list[str]:
    """A tensor does not know its module, so this looks among the live ones, and then at names."""
    kinds = nn.Embedding, nn.EmbeddingBag
    modules = (x for x in gc.get_objects() if issubclass(type(x), kinds))
    tables = {identity(local(p)) for x in modules for p in x.parameters(recurse=False)}
    return [
        leaf.path
        for leaf, piece in weights
        if identity(piece) in tables or any(map(_EMBEDDING.search, leaf.names))
    ]
