"""Muon or one of its kin for the matrices, and AdamW for all other leaves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradtx.core.hyperparams import Hyperparam
from gradtx.core.stage import Setup, Slot, Stage
from gradtx.layout.selectors import Selector, as_it_is_now
from gradtx.transformation.chain import GradientTransformation, chain, of_stages
from gradtx.transforms.masking import partition
from gradtx.transforms.matrices import Labels, refuse_embeddings
from gradtx.transforms.scaling import scale_by_learning_rate


@dataclass(frozen=True, eq=False, repr=False)
class NoEmbeddings(Stage):
    factory = "no_embeddings"

    dimension_numbers: Any

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        leaves = [leaf for group in setup.groups.values() for leaf in group.leaves]
        refuse_embeddings(setup.layout, leaves, self.dimension_numbers)
        return {}


def beside_adam(
    for_matrices: GradientTransformation,
    adam: GradientTransformation,
    rates: tuple[Hyperparam, Hyperparam | None],
    layout: str | None,
    matrices: Selector | None,
    dimension_numbers: Any,
) -> GradientTransformation:
    """The second of the `rates` is Adam's, if it has its own."""
    labels = Labels(layout, dimension_numbers, as_it_is_now(matrices))
    if matrices is None:
        for_matrices = chain(for_matrices, of_stages(NoEmbeddings(dimension_numbers)))
    rate, adam_rate = map(scale_by_learning_rate, rates)
    if rates[1] is None:  # One rate, which set_hyperparams and schedulers can move.
        return chain(partition({"matrices": for_matrices, "adam": adam}, labels), rate)
    return partition(
        {"matrices": chain(for_matrices, rate), "adam": chain(adam, adam_rate)}, labels
    )
