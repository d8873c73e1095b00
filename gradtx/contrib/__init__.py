"""Optimizers and wrappers that optax keeps in its `contrib`."""

from typing import TYPE_CHECKING, NoReturn

from gradtx.contrib.ademamix import ademamix, scale_by_ademamix
from gradtx.contrib.adopt import adopt, scale_by_adopt
from gradtx.contrib.normalize import normalize
from gradtx.contrib.plateau import reduce_on_plateau
from gradtx.contrib.privacy import differentially_private_aggregate, dpsgd
from gradtx.contrib.prodigy import prodigy
from gradtx.contrib.sam import sam
from gradtx.contrib.schedule_free import (
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)
from gradtx.manual.left_out import missing
from gradtx.optimizers.muon import muon, scale_by_muon
from gradtx.transforms.matrices import MuonDimensionNumbers

__all__ = [
    "MuonDimensionNumbers",
    "ademamix",
    "adopt",
    "differentially_private_aggregate",
    "dpsgd",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_muon",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
]

if not TYPE_CHECKING:  # A type checker should still refuse these names.

    def __getattr__(name: str) -> NoReturn:
        raise missing(__name__, name, __all__)
