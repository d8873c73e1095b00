"""`apply_every`."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Count, PerElement, Role
from gradtx.transformation.chain import GradientTransformation, factory
from gradtx.transforms.rules import rule_stage


def _every(g: Tensor, held: Tensor, total: Tensor, *, k: int) -> tuple[Tensor, Tensor, Tensor]:
    total, due = torch.where(held == 0, g, total + g), held + 1 == k
    return torch.where(due, total, 0), torch.where(due, 0, held + 1), total


@factory
def apply_every(k: int = 1) -> GradientTransformation:
    """Pass on the sum of the last `k` updates on every `k`-th call, and zeros in between.

    Later stages run on those zeros. To accumulate gradients, use `accumulate`.
    """
    slots = {"count": Count(), "grad_acc": PerElement(least_bits=32)}
    return rule_stage(
        "apply_every", _every, {}, slots, role=Role.OTHER, k=check_count("apply_every: k", k)
    )
