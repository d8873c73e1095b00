"""Muon."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import BELOW_ONE, EPS, FINITE, Hyperparam, check_count, check_number
from gradtx.core.stage import PerElement, Role, Setup, Slot, Stage, Values
from gradtx.layout.layout import Leaf
from gradtx.layout.selectors import Selector, as_it_is_now
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.newton_schulz import PRECONDITIONINGS, Orthogonalize, orthogonalize
from gradtx.transformation.chain import GradientTransformation, chain, factory, of_stages
from gradtx.transforms.axes import check_layout
from gradtx.transforms.masking import partition
from gradtx.transforms.matrices import Labels, checked_numbers, refuse_embeddings, stacks
from gradtx.transforms.momentum import average, look_ahead
from gradtx.transforms.rules import rule_stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import stored_as

Coefficients = str | Sequence[float] | Sequence[Sequence[float]]
_STANDARD = (3.4445, -4.775, 2.0315)
_NAMED: dict[str, Any] = {
    "standard": _STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def _momentum(
    g: Tensor, mu: Tensor, *, beta: Tensor, count: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    mu = average(mu, g, beta)
    return look_ahead(g, mu, beta, count, nesterov), mu


@dataclass(frozen=True, eq=False, repr=False)
class ScaleByShape(Stage):
    factory, role = "scale_by_shape", Role.OPTIMIZER

    consistent_rms: float | None
    layout: str | None
    dimension_numbers: Any
    selected: bool  # The caller has said which leaves are matrices.

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if not self.selected:
            leaves = [leaf for group in setup.groups.values() for leaf in group.leaves]
            refuse_embeddings(setup.layout, leaves, self.dimension_numbers)
        return {}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        shapes = stacks(ctx.layout, ctx.leaves, self.layout, self.dimension_numbers)

        def factor(leaf: Leaf) -> float:
            inputs, outputs = shapes[leaf.number].fans
            if self.consistent_rms is None:
                return math.sqrt(max(1, outputs / (inputs or 1)))
            return math.sqrt(max(inputs, outputs)) * self.consistent_rms

        return g.with_values(g.values * ctx.per_leaf(factor)), state


def _steps(ns_coeffs: Coefficients, ns_steps: int) -> list[list[float]]:
    steps = np.asarray(_NAMED.get(ns_coeffs, ()) if isinstance(ns_coeffs, str) else ns_coeffs)
    if steps.ndim not in (1, 2) or steps.shape[-1] != 3 or steps.size > 3 * max(ns_steps, 1):
        raise ValueError(
            'ns_coeffs must be three numbers, at most ns_steps rows of three, "standard", or '
            f'"dion" with its five rows, not {ns_coeffs!r}'
        )
    return [steps.tolist()] * ns_steps if steps.ndim == 1 else steps.tolist()


@factory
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
    weight_dimension_numbers: Any = None,
    layout: str | None = None,
) -> GradientTransformation:
    """Momentum, made orthogonal by Newton-Schulz iterations. For matrices only.

    Each of `ns_steps` iterations is `x = a x + (b A + c A A) x`, with `A = x x^T`. `ns_coeffs` is
    `(a, b, c)`, a row of them for each iteration, `"standard"` or `"dion"`. Before the first,
    `preconditioning` divides `x` by its `"frobenius"` or `"spectral"` norm, by its `"schatten"`
    4-norm, or (`"aol"`) each row by the root of that row's 1-norm in `A`. `adaptive` multiplies
    the result by its inner product with the momentum. The last two arguments are as in `muon`.
    """
    if preconditioning not in PRECONDITIONINGS:
        raise ValueError(f"preconditioning must be in {PRECONDITIONINGS}, not {preconditioning!r}")
    steps = _steps(ns_coeffs, check_count("ns_steps", ns_steps, 0))
    options = {"steps": steps, "adaptive": adaptive, "preconditioning": preconditioning}
    reading = {
        "layout": check_layout("muon", layout),
        "dimension_numbers": checked_numbers(weight_dimension_numbers),
    }
    orthogonal = Orthogonalize(
        "orthogonalize", Role.OPTIMIZER, orthogonalize, EPS.on(eps=eps), options, **reading
    )
    return chain(
        rule_stage(
            "scale_by_muon",
            _momentum,
            BELOW_ONE.answering("momentum").on(beta=beta),
            {"mu": PerElement(least_bits=16)},  # Orthogonalising magnifies the noise of rounding.
            storage=stored_as("mu", mu_dtype=mu_dtype),
            nesterov=nesterov,
        ),
        of_stages(orthogonal),
    )


@factory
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
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
    layout: str | None = None,
    matrices: Selector | None = None,
) -> GradientTransformation:
    """`scale_by_muon` for matrices, and AdamW for all other leaves.

    A step is scaled by `sqrt(max(1, out / in))`, or by `consistent_rms * sqrt(max(in, out))`.

    Args:
        layout: `"torch"` reads a weight as (out, in, ...), so a convolution's kernel is a matrix
            too. `"optax"` reads a matrix as (in, out), and gives kernels to AdamW. By default
            the parameters of a `gx.Optimizer` and leaves named `weight` are torch's, and others
            optax's.
        matrices: A selector of the leaves that Muon may take, which as a rule leaves out
            embeddings and the head. Vectors go to AdamW in any case. A `gx.Optimizer` needs it if
            its module has an embedding.
        muon_weight_dimension_numbers: A tree of `MuonDimensionNumbers`, a dict from globs to them,
            or a function from the parameters to either. `None` gives a leaf to AdamW, and one
            without an entry follows `layout`.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 8))
    >>> state = gx.muon(0.02, matrices="1.*").init(gx.params(model))
    >>> [key for key in gx.state_dict(state) if key.startswith("scale_by_muon/mu")]
    ['scale_by_muon/mu/1.weight']
    """
    if consistent_rms is not None:
        consistent_rms = check_number("muon: consistent_rms", consistent_rms, FINITE)
    numbers = checked_numbers(muon_weight_dimension_numbers)
    orthogonal = chain(
        scale_by_muon(
            *(ns_coeffs, ns_steps, beta, eps, mu_dtype),
            nesterov=nesterov,
            adaptive=adaptive,
            preconditioning=preconditioning,
            weight_dimension_numbers=muon_weight_dimension_numbers,
            layout=layout,
        ),
        of_stages(ScaleByShape(consistent_rms, layout, numbers, matrices is not None)),
        add_decayed_weights(weight_decay, weight_decay_mask),
    )
    others = chain(
        scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov),
        add_decayed_weights(adam_weight_decay),
    )
    rate = scale_by_learning_rate(learning_rate)
    labels = Labels(layout, numbers, as_it_is_now(matrices))
    if adam_learning_rate is None:  # One rate, which set_hyperparams and schedulers can move.
        return chain(partition({"muon": orthogonal, "adam": others}, labels), rate)
    others = chain(others, scale_by_learning_rate(adam_learning_rate))
    return partition({"muon": chain(orthogonal, rate), "adam": others}, labels)
