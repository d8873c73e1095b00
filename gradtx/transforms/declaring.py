"""`declare`: what gradtx cannot read from a rule's formula."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from gradtx.core.hyperparams import Key, check_number, interval
from gradtx.layout.paths import listed
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.transforms.rules import Rule


@factory
def declare(
    inner: GradientTransformation,
    limits: Mapping[str, str] | None = None,
    *,
    keys: Mapping[str, str] | None = None,
    power: float | None = None,
    least_bits: Literal[8, 16, 32] | None = None,
    before_rate: bool | None = None,
) -> GradientTransformation:
    """A rule with the guards that the built-in optimizers have. What is left out stays as it is.

    Args:
        inner: From `elementwise`, `leafwise` or `matrixwise`.
        limits: From hyperparameters to intervals such as `"[0, 1)"`. A value outside is refused,
            also one from a schedule, a param group or `set_hyperparams`.
        keys: From hyperparameters to the keys of torch's param groups that set them. Those that
            are called `learning_rate`, `lr`, `eps`, `weight_decay`, `momentum` or `alpha`, and the
            pair `b1` and `b2`, have theirs already.
        power: The highest power of the gradient that the moments add up. Elements so large that
            this would overflow are cut first, so that no inf stays in the state.
        least_bits: The narrowest format in which `store_moments` may keep the moments.
        before_rate: The rule compares signs, so a chain that has it after the rate is refused.

    >>> def smooth(g, m, *, beta):
    ...     return (m.lerp(g, 1 - beta),) * 2
    >>> gx.declare(gx.elementwise(smooth, ["m"], beta=1.5), {"beta": "[0, 1)"})
    Traceback (most recent call last):
    ValueError: smooth: beta must be at least 0 and below 1, not 1.5
    """
    stages = stages_of(inner, "declare")
    if len(stages) != 1 or not isinstance(rule := stages[0], Rule):
        raise TypeError(
            f"declare takes one rule, not {listed([x.factory for x in stages]) or 'an empty chain'}"
            "; call it on what elementwise, leafwise or matrixwise returns, before chaining that"
        )
    limits, keys, given = limits or {}, keys or {}, dict(rule.given)
    if unknown := [name for name in (*limits, *keys) if name not in given]:
        raise ValueError(
            f"declare: {rule.factory} has no hyperparameter {listed(unknown)}; it has {list(given)}"
        )
    if least_bits not in (None, 8, 16, 32):
        raise ValueError(f"declare: least_bits must be 8, 16 or 32, not {least_bits!r}")
    for name, (value, limit) in rule.given.items():
        key = Key(keys[name]) if name in keys else limit.key
        given[name] = value, (interval(limits[name]) if name in limits else limit)._replace(key=key)
    if power is not None:
        check_number("declare: power", power, interval("[1, inf)"))
    traits = {"power": power, "least_bits": least_bits, "before_rate": before_rate}
    changed: Any = {name: x for name, x in traits.items() if x is not None}
    return of_stages(replace(rule, given=given, **changed))
