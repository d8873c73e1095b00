"""Differentially private gradients."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradtx.core.context import Context
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import NON_NEGATIVE, POSITIVE, Hyperparam, check_number
from gradtx.core.kinds import Adapter, How
from gradtx.core.order import FRONT
from gradtx.core.random import normal
from gradtx.core.stage import Setup, Slot, Stage, Values, hyperparam
from gradtx.core.state import State
from gradtx.layout.paths import Tree
from gradtx.layout.ties import distinct_gradients
from gradtx.layout.walk import by_path, filled
from gradtx.optimizers.sgd import sgd
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transformation.tuning import current
from gradtx.transforms.noise import Keyed, key_or_seed
from gradtx.transforms.per_example import per_example_global_norm_clip


class _Secret(int):
    def __repr__(self) -> str:
        """Chains are printed and logged. Ranks compare this text, for which a digest will do."""
        return f"<secret {hashlib.sha256(repr(int(self)).encode()).hexdigest()[:4]}>"


@dataclass(frozen=True, eq=False, repr=False)
class PrivateAggregate(Keyed, Adapter):
    """Examples are clipped as they enter the chain, and the noise is added where it stands."""

    factory, has_moments = "differentially_private_aggregate", True

    l2_norm_clip: Any = hyperparam(NON_NEGATIVE)
    noise_multiplier: Any = hyperparam(NON_NEGATIVE)
    expected: float | None = None  # The size of a whole batch, if it is drawn at random.

    @property
    def whole(self) -> bool:
        return True

    @property
    def settings(self) -> dict[str, Any]:
        sampling = {} if self.expected is None else {"expected_batch_size": self.expected}
        return {"key": _Secret(self.seed), **sampling}

    def key(self) -> Any:
        return super().key(), self.seed

    def check_place(self, before: Sequence[Stage], after: Sequence[Stage]) -> None:
        for stage in before:
            if stage.role not in FRONT and not stage.linear:
                raise ValueError(
                    f"{stage.factory} comes before {self.factory}, and would change gradients "
                    "that have been clipped and have no noise yet; put it after"
                )

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        layout = setup.layout
        if layout.topology.ranks > layout.topology.size(layout.topology.data) or any(
            group.sharding.prereduced for group in layout.groups
        ):
            raise ValueError(
                f"{self.factory} needs each example's whole gradient on one rank; spread only the "
                "data over ranks, with shard_reduce"
            )
        if setup.skips_missing:
            raise ValueError(f"{self.factory} needs each example's gradient; use it with tx.step")
        return super().init(setup)

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        count, size = state["count"] + 1, self.l2_norm_clip * self.noise_multiplier
        noise = size * inverse(g.weight) * normal(ctx, self.seed, self.member, count)
        # Each call on each rank has counted as a whole expected batch.
        calls = 1 if self.expected is None else g.weight / self.expected
        return g.with_values((g.values + noise) * calls), {"count": count}

    def adapt(
        self, call: Callable[..., Any], grads: Tree, state: State, params: Tree, how: How
    ) -> tuple[Tree, State]:
        if how.extra.get("weight") is not None or how.extra.get("count") is not None:
            raise ValueError(f"{self.factory} counts the examples itself; drop weight= and count=")
        layout, leaves = state._plan.layout, by_path(grads)
        # An example's norm takes a tied weight once, and no frozen one.
        weights: dict[str, list[Any]] = {}
        for path, leaf in leaves.items():
            if leaf is not None and path not in layout.frozen:
                weights.setdefault(layout.aliases.get(path, path), []).append(leaf)
        examples = {}
        for path, copies in weights.items():
            first, *rest = distinct_gradients(layout, path, copies)
            examples[path] = sum(rest, first)
            shape = layout.leaves[layout.leaf_of[path]].shape if path in layout.leaf_of else None
            if shape is not None and (first.ndim == 0 or first.shape[1:] != shape):
                raise ValueError(
                    f"the gradient {path!r} has the shape {tuple(first.shape)}; {self.factory} "
                    f"needs (examples, *{shape}), as vmap(grad(loss)) gives"
                )
        limit = current(state, "l2_norm_clip")[self.factory] * _loss_scale(state)
        sums = per_example_global_norm_clip(examples, limit)[0]
        count = self.expected or next((len(leaf) for leaf in examples.values()), 0)
        how = how._replace(extra={**how.extra, "count": count})
        return call(filled(grads, sums), state, params, how)


def _loss_scale(state: State) -> Any:
    own = state._plan.scale
    return current(state, "scale").get("unscale", state._read(own).to(torch.float32) if own else 1)


@factory
def differentially_private_aggregate(
    l2_norm_clip: Hyperparam,
    noise_multiplier: Hyperparam,
    key: int | None = None,
    *,
    seed: int | None = None,
    expected_batch_size: float | None = None,
) -> GradientTransformation:
    """Clip each example's gradient, add them up with normal noise, and divide by their number.

    The chain's gradients have a leading axis of examples. The noise has the standard deviation
    `l2_norm_clip * noise_multiplier`. After `accumulate` or `shard_reduce` it is added once, as
    for one big batch. It comes from a fast hash of `key`, which must be given and kept secret,
    and not from a cryptographic generator.

    >>> tx = gx.contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.0]]), tx.init(torch.zeros(2)))[0]
    tensor([0.3000, 0.4000])
    """
    if key is None and seed is None:
        raise ValueError(
            f"{PrivateAggregate.factory} needs a secret key, as noise that can be guessed gives no "
            "privacy; pass key=secrets.randbits(64), the same on all ranks and when resuming"
        )
    if expected_batch_size is not None:
        check_number("expected_batch_size", expected_batch_size, POSITIVE)
    number = key_or_seed(PrivateAggregate.factory, key, seed)
    return of_stages(
        PrivateAggregate(l2_norm_clip, noise_multiplier, expected_batch_size, seed=number)
    )


@factory
def dpsgd(
    learning_rate: Hyperparam,
    l2_norm_clip: Hyperparam,
    noise_multiplier: Hyperparam,
    key: int | None = None,
    momentum: Hyperparam | None = None,
    nesterov: bool = False,
    *,
    seed: int | None = None,
    expected_batch_size: float | None = None,
) -> GradientTransformation:
    """`differentially_private_aggregate`, then `sgd`.

    `u = -learning_rate * (sum(clipped g) + noise) / n`, for n examples.

    >>> tx = gx.contrib.dpsgd(1.0, 1.0, 0.0, key=7, expected_batch_size=2)
    >>> tx.update(torch.tensor([[3.0, 4.0]]), tx.init(torch.zeros(2)))[0]
    tensor([-0.3000, -0.4000])
    """
    aggregate = differentially_private_aggregate(
        l2_norm_clip, noise_multiplier, key, seed=seed, expected_batch_size=expected_batch_size
    )
    return chain(aggregate, sgd(learning_rate, momentum, nesterov))
