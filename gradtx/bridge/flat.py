"""An optimizer in the flat form of `gx.state_dict`.

That form has one entry for each hyperparameter. Where the groups' keys give a stage's leaves
different values, each key has an entry too.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge.groups import Groups
from gradtx.bridge.targets import Target
from gradtx.bridge.training import Training
from gradtx.checkpoint.schema import GROUPS
from gradtx.core.state import State


def _targets(groups: Groups) -> dict[str, Target]:
    """The targets that need their own checkpoint entry, by that entry's key.

    The key names a group by the path of its first leaf.
    """
    layout, found = groups.layout, {}
    for name, targets in groups.by_name.items():
        own = [x for x in targets if len(x.leaves) and not x.key.follows]
        for target in own:
            if len(own) > 1 or len(set(target.own)) > 1 or target.key.per_rate:
                first = layout.reaching(target.place)[target.leaves[0]]
                found[f"{GROUPS}{name}/{layout.saved_paths[first.number]}"] = target
    return found


def save(training: Training) -> tuple[State, dict[str, Tensor]]:
    """The state, and an entry for each group key that may differ between leaves.

    An entry is NaN where the state alone already gives the value.
    """
    training.filled()
    groups, entries = training.groups, {}
    uniform = groups.hyperparams(uniform=True)
    for key, target in _targets(groups).items():
        said = target.name in uniform or groups.in_force(target.name) is None
        number = math.nan if said else groups.number(target)
        entries[key] = torch.tensor(number, dtype=torch.float64, device="cpu")
    return training.as_state(saving=True), entries


def load(training: Training, saved: Any, strict: bool) -> None:
    targets, numbers = _targets(training.groups), []
    if isinstance(saved, Mapping):
        numbers = [(x, float(saved[key])) for key, x in targets.items() if key in saved]
        numbers = [(target, number) for target, number in numbers if not math.isnan(number)]
        saved = {key: value for key, value in saved.items() if key not in targets}
    with training.all_or_nothing():
        groups, param_groups = training.groups, training.param_groups
        training.load(saved, lambda: groups.assign(param_groups, numbers), strict=strict)
