"""Muon."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.hyperparams import BELOW_ONE, NON_NEGATIVE, Hyperparam, check_count
from gradtx.core.value import Value
from gradtx.internals import NAMESPACE
from gradtx.layout.paths import Tree
from gradtx.layout.selectors import Selector
from gradtx.optimizers.adam import scale_by_adam
from gradtx.transformation.chain import GradientTransformation, chain
from gradtx.transforms.leafwise import leafwise
from gradtx.transforms.masking import partition
from gradtx.transforms.momentum import average, look_ahead, quotient, require_float32
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx_kernels.statistics import statistics

Coefficients = Sequence[float] | Sequence[Sequence[float]]
_STANDARD = (3.4445, -4.775, 2.0315)


def _momentum(
    g: Tensor, mu: Tensor, *, beta: Tensor, count: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    mu = average(mu, g, beta)
    return look_ahead(g, mu, beta, count, nesterov), mu


def _matrix_only(shape: Sequence[int]) -> None:
    if len(shape) != 2:
        raise ValueError(f"its shape {shape} is not a matrix; mask it out, as muon does")


def _orthogonalize(g: Tensor, *, eps: Tensor, steps: list[list[float]], adaptive: bool) -> Tensor:
    tall = g.shape[0] > g.shape[1]
    x = quotient(g.mT if tall else g, (statistics([g])[0, 0] + eps).to(g.dtype))
    for a, b, c in steps:  # Newton-Schulz: each takes the singular values towards 1.
        gram = x @ x.mH
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.mT if tall else x
    return (g.conj() * x).sum() * x if adaptive else x


def _widen(g: Value, *, consistent_rms: float | None, ctx: Context) -> Value:
    if consistent_rms is None:
        return g * ctx.per_leaf(
            lambda leaf: math.sqrt(max(1, leaf.whole[1] / (leaf.whole[0] or 1)))
        )
    return g * ctx.per_leaf(lambda leaf: math.sqrt(max(leaf.whole)) * consistent_rms)


def scale_by_muon(
    ns_coeffs: Coefficients = _STANDARD,
    ns_steps: int = 5,
    beta: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: None = None,
) -> GradientTransformation:
    """Momentum, made orthogonal by `ns_steps` Newton-Schulz iterations. For matrices only.

    `ns_coeffs` is three numbers, or three for each iteration.
    """
    require_float32("mu_dtype", mu_dtype)
    if preconditioning != "frobenius" or weight_dimension_numbers is not None:
        raise ValueError(
            'muon supports only preconditioning="frobenius", and no weight_dimension_numbers; '
            "leave them out"
        )
    steps, ns_steps = np.asarray(ns_coeffs), check_count("ns_steps", ns_steps, 0)
    if steps.ndim not in (1, 2) or steps.shape[-1] != 3 or steps.size > 3 * max(ns_steps, 1):
        raise ValueError(
            f"ns_coeffs must be three numbers, or at most ns_steps rows of three, not {ns_coeffs!r}"
        )
    rows = [steps.tolist()] * ns_steps if steps.ndim == 1 else steps.tolist()
    hyper = {"eps": (eps, NON_NEGATIVE)}
    return chain(
        rule_stage(
            "scale_by_muon", _momentum, {"beta": (beta, BELOW_ONE)}, {"mu": 0.0}, nesterov=nesterov
        ),
        leafwise(
            "orthogonalize",
            _orthogonalize,
            hyper,
            admit=_matrix_only,
            steps=rows,
            adaptive=adaptive,
        ),
    )


def _labels(params: Tree) -> Tree:
    return optree.tree_map(lambda p: "muon" if p.ndim == 2 else "adam", params, namespace=NAMESPACE)


def muon(
    learning_rate: Hyperparam,
    ns_coeffs: Coefficients = _STANDARD,
    ns_steps: int = 5,
    beta: Hyperparam = 0.95,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam = 0.0,
    weight_decay_mask: Selector | None = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Hyperparam = 0.9,
    adam_b2: Hyperparam = 0.999,
    adam_eps_root: Hyperparam = 0.0,
    adam_weight_decay: Hyperparam = 0.0,
    adam_learning_rate: Hyperparam | None = None,
    muon_weight_dimension_numbers: None = None,
    consistent_rms: float | None = None,
) -> GradientTransformation:
    """Orthogonalised momentum for matrices, and AdamW for all other leaves.

    As in optax a matrix is read as (in, out), and its step is scaled by `sqrt(max(1, out / in))`.
    With `consistent_rms` the scale is `consistent_rms * sqrt(max(in, out))`, for either layout.
    """
    matrices = chain(
        scale_by_muon(
            *(ns_coeffs, ns_steps, beta, eps, mu_dtype),
            nesterov=nesterov,
            adaptive=adaptive,
            preconditioning=preconditioning,
            weight_dimension_numbers=muon_weight_dimension_numbers,
        ),
        rule_stage("scale_by_shape", _widen, {}, consistent_rms=consistent_rms),
        add_decayed_weights(weight_decay, weight_decay_mask),
    )
    others = chain(
        scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov),
        add_decayed_weights(adam_weight_decay),
    )
    rate = scale_by_learning_rate(learning_rate)
    if adam_learning_rate is None:  # One rate, which set_hyperparams and schedulers can move.
        return chain(partition({"muon": matrices, "adam": others}, _labels), rate)
    others = chain(others, scale_by_learning_rate(adam_learning_rate))
    return partition({"muon": chain(matrices, rate), "adam": others}, _labels)
