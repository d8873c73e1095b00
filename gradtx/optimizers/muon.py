"""Muon."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from gradtx.core.hyperparams import FINITE, Hyperparam, check_number
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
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
from gradtx.transforms.elementwise import elementwise
from gradtx.transforms.matrices import Split
from gradtx.transforms.matrix_partition import partition_matrices
from gradtx.transforms.matrixwise import matrixwise
from gradtx.transforms.momentum import average, look_ahead
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import is_narrow, store_moments

Scaling = float | Literal["unscaled"] | None  # An RMS to reach, or None for Muon's usual factor.


def _momentum(
    g: Tensor, mu: Tensor, *, beta: Tensor, count: Tensor, nesterov: bool, bias_correction: bool
) -> tuple[Tensor, Tensor]:
    mu = average(mu, g, beta)
    if bias_correction:
        return look_ahead(g, mu, beta, count, nesterov), mu
    return average(mu, g, beta) if nesterov else mu, mu


def muon_momentum(
    beta: Hyperparam, mu_dtype: Any, nesterov: bool, bias_correction: bool
) -> GradientTransformation:
    rule = partial(_momentum, nesterov=bool(nesterov), bias_correction=bool(bias_correction))
    own = elementwise(rule, ["mu"], name="scale_by_muon", beta=beta)
    # Orthogonalising would magnify the noise of rounding to 8 bits.
    own = declare(own, {"beta": "[0, 1)"}, keys={"beta": "momentum"}, power=1, least_bits=16)
    return store_moments(own, 16) if is_narrow(mu_dtype=mu_dtype) else own


def checked_rms(rms: float | None) -> float | None:
    return None if rms is None else check_number("consistent_rms", rms, FINITE)


def step_size(outputs: int, inputs: int, rms: Scaling) -> float:
    if rms is None:
        return math.sqrt(max(1, outputs / inputs))
    return 1.0 if rms == "unscaled" else rms * math.sqrt(max(inputs, outputs))


def _orthogonalize(
    g: Tensor, *, eps: Tensor, consistent_rms: Scaling, adaptive: bool, **how: Any
) -> Tensor:
    size = step_size(g.shape[1], g.shape[2], consistent_rms)
    # The adaptive form has this result as a factor twice.
    size = math.sqrt(size) if adaptive else size
    x = Iteration(**how).orthogonalized(g, eps)
    return x if size == 1 else x * size


def _adapted(g: Tensor, x: Tensor) -> Tensor:
    """optax's `adaptive` takes one inner product over all the matrices of a leaf."""
    return (g.conj() * x).sum() * x


def orthogonalize(
    how: Iteration, eps: Hyperparam, rms: Scaling, adaptive: bool, **reading: Any
) -> GradientTransformation:
    rule = partial(_orthogonalize, **how._asdict(), consistent_rms=rms, adaptive=bool(adaptive))
    per_leaf = _adapted if adaptive else None
    own = matrixwise(
        rule, name="orthogonalize", per_leaf=per_leaf, batched=True, eps=eps, **reading
    )
    return declare(own, {"eps": "[0, inf)"})


def beside_adam(
    own: GradientTransformation,
    adam: GradientTransformation,
    rate: Hyperparam,
    adam_rate: Hyperparam | None,
    matrices: Selector | None,
) -> GradientTransformation:
    split = partial(partition_matrices, matrices=matrices, embeddings=False)
    if adam_rate is None:  # One rate, which set_hyperparams and schedulers can move.
        return chain(split(own, adam), scale_by_learning_rate(rate))
    return split(
        chain(own, scale_by_learning_rate(rate)), chain(adam, scale_by_learning_rate(adam_rate))
    )


@factory
def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int = 5,
    beta: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Any = None,
    layout: Reading = None,
    ns_dtype: torch.dtype | None = None,
    split: Split = None,
    bias_correction: bool = True,
) -> GradientTransformation:
    """Momentum, made orthogonal by Newton-Schulz iterations. For matrices only.

    Each iteration is `x = a x + (b A + c A A) x`, with `A = x x^T`.

    Args:
        weight_dimension_numbers: As `muon`'s `muon_weight_dimension_numbers`.

    >>> tx, g = gx.scale_by_muon("polar_express", 8), torch.tensor([[3.0, 0.0], [0.0, 0.5]])
    >>> tx.update(g, tx.init(g))[0].diag().round(decimals=3)
    tensor([1., 1.])
    """
    how = iteration(ns_coeffs, ns_steps, preconditioning, ns_dtype)
    reading = {"layout": layout, "split": split, "dimension_numbers": weight_dimension_numbers}
    return chain(
        muon_momentum(beta, mu_dtype, nesterov, bias_correction),
        orthogonalize(how, eps, "unscaled", adaptive, **reading),
    )


@factory
def muon(
    learning_rate: Hyperparam,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int = 5,
    beta: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector | None = None,
    mu_dtype: Any = None,
    *,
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
    """`scale_by_muon` for matrices, and AdamW for all other leaves.

    A step is scaled by `sqrt(max(1, out / in))`, or by `consistent_rms * sqrt(max(in, out))`.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 8))
    >>> state = gx.muon(0.02, matrices="1.*").init(gx.params(model))
    >>> [key for key in gx.state_dict(state) if key.startswith("scale_by_muon/mu")]
    ['scale_by_muon/mu/1.weight']
    """
    how = iteration(ns_coeffs, ns_steps, preconditioning, ns_dtype)
    reading = {"layout": layout, "split": split, "dimension_numbers": muon_weight_dimension_numbers}
    momentum = muon_momentum(beta, mu_dtype, nesterov, bias_correction)
    orthogonal = orthogonalize(how, eps, checked_rms(consistent_rms), adaptive, **reading)
    own = chain(momentum, orthogonal, add_decayed_weights(weight_decay, weight_decay_mask))
    adam = scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov)
    adam = chain(adam, add_decayed_weights(adam_weight_decay))
    return beside_adam(own, adam, learning_rate, adam_learning_rate, matrices)
