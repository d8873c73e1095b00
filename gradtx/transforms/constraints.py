"""Keeping NaNs out of updates, and parameters from going negative."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.stage import PerLeaf, Setup, Slot, Stage, Values
from gradtx.core.value import where
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.rules import rule_stage


class ZeroNans(Stage):
    factory = "zero_nans"

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {"found_nan": PerLeaf(0, torch.bool)}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        x, found = g.values, g.statistics(g.ord).nans > 0
        return g.with_values(where(x == x, x, 0)), {"found_nan": found}


@factory
def zero_nans() -> GradientTransformation:
    """Replace each NaN by 0, and note in `found_nan` which leaves had one. An inf stays.

    It hides NaNs from a later `check_finite`, which would skip the whole step.

    >>> tx = gx.zero_nans()
    >>> tx.update(torch.tensor([torch.nan, 2.0]), tx.init(torch.zeros(2)))[0]
    tensor([0., 2.])
    """
    return of_stages(ZeroNans())


def _nonnegative(g: Tensor, *, param: Tensor) -> Tensor:
    return torch.where(param + g < 0, -param, g)


@factory
def keep_params_nonnegative() -> GradientTransformation:
    """Shorten each update that would take its parameter below 0. Put it last in the chain.

    >>> tx, w = gx.keep_params_nonnegative(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 3., -1.])
    """
    return rule_stage("keep_params_nonnegative", _nonnegative, {})
