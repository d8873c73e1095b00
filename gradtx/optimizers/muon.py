"""Muon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import BELOW_ONE, EPS, FINITE, Hyperparam, check_number
from gradtx.core.stage import PerElement, Role
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.for_matrices import beside_adam
from gradtx.optimizers.newton_schulz import (
    STANDARD,
    Coefficients,
    Iteration,
    Preconditioning,
    iteration,
)
from gradtx.transformation.chain import GradientTransformation, chain, factory, of_stages
from gradtx.transforms.axes import Reading, check_layout
from gradtx.transforms.matrices import Split, checked_numbers, checked_split
from gradtx.transforms.matrixwise import Matrixwise
from gradtx.transforms.momentum import average, look_ahead
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights
from gradtx.transforms.storage import stored_as

Scaling = float | str | None  # An RMS to reach, "shape" for Muon's usual factor, or none.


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
    return rule_stage(
        "scale_by_muon",
        _momentum,
        BELOW_ONE.answering("momentum").on(beta=beta),
        {"mu": PerElement(least_bits=16)},  # Orthogonalising magnifies the noise of rounding.
        power=1,
        storage=stored_as("mu", mu_dtype=mu_dtype),
        nesterov=nesterov,
        bias_correction=bias_correction,
    )


def scaling_for(consistent_rms: float | None) -> Scaling:
    return (
        "shape"
        if consistent_rms is None
        else check_number("consistent_rms", consistent_rms, FINITE)
    )


def step_size(outputs: int, inputs: int, scaling: Scaling) -> float:
    if isinstance(scaling, str):
        return math.sqrt(max(1, outputs / inputs))
    return 1.0 if scaling is None else scaling * math.sqrt(max(inputs, outputs))


def _orthogonalize(
    g: Tensor, *, eps: Tensor, iteration: Iteration, scaling: Scaling, adaptive: bool
) -> Tensor:
    size = step_size(g.shape[0], g.shape[1], scaling)
    # The adaptive form has this result as a factor twice.
    size = math.sqrt(size) if adaptive else size
    x = iteration.orthogonalized(g, eps)
    return x if size == 1 else x * size


@dataclass(frozen=True, eq=False, repr=False)
class Orthogonalize(Matrixwise):
    """optax's `adaptive` takes one inner product over all the matrices of a leaf."""

    @property
    def settings(self) -> dict[str, Any]:
        own = super().settings
        steps, preconditioning, dtype, _ = own.pop("iteration")
        if (scaling := own.pop("scaling")) is not None:
            own["consistent_rms"] = None if scaling == "shape" else scaling
        return own | {"steps": steps, "preconditioning": preconditioning, "ns_dtype": dtype}

    def on_batch(self, survey: Any, batch: Any, leaves: Sequence[Tensor], *rest: Any) -> Any:
        (x,), state = super().on_batch(survey, batch, leaves, *rest)
        if self.options["adaptive"]:
            x = (leaves[0].conj() * x).sum(tuple(range(1, x.ndim)), keepdim=True) * x
        return [x], state


def orthogonalize(
    eps: Hyperparam, layout: Reading, numbers: Any, split: Split, **options: Any
) -> GradientTransformation:
    reading: Any = {"layout": check_layout("muon", layout), "split": checked_split("muon", split)}
    reading["dimension_numbers"] = checked_numbers(numbers)
    rule = "orthogonalize", Role.OPTIMIZER, _orthogonalize, EPS.on(eps=eps), options
    return of_stages(Orthogonalize(*rule, **reading))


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
    steps, numbers = (
        iteration(ns_coeffs, ns_steps, preconditioning, ns_dtype),
        weight_dimension_numbers,
    )
    return chain(
        muon_momentum(beta, mu_dtype, nesterov, bias_correction),
        orthogonalize(
            eps, layout, numbers, split, iteration=steps, scaling=None, adaptive=adaptive
        ),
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
    steps, numbers = (
        iteration(ns_coeffs, ns_steps, preconditioning, ns_dtype),
        muon_weight_dimension_numbers,
    )
    options = {"iteration": steps, "scaling": scaling_for(consistent_rms), "adaptive": adaptive}
    orthogonal = orthogonalize(eps, layout, numbers, split, **options)
    momentum = muon_momentum(beta, mu_dtype, nesterov, bias_correction)
    own = chain(momentum, orthogonal, add_decayed_weights(weight_decay, weight_decay_mask))
    adam = scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov)
    adam, rates = (
        chain(adam, add_decayed_weights(adam_weight_decay)),
        (learning_rate, adam_learning_rate),
    )
    return beside_adam(own, adam, rates, layout, matrices, checked_numbers(numbers))
