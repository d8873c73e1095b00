"""Polyak's step size."""

from dataclasses import dataclass
from typing import Any, Literal

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import BOUND, EPS, FINITE, Hyperparam
from gradtx.core.stage import Role, Stage, Values, hyperparam
from gradtx.core.value import minimum, where
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.scaling import scale_by_learning_rate

_VANISHED = 2.0**-52  # A squared norm up to this gives no step.


@dataclass(frozen=True, eq=False, repr=False)
class Polyak(Stage):
    factory, role, needs_value, whole = "scale_by_polyak", Role.OPTIMIZER, True, True
    hides = (Role.SPIKE,)

    f_min: Any = hyperparam(FINITE)
    max_learning_rate: Any = hyperparam(BOUND)
    eps: Any = hyperparam(EPS)
    only_descends: bool = False

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        gap, square = g.mean_value() - self.f_min, g.norm().square() + self.eps
        gap = gap.relu() if self.only_descends else gap
        idle = (square <= _VANISHED) | ~g.gate
        rate = minimum(where(idle, 0, gap) / where(idle, 1, square), self.max_learning_rate)
        return g.with_values(g.values * rate), state


@factory
def scale_by_polyak(
    f_min: Hyperparam = 0.0,
    max_learning_rate: Hyperparam = 1.0,
    eps: Hyperparam = 0.0,
    variant: Literal["sps", "sps+"] = "sps",
) -> GradientTransformation:
    """Multiply by `min((value - f_min) / (|g| ** 2 + eps), max_learning_rate)`.

    Pass the loss as `value=`. With the variant `"sps+"`, a loss below `f_min` gives no step.

    >>> tx, g = gx.scale_by_polyak(), torch.tensor([3.0, 4.0])
    >>> tx.update(g, tx.init(g), value=5.0)[0]
    tensor([0.6000, 0.8000])
    """
    if variant not in ("sps", "sps+"):
        raise ValueError(f'scale_by_polyak: variant must be "sps" or "sps+", not {variant!r}')
    return of_stages(Polyak(f_min, max_learning_rate, eps, variant == "sps+"))


@factory
def polyak_sgd(
    max_learning_rate: Hyperparam = 1.0,
    scaling: Hyperparam = 1.0,
    f_min: Hyperparam = 0.0,
    eps: Hyperparam = 0.0,
    variant: Literal["sps", "sps+"] = "sps",
) -> GradientTransformation:
    """SGD at the rate `scaling`, then `scale_by_polyak`.

    `u = -scaling * g * min((value - f_min) / (|g|**2 + eps), max_learning_rate)`.

    Args:
        scaling: The rate that Polyak's step multiplies.

    >>> tx, w = gx.polyak_sgd(), torch.tensor([2.0])
    >>> tx.step(2 * w, tx.init(w), w, value=w.square().sum())[0]
    tensor([1.])
    """
    return chain(
        scale_by_learning_rate(scaling), scale_by_polyak(f_min, max_learning_rate, eps, variant)
    )
