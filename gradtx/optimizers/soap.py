"""SOAP (Vyas and others, 2024): Adam in the eigenbases of Shampoo's two statistics.

Where a statistic is nearly singular, rounding would choose part of its eigenbasis, and Adam would
take full steps along that. So such a statistic is shifted by a multiple of the identity, which has
the same eigenvectors, and lets the power iteration keep the basis that it has where there are none.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import EPS, Hyperparam, betas, check_count
from gradtx.layout.selectors import Selector, as_it_is_now
from gradtx.optimizers.adam import scale_by_adam
from gradtx.transformation.chain import GradientTransformation, chain, factory
from gradtx.transforms.axes import Reading
from gradtx.transforms.masking import partition
from gradtx.transforms.matrices import Labels, Split
from gradtx.transforms.matrixwise import matrixwise
from gradtx.transforms.momentum import quotient
from gradtx.transforms.rules import checked
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate

_SINGULAR, _SHIFT = 1e-3, 1e-2  # Both are shares of the mean eigenvalue.
_NOISE = 1e-4  # A share of the gradient's RMS. What rotation leaves below it may be rounding.


def _soap(
    frequency: int, g: Tensor, mu: Tensor, nu: Tensor, left: Tensor, right: Tensor,
    q_left: Tensor, q_right: Tensor, *, b1: Tensor, b2: Tensor, eps: Tensor, count: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`mu` and `nu` are kept rotated. A side that is too long has empty matrices."""
    step, rate = count - 1, (1 - b2).to(g.dtype)
    left = left.lerp(g @ g.mH, rate) if len(left) else left
    right = right.lerp(g.mH @ g, rate) if len(right) else right
    if not step:  # The first gradient only gives the bases, in which it would be diagonal.
        return (
            torch.zeros_like(g),
            mu,
            nu,
            left,
            right,
            _first(left, q_left),
            _first(right, q_right),
        )
    g = _between(q_left.mH, g, q_right)
    mu, nu = mu.lerp(g, (1 - b1).to(g.dtype)), nu.lerp(g * g.conj(), rate)
    size = torch.maximum(nu.real, _NOISE**2 * nu.real.mean()).sqrt() + eps
    update = _between(q_left, quotient(mu, size), q_right.mH) * (
        (1 - b2**step).sqrt() / (1 - b1**step)
    )
    if step % frequency == 0:
        mu = _between(q_left, mu, q_right.mH)
        q_left, nu = _refreshed(left, q_left, nu)
        q_right, turned = _refreshed(right, q_right, nu.mT)
        mu, nu = _between(q_left.mH, mu, q_right), turned.mT
    return update, mu, nu, left, right, q_left, q_right


def _between(left: Tensor, x: Tensor, right: Tensor) -> Tensor:
    x = left @ x if len(left) else x
    return x @ right if len(right) else x


def _conditioned(statistic: Tensor) -> tuple[Tensor, Tensor]:
    """It with a mean eigenvalue of 1, shifted if it is nearly singular; and whether it is."""
    x = quotient(statistic, statistic.diagonal().real.mean())
    identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
    singular = torch.linalg.cholesky_ex(x.detach() - _SINGULAR * identity).info != 0
    return x + _SHIFT * identity * singular, singular


def _first(statistic: Tensor, empty: Tensor) -> Tensor:
    if not len(statistic):
        return empty
    x, singular = _conditioned(statistic)
    distinct = torch.arange(len(x), device=x.device).diag().to(x.dtype)  # `eigh` is safe on it.
    exact = torch.linalg.eigh(torch.where(singular, distinct, x)).eigenvectors.flip(1)
    return torch.where(singular, torch.linalg.qr(x).Q, exact)


def _refreshed(statistic: Tensor, basis: Tensor, nu: Tensor) -> tuple[Tensor, Tensor]:
    """One power iteration, with the columns, and so the rows of `nu`, in falling order."""
    if not len(statistic):
        return basis, nu
    x, singular = _conditioned(statistic)
    product = x @ basis
    # Among the many near ties of a singular one, rounding would choose the order.
    values = torch.where(singular, 0, (basis.conj() * product).real.sum(0))
    order = values.argsort(descending=True, stable=True)
    return torch.linalg.qr(product[:, order]).Q, nu[order]


def _square(axis: int, longest: int, matrix: Tensor) -> Tensor:
    n = matrix.shape[axis] if matrix.shape[axis] <= longest else 0
    return matrix.new_zeros(n, n)


@cache  # Equal rules share their programs.
def _rule(frequency: int, longest: int) -> tuple[Any, Any]:
    left, right = (partial(_square, axis, longest) for axis in range(2))
    starts = {"mu": 0.0, "nu": 0.0, "left": left, "right": right, "q_left": left, "q_right": right}
    return partial(_soap, frequency), starts


@factory
def soap(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.95,
    b2: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector | None = None,
    *,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10_000,
    layout: Reading = None,
    matrices: Selector | None = None,
    split: Split = None,
) -> GradientTransformation:
    """Adam in a slowly turning basis for each matrix, and plain Adam for all other leaves.

    With `P` and `Q` the eigenvectors of moving averages of `G G^T` and `G^T G`, a step is
    `P adam(P^T G Q) Q^T`. A matrix's first gradient only starts those, and does not move it.

    Args:
        precondition_frequency: The steps from one power iteration of the bases to the next.
        max_precond_dim: A longer side is not rotated. Each that is keeps two square matrices.

    >>> tx, w = gx.soap(0.1), torch.ones(2, 3)
    >>> state = tx.init(w)
    >>> for _ in range(40):
    ...     w, state = tx.step(w, state, w)
    >>> w.norm() < 1
    tensor(True)
    """
    every = check_count("soap: precondition_frequency", precondition_frequency)
    rule, starts = _rule(every, check_count("soap: max_precond_dim", max_precond_dim, 0))
    own = matrixwise(rule, starts, layout=layout, split=split, name="soap", b1=b1, b2=b2, eps=eps)
    own, adam = checked(own, betas(b1, b2) | EPS.on(eps=eps)), scale_by_adam(b1, b2, eps)
    return chain(
        partition({"matrices": own, "adam": adam}, Labels(layout, None, as_it_is_now(matrices))),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
