"""Gradient noise."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import FINITE, NON_NEGATIVE, WHOLE, Hyperparam, Limit
from gradtx.core.random import check_seed, normal
from gradtx.core.stage import Count, Role, Setup, Slot, Stage, Values, hyperparam
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class Keyed(Stage):
    """A stage that draws noise from a fixed `seed` and the settable hyperparameter `key`."""

    role = Role.OPTIMIZER

    seed: int = field(kw_only=True)
    member: Any = field(default=0, kw_only=True)

    @property
    def hyperparams(self) -> dict[str, tuple[Hyperparam, Limit]]:
        return super().hyperparams | WHOLE.on(key=self.member)

    @property
    def settings(self) -> dict[str, Any]:
        return {"key": self.seed}

    def bound(self, values: Mapping[str, Any]) -> Stage:
        return super().bound({"member" if name == "key" else name: x for name, x in values.items()})

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        return {"count": Count()}


@dataclass(frozen=True, eq=False, repr=False)
class AddNoise(Keyed):
    factory = "add_noise"

    eta: Any = hyperparam(NON_NEGATIVE)
    gamma: Any = hyperparam(FINITE)

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        count = state["count"] + 1
        noise = (self.eta / count**self.gamma).sqrt() * normal(ctx, self.seed, self.member, count)
        return g.with_values(g.values + noise), {"count": count}


def key_or_seed(factory: str, key: int | None, seed: int | None) -> int:
    if key is not None and seed is not None:
        raise ValueError(f"{factory}: pass key or seed, not both")
    return check_seed(f"{factory}: key", next((x for x in (key, seed) if x is not None), 0))


@factory
def add_noise(
    eta: Hyperparam, gamma: Hyperparam, key: int | None = None, *, seed: int | None = None
) -> GradientTransformation:
    """Add normal noise with the variance `eta / count**gamma`, where `count` starts at 1.

    The noise is a function of `key`, the count, the stage's name, the leaf's path and the
    element, so it is the same on every rank and for any sharding. It is not optax's sequence.
    `set_hyperparams(state, key=n)` mixes n into the key, for a member of a sweep.

    >>> tx, w = gx.add_noise(4.0, 0.0, key=1), torch.zeros(10_000)
    >>> round(tx.update(w, tx.init(w))[0].std().item(), 1)
    2.0
    """
    return of_stages(AddNoise(eta, gamma, seed=key_or_seed("add_noise", key, seed)))
