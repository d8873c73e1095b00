"""`partition_matrices`: a rule for the matrices, and another transform for all other leaves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradtx.core.stage import Setup, Slot, Stage
from gradtx.layout.holders import Holder, is_torchs
from gradtx.layout.paths import listed, prefixes
from gradtx.layout.selectors import OfScope, Scope, Selector, as_it_is_now
from gradtx.layout.walk import by_path
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.transforms.masking import partition
from gradtx.transforms.matrices import numbers_by_path
from gradtx.transforms.matrixwise import Matrixwise


@dataclass(frozen=True, eq=False)
class _Labels(OfScope):
    """Labels each leaf "matrices" if the matrix rule takes it, and otherwise "others"."""

    layout: str | None
    numbers: Any
    matrices: Selector | None

    @property
    def reads_names(self) -> bool:  # type: ignore[override]
        return self.matrices is not None or self.numbers is not None

    def __call__(self, scope: Scope) -> dict[str, str]:
        given, params = numbers_by_path(scope, self.numbers), by_path(scope.params)
        chosen = None if self.matrices is None else scope.select(self.matrices, "matrices")

        def takes(path: str) -> bool:
            ndim = params[path].ndim
            if chosen is not None and (path not in chosen or ndim < 2):
                return False
            if path in given:
                return given[path].numbers is not None
            kernels = chosen is not None or is_torchs(path, self.layout, scope.holders)
            return ndim == 2 or (ndim > 2 and kernels)

        return {path: "matrices" if takes(path) else "others" for path in scope.paths}


@dataclass(frozen=True, eq=False, repr=False)
class NoEmbeddings(Stage):
    """Refuses an embedding, unless it has been given dimension numbers."""

    factory = "no_embeddings"

    taker: str
    dimension_numbers: Any

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        layout, leaves = setup.layout, [x for group in setup.groups.values() for x in group.leaves]
        tables = [x.path for x in leaves if layout.holders.get(x.names[0]) is Holder.EMBEDDING]
        given = numbers_by_path(layout.scope(), self.dimension_numbers) if tables else {}
        if tables := [path for path in tables if path not in given]:
            holding = {prefix for path in tables for prefix in prefixes(path)}
            rest = (x.path for x in leaves if x.path not in tables)
            widest = ((p, [q for q in prefixes(p) if q not in holding][-1]) for p in rest)
            globs = list(dict.fromkeys(p if p == q else f"{q}.*" for p, q in widest))
            raise ValueError(
                f"{self.taker} would take the embedding {listed(tables)}, which it does not suit; "
                f"pass matrices={globs} to leave that out, or gx.hidden_matrices(model), which "
                "leaves the head out too"
            )
        return {}


@factory
def partition_matrices(
    inner: GradientTransformation,
    others: GradientTransformation,
    matrices: Selector | None = None,
    *,
    embeddings: bool = True,
) -> GradientTransformation:
    """Give `inner` the leaves that its `matrixwise` rule reads as matrices, and `others` the rest.

    Args:
        inner: A transform with a `matrixwise` rule in it.
        others: The transform for all other leaves.
        matrices: Selects the leaves that may be taken as matrices, such as
            `gx.hidden_matrices(model)`. Vectors go to `others` in any case.
        embeddings: Whether the rule suits an embedding. If not, and there is no selector, a
            `gx.Optimizer` that finds one in its module refuses it.

    >>> tx = gx.partition_matrices(gx.matrixwise(lambda g: g @ g.T @ g), gx.scale(-1.0))
    >>> tree = {"weight": torch.full((1, 1), 2.0), "bias": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'weight': tensor([[8.]]), 'bias': tensor([-1.])}
    """
    stages = stages_of(inner, "partition_matrices")
    if not (rule := next((x for x in stages if isinstance(x, Matrixwise)), None)):
        raise ValueError(
            "partition_matrices needs a matrixwise rule in its first transform, to know what a "
            "matrix is; for other transforms use partition"
        )
    if matrices is None and not embeddings:
        inner = chain(inner, of_stages(NoEmbeddings(rule.factory, rule.dimension_numbers)))
    labels = _Labels(rule.layout, rule.dimension_numbers, as_it_is_now(matrices))
    return partition({"matrices": inner, "others": others}, labels)
