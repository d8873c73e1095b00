"""Gradient noise."""

from gradtx.core.context import Context
from gradtx.core.hyperparams import FINITE, NON_NEGATIVE, Hyperparam
from gradtx.core.random import check_seed, normal
from gradtx.core.value import Value
from gradtx.transformation.chain import GradientTransformation, factory
from gradtx.transforms.rules import rule_stage


def _noisy(g: Value, *, eta: Value, gamma: Value, count: Value, ctx: Context, key: int) -> Value:
    return g + (eta / count**gamma).sqrt() * normal(ctx, key, count)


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
    `seed` is optax's older name for `key`, which is 0 by default.

    >>> tx, w = gx.add_noise(4.0, 0.0, key=1), torch.zeros(10_000)
    >>> round(tx.update(w, tx.init(w))[0].std().item(), 1)
    2.0
    """
    hyper = {"eta": (eta, NON_NEGATIVE), "gamma": (gamma, FINITE)}
    return rule_stage("add_noise", _noisy, hyper, key=key_or_seed("add_noise", key, seed))
