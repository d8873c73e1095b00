"""Which hyperparameter, of which leaves, each key of each param group stands for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtx.bridge.keys import keys_of
from gradtx.core.chain import Chain
from gradtx.core.plan import Plan

NOBODY = -1


class Target(NamedTuple):
    """One stage's hyperparameter, for the leaves of one group."""

    name: str  # "stage.hyperparameter"
    place: int  # Of the stage in the chain.
    part: int  # Of a pair, such as `betas`.
    leaves: np.ndarray  # Their places among the stage's.
    whole: bool  # They are all that the stage has.
    shown: float = 0.0  # The chain's value for the key: the largest, if the leaves differ.
    share: Any = 1.0  # Each leaf's value as a fraction of that, which setting the key keeps.

    def pick(self, value: Any) -> Any:
        return value[self.part] if isinstance(value, tuple) else value


Targets = list[dict[str, list[Target]]]  # By group and key.


def find_targets(
    chain: Chain, plan: Plan, names: Sequence[Sequence[str]], rates: Sequence[int]
) -> Targets:
    """`rates` are the stages whose learning rates the first groups stand for."""
    targets: Targets = [{} for _ in names]
    # A scheduler takes the rate of a group that is frozen as a whole for its base too.
    idle = [i for i, own in enumerate(names) if plan.layout.owners.keys().isdisjoint(own)]
    for place, key, owners in _owners(chain, plan, names, rates):
        found = set(owners.tolist()) - {NOBODY}
        if key == "lr" and place in rates:
            found.add(rates.index(place))
        if len(owners) or not plan.layout.leaves:
            first = len(rates) if key == "lr" else 0
            found.update(i for i in idle if i >= first and key not in targets[i])
        for i in found:
            leaves = np.flatnonzero(owners == i)
            whole = len(leaves) == len(owners)
            targets[i].setdefault(key, []).extend(
                Target(f"{plan.names[place]}.{name}", place, part, leaves, whole)
                for part, name in enumerate(keys_of(chain.stages[place])[key])
            )
    numbers = chain.numbers_for(plan, made_it=True)
    return [{key: _with_shares(chain, numbers, own[key]) for key in own} for own in targets]


def _owners(
    chain: Chain, plan: Plan, names: Sequence[Sequence[str]], rates: Sequence[int]
) -> Iterator[tuple[int, str, np.ndarray]]:
    """For each stage and key, the group that sets it for each leaf. A leaf's first stage wins."""
    homes = {name: i for i, group in enumerate(names) for name in group}
    taken: dict[str, set[str]] = defaultdict(set)
    for place, stage in enumerate(chain.stages):
        leaves = [leaf.names[0] for leaf in plan.layout.reaching(place)]
        home = np.array([homes.get(name, NOBODY) for name in leaves], dtype=int)
        for key in keys_of(stage):
            owners = np.where([name not in taken[key] for name in leaves], home, NOBODY)
            taken[key].update(leaves)
            if key == "lr" and place in rates:
                owners = np.where(home < len(rates), rates.index(place), owners)
            yield place, key, owners


def _with_shares(chain: Chain, numbers: Sequence[Any], targets: list[Target]) -> list[Target]:
    def values(target: Target) -> np.ndarray:
        declared, number = chain.declared[target.name][0], numbers[chain.forms[target.name].first]
        if isinstance(number, np.ndarray):
            return number[target.leaves] if len(target.leaves) else abs(number).max(initial=0)[None]
        return np.array([] if callable(declared) else [float(declared)])

    result = []
    for target in targets:
        alike = np.concatenate([values(other) for other in targets if other.part == target.part])
        shown, own = float(max(alike, key=abs, default=0.0)), values(target)
        share = 1.0 if (own == shown).all() else (own / shown).squeeze()
        result.append(target._replace(shown=shown, share=share))
    return result


def with_arrays(chain: Chain, targets: Targets) -> Chain:
    """The chain with a number for each leaf, wherever groups share a stage."""
    stages = list(chain.stages)
    split = {(t.place, t.name) for own in targets for key in own for t in own[key] if not t.whole}
    for place, name in split:
        value = chain.declared[name][0]
        if np.isscalar(value):
            values = {key: old for key, (old, _) in stages[place].hyperparams.items()}
            stages[place] = stages[place].bound(values | {name.partition(".")[2]: {"": value}})
    return Chain(stages)
