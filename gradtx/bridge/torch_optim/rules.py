"""The formulas of `torch.optim`, with torch's names for their state.

Each returns the change to the weights. Options are hyperparameters, so that they may differ from
group to group. A moment that only an option needs comes last, and is there if any group needs it.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Context
from gradtx.core.value import Value, maximum, minimum, where
from gradtx.layout.layout import Layout, Leaf
from gradtx.transforms.rules import Rule
from gradtx.transforms.starts import Moment


@dataclass(frozen=True, eq=False, repr=False)
class TorchRule(Rule):
    """A rule wrapped in what all of torch's optimizers share: `maximize` and weight decay."""

    decays: bool = field(default=False, kw_only=True)
    # Applies where the optimizer has no `decoupled_weight_decay` key.
    decoupled: bool = field(default=False, kw_only=True)

    def key(self) -> Any:
        return super().key(), self.decays, self.decoupled

    def results(self, elements: Any, numbers: Any, ctx: Context) -> Sequence[Any]:
        (g, *moments), numbers = elements, dict(numbers)
        g = g * (1 - 2 * numbers.pop("maximize", 0))
        decay = numbers.pop("weight_decay", 0) * ctx.params
        decoupled = numbers.pop("decoupled_weight_decay", self.decoupled)
        if self.decays:
            g = where(decoupled, g, g + decay)
        update, *moments = super().results([g, *moments], numbers, ctx)
        if self.decays:
            update = where(decoupled, update - numbers["learning_rate"] * decay, update)
        return [update, *moments]


def _mean(old: Any, new: Any, decay: Any) -> Any:
    return old * decay + new * (1 - decay)


def sgd(
    g: Value, *kept: Value, learning_rate: Value, momentum: Value, dampening: Value, nesterov: Value
) -> Any:
    if not kept:
        return -learning_rate * g
    buffer, started = kept
    new = where(started, momentum * buffer + (1 - dampening) * g, g)
    step, on = where(nesterov, g + momentum * new, new), momentum != 0
    return -learning_rate * where(on, step, g), where(on, new, buffer), started | on


def adam(
    g: Value,
    m: Value,
    v: Value,
    *peak: Value,
    count: Value,
    learning_rate: Value,
    b1: Value,
    b2: Value,
    eps: Value,
    amsgrad: Value,
) -> Any:
    m, v = m.lerp(g, 1 - b1), _mean(v, g * g, b2)
    peak = tuple(where(amsgrad, maximum(x, v), x) for x in peak)
    size = (where(amsgrad, peak[0], v) if peak else v).sqrt() * (1 - b2**count).rsqrt() + eps
    return -learning_rate / (1 - b1**count) * (m / size), m, v, *peak


def adamax(
    g: Value,
    m: Value,
    u: Value,
    *,
    count: Value,
    learning_rate: Value,
    b1: Value,
    b2: Value,
    eps: Value,
) -> Any:
    m, u = m.lerp(g, 1 - b1), maximum(b2 * u, g.abs() + eps)
    return -learning_rate / (1 - b1**count) * (m / u), m, u


def nadam(
    g: Value,
    m: Value,
    v: Value,
    product: Value,
    *,
    count: Value,
    learning_rate: Value,
    b1: Value,
    b2: Value,
    eps: Value,
    momentum_decay: Value,
    scalars: torch.dtype,
) -> Any:
    now, ahead = (b1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (count, count + 1))
    m, v, product = (
        m.lerp(g, 1 - b1),
        _mean(v, g * g, b2),
        (product * now.rounded(scalars)).rounded(scalars),
    )
    step = (1 - now) / (1 - product) * g + ahead / (1 - product * ahead) * m
    return -learning_rate * step / ((v / (1 - b2**count)).sqrt() + eps), m, v, product


def radam(
    g: Value,
    m: Value,
    v: Value,
    *,
    count: Value,
    learning_rate: Value,
    b1: Value,
    b2: Value,
    eps: Value,
) -> Any:
    m, v, seen = m.lerp(g, 1 - b1), _mean(v, g * g, b2), 1 - b2**count
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * count * b2**count / seen
    factor = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * seen).sqrt()
    step = where(rho > 5, factor * m / (v.sqrt() + eps), m)
    return -learning_rate / (1 - b1**count) * step, m, v


def adadelta(
    g: Value, v: Value, moves: Value, *, count: Value, learning_rate: Value, rho: Value, eps: Value
) -> Any:
    v = _mean(v, g * g, rho)
    step = (moves + eps).sqrt() / (v + eps).sqrt() * g
    return -learning_rate * step, v, _mean(moves, step * step, rho)


def adagrad(
    g: Value, total: Value, *, count: Value, learning_rate: Value, lr_decay: Value, eps: Value
) -> Any:
    total = total + g * g
    return -learning_rate / (1 + (count - 1) * lr_decay) * (g / (total.sqrt() + eps)), total


def rmsprop(
    g: Value,
    v: Value,
    *kept: Value,
    count: Value,
    learning_rate: Value,
    alpha: Value,
    eps: Value,
    momentum: Value,
    centered: Value,
    extras: Sequence[str],
) -> Any:
    more, v = dict(zip(extras, kept, strict=True)), _mean(v, g * g, alpha)
    variance = v
    if (mean := more.get("grad_avg")) is not None:
        more["grad_avg"] = mean = where(centered, mean.lerp(g, 1 - alpha), mean)
        variance = where(centered, v - mean * mean, v)
    step = g / (variance.sqrt() + eps)
    if (buffer := more.get("momentum_buffer")) is not None:
        step = where(momentum > 0, momentum * buffer + step, step)
        more["momentum_buffer"] = where(momentum > 0, step, buffer)
    return -learning_rate * step, v, *more.values()


def rprop(
    g: Value,
    last: Value,
    size: Value,
    *,
    count: Value,
    learning_rate: Value,
    eta_minus: Value,
    eta_plus: Value,
    least: Value,
    most: Value,
) -> Any:
    agreement, size = g * last, where(count == 1, learning_rate, size)
    size = (size * where(agreement > 0, eta_plus, where(agreement < 0, eta_minus, 1))).clamp(
        least, most
    )
    g = where(agreement < 0, 0, g)
    return -g.sign() * size, g, size


def asgd(
    g: Value,
    mean: Value,
    eta: Value,
    mu: Value,
    *,
    param: Value,
    count: Value,
    learning_rate: Value,
    lambd: Value,
    alpha: Value,
    t0: Value,
    scalars: torch.dtype,
) -> Any:
    update = -where(count == 1, learning_rate.rounded(scalars), eta) * (g + lambd * param)
    mean = where(mu == 1, param + update, mean.lerp(param + update, mu))
    eta = learning_rate / (1 + lambd * learning_rate * count) ** alpha
    return update, mean, eta.rounded(scalars), (1 / maximum(1, count - t0)).rounded(scalars)


def factored_moments(shape: tuple[int, ...], _: torch.dtype) -> dict[str, Moment]:
    shapes = {"variance": shape}
    if len(shape) > 1:
        shapes = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}
    return {name: Moment(own, whole=True) for name, own in shapes.items()}


def least_of(layout: Layout, leaf: Leaf) -> dict[str, Hashable]:
    """The epsilon of the leaf's dtype, for torch's `eps1=None`, which arrives as a negative."""
    group = layout.groups[layout.group_with(leaf)]
    return {"least": torch.finfo(group.dtype).eps}


def factored(
    g: Tensor, *moments: Tensor, count: Tensor, beta2_decay: Tensor, eps1: Tensor, least: float
) -> Any:
    square, eps1 = g * g, torch.where(eps1 < 0, least, eps1).to(g.dtype)
    news = [square.mean(dim, keepdim=True) for dim in (-1, -2)] if g.ndim > 1 else [square]
    news = [
        old.lerp(x, (count**beta2_decay).to(g.dtype)) for old, x in zip(moments, news, strict=True)
    ]
    scale = news[0].rsqrt()
    if g.ndim > 1:  # Roots are taken for each row and column, which is far fewer than elements.
        rows = news[0] / news[0].mean(-2, keepdim=True).clamp(min=eps1)
        scale = rows.rsqrt() * news[1].rsqrt()
    return g * scale.clamp(max=1 / eps1), *news


def adafactor(
    g: Value,
    *,
    param: Value,
    count: Value,
    learning_rate: Value,
    eps2: Value,
    d: Value,
    ctx: Context,
) -> Any:
    def rms(x: Value) -> Value:
        return ctx.leaf_norms(x) / ctx.per_leaf(lambda leaf: math.sqrt(math.prod(leaf.whole) or 1))

    size = maximum(eps2, rms(param)) * minimum(learning_rate, count.rsqrt())
    return -size / maximum(1, rms(g) / d) * g


def muon_momentum(g: Value, buffer: Value, *, momentum: Value, nesterov: Value) -> Any:
    buffer = buffer.lerp(g, 1 - momentum)
    return where(nesterov, g.lerp(buffer, momentum), buffer), buffer


def newton_schulz(g: Tensor, *, eps: Tensor, common: Any, **own: Tensor) -> Tensor:
    """The Newton-Schulz iteration in bfloat16, as in torch's Muon.

    `common` holds the coefficients and steps if all groups agree, to avoid waiting for the device.
    """
    a, b, c, steps = common or [float(own[name]) for name in ("a", "b", "c", "ns_steps")]
    x = g.bfloat16().T if g.shape[0] > g.shape[1] else g.bfloat16()
    x = x / x.norm().clamp(min=eps.to(x.dtype))
    for _ in range(int(steps)):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if g.shape[0] > g.shape[1] else x).to(g.dtype)


ADJUSTMENTS = (None, "original", "match_rms_adamw")


def muon(g: Value, *, learning_rate: Value, adjust_lr_fn: Value, ctx: Context) -> Any:
    original = ctx.per_leaf(lambda leaf: math.sqrt(max(1, leaf.whole[0] / (leaf.whole[1] or 1))))
    as_adamw = ctx.per_leaf(lambda leaf: 0.2 * math.sqrt(max(leaf.whole)))
    return -learning_rate * where(adjust_lr_fn == -len(ADJUSTMENTS), as_adamw, original) * g
