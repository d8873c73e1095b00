"""Making a matrix orthogonal by Newton-Schulz iterations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.transforms.matrixwise import Matrixwise
from gradtx.transforms.momentum import quotient
from gradtx_kernels.norms import widest

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
_FLOOR = 1e-8  # Under the root in "aol" and "schatten", whatever `eps` is, as in optax.


def _gram(x: Tensor) -> Tensor:
    """`x x^H`. It is symmetric, so a quarter of a large one is copied and not computed."""
    if (half := len(x) // 2) < 256:
        return x @ x.mH
    top, low = x[:half] @ x.mH, x[half:]
    return torch.cat([top, torch.cat([top[:, half:].mH, low @ low.mH], 1)])


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """The product in the memory order of `x`, since transposing is slow."""
    return factor @ x if x.stride(1) == 1 else (x.mT @ factor.mT).mT


def orthogonalize(
    g: Tensor, *, eps: Tensor, steps: Sequence[Sequence[float]], preconditioning: str, **_: Any
) -> Tensor:
    """Take the singular values of an (out, in) matrix towards 1."""
    tall, real = g.shape[0] >= g.shape[1], g.dtype.to_real()
    x, by_gram = g.mT if tall else g, preconditioning in ("aol", "schatten")
    if preconditioning == "spectral":  # The SVD would raise for a NaN, on this rank alone.
        norm = torch.linalg.matrix_norm(x.nan_to_num(), 2)
    else:
        norm = torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, widest(x.device)))
    if steps or not by_gram:  # Those two do not need it, but their Gram matrices could overflow.
        x = quotient(x, (norm if by_gram else norm + eps).to(real))
    identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
    for i, (a, b, c) in enumerate(steps):
        gram = _gram(x)
        if by_gram and i == 0:
            ord, dims = (1, 1) if preconditioning == "aol" else (2, (0, 1))
            size = torch.linalg.vector_norm(gram, ord, dims, keepdim=True)
            floor = (_FLOOR / norm.square()).to(real).clamp(min=torch.finfo(real).tiny)
            scale = size.maximum(floor).rsqrt()
            x, gram = x * scale, gram * scale * scale.mT
        x = _times((gram @ gram).mul_(c).add_(gram, alpha=b).add_(identity, alpha=a), x)
    return x.mT if tall else x


@dataclass(frozen=True, eq=False, repr=False)
class Orthogonalize(Matrixwise):
    """optax's `adaptive` takes one inner product over all the matrices of a leaf."""

    def on_batch(self, survey: Any, batch: Any, leaves: Sequence[Tensor], *rest: Any) -> Any:
        (x,), state = super().on_batch(survey, batch, leaves, *rest)
        if self.options["adaptive"]:
            x = (leaves[0].conj() * x).sum(tuple(range(1, x.ndim)), keepdim=True) * x
        return [x], state
