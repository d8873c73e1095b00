"""NorMuon (Li, Liu, Liang, Chen and Zhao, 2025)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import Hyperparam
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.muon import beside_adam, checked_rms, muon_momentum, step_size
from gradtx.optimizers.newton_schulz import (
    STANDARD,
    Coefficients,
    Iteration,
    Preconditioning,
    iteration,
)
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.axes import Reading
from gradtx.transforms.declaring import declare
from gradtx.transforms.matrices import Split
from gradtx.transforms.matrixwise import matrixwise
from gradtx.transforms.momentum import average, quotient
from gradtx.transforms.scaling import add_decayed_weights


def _normuon(
    g: Tensor, variance: Tensor, *, beta2: Tensor, eps: Tensor,
    consistent_rms: float | None, adaptive: bool, **how: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = Iteration(**how).orthogonalized(g, eps)
    squares = torch.linalg.vector_norm(x, dim=2, keepdim=True).square()
    variance = average(variance.real, squares / x.shape[2], beta2.to(squares.dtype))
    rows = quotient(1, variance.sqrt() + eps.to(squares.dtype))
    # The norm after dividing follows from the rows' norms, with no pass over the matrix.
    kept = quotient(_total(squares), _total(squares * rows.square())).sqrt()
    fit = _total(g.conj() * x) if adaptive else 1
    size = step_size(g.shape[1], g.shape[2], consistent_rms) * fit
    return x * (rows * kept * size), variance


def _total(matrices: Tensor) -> Tensor:
    return matrices.sum((1, 2), keepdim=True)


def _by_neuron(matrix: Tensor) -> Tensor:
    return matrix.new_zeros(len(matrix), 1)


@factory
def normuon(
    learning_rate: Hyperparam,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int = 5,
    beta: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector | None = None,
    mu_dtype: Any = None,
    *,
    beta2: Hyperparam = 0.95,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: Hyperparam = 0.9,
    adam_b2: Hyperparam = 0.999,
    adam_eps_root: Hyperparam = 0.0,
    adam_weight_decay: Hyperparam = 0.0,
    adam_learning_rate: Hyperparam | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
    layout: Reading = None,
    matrices: Selector | None = None,
    ns_dtype: torch.dtype | None = None,
    split: Split = None,
    bias_correction: bool = True,
) -> GradientTransformation:
    """Muon with a running variance for each neuron, and AdamW for all other leaves.

    Of Muon's orthogonal `O`, `v = beta2 * v + (1 - beta2) * mean(O**2)` along each row. The step
    is `O / (sqrt(v) + eps)`, scaled back to the norm of `O`, and then as `muon` scales it.

    Args:
        beta2: The decay of that variance.

    >>> tx, w = gx.normuon(0.1, layout="torch"), torch.zeros(3, 2)
    >>> w, _ = tx.step(torch.tensor([[9.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), tx.init(w), w)
    >>> w.norm(dim=1).std() < 1e-6
    tensor(True)
    """
    how = iteration(ns_coeffs, ns_steps, preconditioning, ns_dtype)._asdict()
    rms = checked_rms(consistent_rms)
    rule = partial(_normuon, **how, consistent_rms=rms, adaptive=bool(adaptive))
    momentum = muon_momentum(beta, mu_dtype, nesterov, bias_correction)
    orthogonal = matrixwise(
        rule, {"variance": _by_neuron}, name="normuon", batched=True, beta2=beta2, eps=eps,
        layout=layout, split=split, dimension_numbers=muon_weight_dimension_numbers,
    )  # fmt: skip
    orthogonal = declare(orthogonal, {"beta2": "[0, 1)", "eps": "[0, inf)"})
    own = chain(momentum, orthogonal, add_decayed_weights(weight_decay, weight_decay_mask))
    adam = scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov)
    adam = chain(adam, add_decayed_weights(adam_weight_decay))
    return beside_adam(own, adam, learning_rate, adam_learning_rate, matrices)
