"""SOAP (Vyas and others, 2024): Adam in the eigenbases of Shampoo's two statistics.

Where a statistic is nearly singular, rounding would choose part of its eigenbasis, and Adam would
take full steps along that. So such a statistic is shifted by a multiple of the identity, which has
the same eigenvectors, and lets the power iteration keep the basis that it has where there are none.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import Hyperparam, check_count
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.triangles import towards_gram, triangle_size, unfolded
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.axes import Reading
from gradtx.transforms.declaring import declare
from gradtx.transforms.matrices import Split
from gradtx.transforms.matrix_partition import partition_matrices
from gradtx.transforms.matrixwise import matrixwise
from gradtx.transforms.momentum import quotient
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate

# Shares of the mean eigenvalue. The shift divides the rounding that reaches a basis. It is larger
# for the first, whose error would last, and which meets a second moment of a single gradient.
_SINGULAR, _SHIFT, _FIRST_SHIFT = 1e-3, 1e-2, 1e-1
_NOISE = 1e-4  # A share of the gradient's RMS. What rotation leaves below it may be rounding.


def _soap(
    g: Tensor, mu: Tensor, nu: Tensor, left: Tensor, right: Tensor, q_left: Tensor, q_right: Tensor,
    *, b1: Tensor, b2: Tensor, eps: Tensor, count: int, frequency: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """For a batch. The bases' rows are eigenvectors, and `mu` and `nu` are kept in them.

    A side that is too long has an empty statistic and basis.
    """
    step, rate = count - 1, (1 - b2).to(g.dtype)
    left = towards_gram(left, g, rate) if left.numel() else left
    right = towards_gram(right, g.mH, rate) if right.numel() else right
    if not step:  # The first gradient only gives the bases, in which it would be diagonal.
        bases = _first(left, q_left), _first(right, q_right)
        return torch.zeros_like(g), mu, nu, left, right, *bases
    g = _between(q_left, g, q_right.mH)
    mu, nu = mu.lerp(g, (1 - b1).to(g.dtype)), nu.lerp(g * g.conj(), rate)
    floor = (_NOISE**2 * nu.real.mean((1, 2), keepdim=True)).clamp_min(torch.finfo(g.dtype).tiny)
    size = nu.real.maximum(floor).sqrt() + eps.to(floor.dtype)
    debias = (1 - b2**step).sqrt() / (1 - b1**step)
    update = _between(q_left.mH, mu / size, q_right) * debias.to(floor.dtype)
    if step % frequency == 0:
        mu = _between(q_left.mH, mu, q_right)
        q_left, nu = _refreshed(left, q_left, nu)
        q_right, turned = _refreshed(right, q_right, nu.mT)
        mu, nu = _between(q_left, mu, q_right.mH), turned.mT
    return update, mu, nu, left, right, q_left, q_right


def _between(left: Tensor, x: Tensor, right: Tensor) -> Tensor:
    x = left.bmm(x) if left.numel() else x
    return x.bmm(right) if right.numel() else x


def _conditioned(statistic: Tensor, n: int, shift: float) -> tuple[Tensor, Tensor]:
    """As a matrix with a mean eigenvalue of 1, shifted if nearly singular; and whether it is."""
    x = unfolded(statistic, n)
    x = quotient(x, _diagonal(x).real.mean(1)[:, None, None])
    # With the border, rows are not a power of two apart, which would double Cholesky's time.
    lowered = torch.nn.functional.pad(x.detach(), (0, 1, 0, 1))
    _diagonal(lowered).sub_(_SINGULAR)[:, -1] = 1
    singular = torch.linalg.cholesky_ex(lowered, upper=True).info[:, None] != 0
    _diagonal(x).add_(singular * x.new_full((), shift))
    return x, singular


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, 1, 2)


def _first(statistic: Tensor, blank: Tensor) -> Tensor:
    if not statistic.numel():
        return blank
    x, singular = _conditioned(statistic, n := blank.shape[1], _FIRST_SHIFT)
    iterated, singular = torch.linalg.qr(x).Q, singular[:, None]
    # `eigh` is safe on distinct eigenvalues.
    x = torch.where(singular, torch.arange(n, device=x.device).to(x.dtype).diag(), x)
    return torch.where(singular, iterated, torch.linalg.eigh(x).eigenvectors.flip(2)).mH


def _refreshed(statistic: Tensor, basis: Tensor, nu: Tensor) -> tuple[Tensor, Tensor]:
    """One power iteration, with the eigenvectors, and so the rows of `nu`, in falling order."""
    if not statistic.numel():
        return basis, nu
    x, singular = _conditioned(statistic, basis.shape[1], _SHIFT)
    x = basis.bmm(x)  # One name for each in turn, so that the one before is freed.
    # Among the many near ties of a singular one, rounding would choose the order.
    values = torch.where(singular, 0, torch.linalg.vecdot(basis, x).real)
    each = torch.arange(len(x), device=x.device)[:, None]
    order = each, values.argsort(descending=True, stable=True)
    x = x[order]
    return torch.linalg.qr(x.mH).Q.mH, nu[order]


def _statistic(axis: int, longest: int, matrix: Tensor) -> Tensor:
    return matrix.new_zeros(triangle_size(len(_basis(axis, longest, matrix))))


def _basis(axis: int, longest: int, matrix: Tensor) -> Tensor:
    n = matrix.shape[axis] if matrix.shape[axis] <= longest else 0
    return matrix.new_zeros(n, n)


def _starts(longest: int) -> dict[str, Any]:
    left, right = (partial(_statistic, axis, longest) for axis in range(2))
    q_left, q_right = (partial(_basis, axis, longest) for axis in range(2))
    return {
        "mu": 0.0,
        "nu": 0.0,
        "left": left,
        "right": right,
        "q_left": q_left,
        "q_right": q_right,
    }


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
    starts = _starts(check_count("soap: max_precond_dim", max_precond_dim, 0))
    rule = partial(_soap, frequency=every)
    own = matrixwise(
        rule, starts, layout=layout, split=split, batched=True, name="soap", b1=b1, b2=b2, eps=eps
    )
    # Cutting huge elements as if they were cubed leaves room to add up a whole matrix of squares.
    own = declare(own, {"b1": "[0, 1)", "b2": "[0, 1)", "eps": "[0, inf)"}, power=3)
    return chain(
        partition_matrices(own, scale_by_adam(b1, b2, eps), matrices),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
