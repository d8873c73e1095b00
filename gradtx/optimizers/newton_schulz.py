"""Making each matrix of a batch orthogonal by Newton-Schulz iterations."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from gradtx.core.hyperparams import check_count
from gradtx.optimizers.triangles import HALVES, symmetric_product
from gradtx.transforms.momentum import quotient
from gradtx_kernels.norms import widest

Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]
Coefficients = TypeAliasType(
    "Coefficients",
    (Literal["standard", "dion", "polar_express"] | Sequence[float] | Sequence[Sequence[float]]),
)
STANDARD = (3.4445, -4.775, 2.0315)
_DION = (
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Polar Express (Amsel, Persson, Musco and Gower, 2025). Each row is the odd quintic that is nearest
# to 1 on what the rows before it have made of [0.001, 1], so any first few rows are the best few.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_FLOOR = 1e-8  # Under the root in "aol" and "schatten", whatever `eps` is, as in optax.


class Iteration(NamedTuple):
    """The steps that take singular values towards 1."""

    steps: tuple[tuple[float, ...], ...]
    preconditioning: str
    ns_dtype: torch.dtype | None
    # In half precision each step's input is divided by this. Polar Express would take a singular
    # value that rounding has pushed beyond its interval further out at every step.
    margin: float

    def orthogonalized(self, g: Tensor, eps: Tensor) -> Tensor:
        tall = g.shape[1] >= g.shape[2]
        x = self._prepared(g.mT if tall else g, eps).to(self._dtype_for(g))
        steps, s = list(self.steps), self.margin if x.dtype in HALVES else 1
        steps[:-1] = [(a / s, b / s**3, c / s**5) for a, b, c in steps[:-1]]
        # Rounding in the Gram matrix grows with each step on it, so it is soon made anew.
        wide = x.shape[2] >= 2 * x.shape[1]
        cuts = [0, *range(2, len(steps), 3)] if wide else range(len(steps))
        for start, end in zip(cuts, [*cuts[1:], len(steps)], strict=False):
            x = _times(_factor(_gram(x), steps[start:end]), x) if steps else x
        return (x.mT if tall else x).to(g.dtype)

    def _dtype_for(self, g: Tensor) -> torch.dtype:
        usual = torch.float16 if g.is_cuda and g.dtype == torch.float32 else g.dtype
        return g.dtype if g.is_complex() else self.ns_dtype or usual

    def _prepared(self, x: Tensor, eps: Tensor) -> Tensor:
        """With no singular value above 1."""
        real, wide = x.dtype.to_real(), torch.promote_types(x.dtype, widest(x.device))
        if self.preconditioning == "spectral":  # The SVD would raise for a NaN, on this rank alone.
            norm = torch.linalg.matrix_norm(x.where(x.isfinite(), 0), 2, keepdim=True)
            return quotient(x, (norm + eps).to(real))
        norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=wide)
        if self.preconditioning == "frobenius":
            return quotient(x, (norm + eps).to(real))
        if not self.steps:
            return x
        x = quotient(x, norm.to(real))  # So that its Gram matrix cannot overflow.
        ord, dims = (1, 2) if self.preconditioning == "aol" else (2, (1, 2))
        size = torch.linalg.vector_norm(_gram(x), ord, dims, keepdim=True)
        floor = _FLOOR / norm.square().clamp(min=torch.finfo(norm.dtype).tiny)
        floor = floor.to(real).clamp(min=torch.finfo(real).tiny)
        return x * size.maximum(floor).rsqrt()


def _factor(gram: Tensor, steps: Sequence[Sequence[float]]) -> Tensor:
    """What these steps together multiply a matrix by. Its Gram matrix is all that they need.

    All the products are polynomials in that, and so symmetric.
    """
    total = gram
    for i, (a, b, c) in enumerate(steps):
        factor = _plus_identity(symmetric_product(gram, _plus_identity(c * gram, b)), a)
        total = symmetric_product(factor, total) if i else factor
        if i + 1 < len(steps):
            gram = symmetric_product(symmetric_product(factor, gram), factor)
    return total


def _plus_identity(fresh: Tensor, times: float) -> Tensor:
    fresh.diagonal(0, 1, 2).add_(times)
    return fresh


def _gram(x: Tensor) -> Tensor:
    return symmetric_product(x, x.mH)


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """The product in the memory order of `x`, since transposing is slow."""
    return factor.bmm(x) if x.stride(2) == 1 else x.mT.bmm(factor.mT).mT


def iteration(coeffs: Coefficients, count: int, preconditioning: str, dtype: Any) -> Iteration:
    """From Muon's arguments."""
    if preconditioning not in (known := get_args(Preconditioning)):
        raise ValueError(f"preconditioning must be in {known}, not {preconditioning!r}")
    if dtype not in (None, *HALVES, torch.float32, torch.float64):
        raise ValueError(f"ns_dtype must be one of torch's floating-point dtypes, not {dtype!r}")
    count, name = check_count("ns_steps", count, 0), coeffs if isinstance(coeffs, str) else None
    if name == "polar_express" and not 1 <= count <= len(_POLAR_EXPRESS):
        raise ValueError(f'"polar_express" has from 1 to 8 steps, not ns_steps={count}')
    named = {"standard": STANDARD, "dion": _DION, "polar_express": _POLAR_EXPRESS[:count]}
    steps = np.asarray(coeffs if name is None else named.get(name, ()))
    if steps.ndim not in (1, 2) or steps.shape[-1] != 3 or steps.size > 3 * max(count, 1):
        raise ValueError(
            'ns_coeffs must be three numbers, at most ns_steps rows of three, "standard", '
            f'"polar_express", or "dion" with its five rows, not {coeffs!r}'
        )
    rows = [steps.tolist()] * count if steps.ndim == 1 else steps.tolist()
    margin = 1.02 if name == "polar_express" else 1.0
    return Iteration(tuple(map(tuple, rows)), preconditioning, dtype, margin)
