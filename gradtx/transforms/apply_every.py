"""`apply_every`."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import check_count
from gradtx.core.stage import Count, PerElement, Role
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.rules import rule_stage


def _every(g: Tensor, held: Tensor, total: Tensor, *, k: int) -> tuple[Tensor, Tensor, Tensor]:
    total, due = torch.where(held == 0, g, total + g), held + 1 == k
    return torch.where(due, total, 0), torch.where(due, 0, held + 1), total


@factory
def apply_every(k: int = 1) -> GradientTransformation:
    """Pass on the sum of the last `k` updates on every `k`-th call, and zeros in between.

    Later stages run on those zeros. To accumulate gradients, use `accumulate`.

    Args:
        k: The calls from one result to the next.

    >>> tx, w = gx.apply_every(2), torch.ones(2)
    >>> state = tx.init(w)
    >>> for _ in range(2):
    ...     u, state = tx.update(torch.tensor([3.0, -4.0]), state, w)
    >>> u
    tensor([ 6., -8.])
    """
    slots = {"count": Count(), "grad_acc": PerElement(least_bits=32)}
    k = check_count("apply_every: k", k)
    return rule_stage("apply_every", _every, {}, slots, role=Role.OTHER, holds_back=True, k=k)
