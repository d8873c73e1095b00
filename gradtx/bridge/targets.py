"""Which hyperparameter, of which leaves, each key of each param group sets."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.hyperparams import Key, entries_of, is_tree
from gradtx.core.plan import Plan
from gradtx.core.stage import Stage
from gradtx.layout.layout import Layout
from gradtx.layout.selectors import Scope


class Target(NamedTuple):
    """One stage's hyperparameter, for the leaves of one group."""

    group: int
    key: Key
    name: str  # "stage.hyperparameter"
    place: int  # The stage's index in the chain.
    leaves: np.ndarray  # The indices of the group's leaves among the stage's leaves.
    own: np.ndarray  # The chain's value for each of those leaves. NaN stands for a schedule.
    # The value of largest magnitude. Frozen parameters count too, so that unfreezing one changes no
    # other's value.
    largest: float


def keys_of(stage: Stage) -> dict[str, Key]:
    """The param-group key of each of the stage's hyperparameters that has one."""
    return {name: limit.key for name, (_, limit) in stage.hyperparams.items() if limit.key}


def is_rate(key: Key) -> bool:
    return key.name == "lr" and not key.follows


def reached(chain: Chain, layout: Layout, params: Mapping[str, Tensor]) -> list[list[str]]:
    """For each stage, the names of its leaves, and then of the frozen ones that it selects."""
    frozen = [name for name in params if name not in layout.leaf_of and name not in layout.frozen]
    scope, found = Scope(dict(params), frozen, list(params), layout.holders), []
    for place, stage in enumerate(chain.stages):
        found.append([leaf.names[0] for leaf in layout.reaching(place)])
        with suppress(Exception):  # A mask has to cover only the parameters that are trained.
            chosen = [scope.select(mask, "a mask") for mask in stage.masks if frozen]
            found[-1] += [name for name in frozen if all(name in names for names in chosen)]
    return found


def find_targets(
    chain: Chain,
    plan: Plan,
    groups: Sequence[Sequence[str]],
    reach: Sequence[Sequence[str]],
    rates: Sequence[int],
    places: Container[int],
) -> list[Target]:
    """All groups' targets. For each leaf, a key sets the first hyperparameter that has that key.

    Args:
        groups: The names in each param group.
        reach: As from `reached`.
        rates: The stages whose learning rates the first groups stand for.
        places: The stages that keys may set.
    """
    layout, homes = plan.layout, {name: i for i, names in enumerate(groups) for name in names}
    taken: dict[tuple[str, int | None], set[str]] = defaultdict(set)
    scaled: set[str] = set()  # A decay that is added after the rate is not torch's `weight_decay`.
    scope = layout.scope() if any(is_tree(x) for x, _ in chain.declared.values()) else None
    targets, spares = [], []
    for place, stage in (pair for pair in enumerate(chain.stages) if pair[0] in places):
        names, trained = reach[place], len(layout.reaching(place))
        for hyperparam, key in keys_of(stage).items():
            name, given = f"{plan.names[place]}.{hyperparam}", stage.hyperparams[hyperparam][0]
            entries = scope.spread(given, name) if scope and is_tree(given) else None
            own = np.array([_number(given if entries is None else entries.get(x)) for x in names])
            late = scaled if key.name == "weight_decay" and not key.per_rate else ()
            rate = rates.index(place) if is_rate(key) and place in rates else None
            members: dict[int, list[int]] = defaultdict(list, {} if rate is None else {rate: []})
            for i, leaf in enumerate(names):
                if rate is not None and homes[leaf] < len(rates):
                    members[rate].append(i)
                elif key.follows or not (leaf in taken[key[:2]] or leaf in late):
                    members[homes[leaf]].append(i)
            taken[key[:2]].update(() if key.follows else names)
            usual = max(map(_number, entries_of(given)), key=abs, default=0.0)
            for group, chosen in members.items():
                leaves = np.array([i for i in chosen if i < trained], dtype=int)
                largest = float(max(own[chosen], key=abs, default=usual))
                targets.append(Target(group, key, name, place, leaves, own[leaves], largest))
            if members or not names:
                spares.append(Target(0, key, name, place, np.zeros(0, int), np.zeros(0), usual))
        scaled.update(names if stage.rate_factor == "learning_rate" else ())
    idle = [i for i, names in enumerate(groups) if layout.leaf_of.keys().isdisjoint(names)]
    return _with_aliases(_with_spares(targets, spares, idle))


def _number(value: Any) -> float:
    if value is None or callable(value):
        return 0.0 if value is None else math.nan
    return float(value.detach() if isinstance(value, Tensor) else value)


def _with_spares(targets: list[Target], spares: list[Target], idle: list[int]) -> list[Target]:
    """Give each `idle` group, which trains nothing, all the chain's keys, as schedulers expect."""
    found = {(target.group, *target.key[:2]) for target in targets}
    missing = {(i, *x.key[:2]): x._replace(group=i) for x in reversed(spares) for i in idle}
    return targets + [target for slot, target in missing.items() if slot not in found]


def _with_aliases(targets: list[Target]) -> list[Target]:
    """Let `betas[0]` set the momentum of groups without `betas`, if another group has that key.

    OneCycleLR cycles the momentum of all groups under one key.
    """
    with_betas = {target.group for target in targets if target.key.name == "betas"}
    return targets + [
        target._replace(key=Key("betas", 0, follows=True))
        for target in targets
        if with_betas and target.key.name == "momentum" and target.group not in with_betas
    ]


def by_leaf(chain: Chain, targets: Sequence[Target]) -> Chain:
    """The chain with a number for each leaf, wherever a key can set one."""
    stages = list(chain.stages)
    for place, name in {(target.place, target.name) for target in targets}:
        value, stage = chain.declared[name][0], stages[place]
        if not (stage.whole or is_tree(value) or callable(value)):
            values = {key: old for key, (old, _) in stage.hyperparams.items()}
            stages[place] = stage.bound(values | {name.partition(".")[2]: {"": value}})
    return Chain(stages)
