"""Reading and changing the hyperparameters of a state."""

import torch
from torch import Tensor

from gradtx.core import ledger
from gradtx.core.hyperparams import IS_SET, NUMBER, VALUES, as_scalar, check_value, resolve
from gradtx.core.plan import declared_hyperparams
from gradtx.core.state import State, usable
from gradtx.layout.paths import listed


def set_hyperparams(state: State, **values: float | Tensor) -> State:
    """A state in which these hyperparameters have new values.

    They are reported and saved, and cause no recompiling. Where several stages share a name,
    say which: `**{"scale_by_learning_rate_1.learning_rate": 0.1}`. The new state shares its
    buffers with the old one.

    >>> state = gx.adamw(1e-3).init({"w": torch.zeros(2)})
    >>> gx.report(gx.set_hyperparams(state, learning_rate=5e-4)).learning_rate
    0.0005
    """
    stages, home = usable(state)._stages, state._plan.layout.home
    declared = declared_hyperparams(stages)
    limits = [limit for stage in stages for limit in stage.limits.values()]
    tensors = dict(state._tensors)
    for name, value in values.items():
        found = [key for key in declared if name in (key, key.partition(".")[2])]
        if not found:
            raise ValueError(
                f"the chain has no hyperparameter {name!r}, only {listed(declared, 20)}"
            )
        if len(found) > 1:
            raise ValueError(f"{name!r} is ambiguous; use one of {listed(found)}")
        if callable(declared[found[0]]):
            raise ValueError(
                f"{name!r} follows a schedule; give the chain a number to set it by hand"
            )
        place = list(declared).index(found[0])
        check_value(name, value, limits[place])
        chosen = torch.arange(len(declared), device=home) == place
        tensors[VALUES] = torch.where(chosen, as_scalar(value, home), tensors[VALUES])
        tensors[IS_SET] = tensors[IS_SET] | chosen
    return State(stages, state._plan, tensors, state._position)


def current(state: State, name: str) -> dict[str, Tensor]:
    """By stage, the value that each hyperparameter of this name has for the next update."""
    declared = declared_hyperparams(state._stages)
    wanted = {key: NUMBER for key in declared if key.partition(".")[2] == name}
    values = resolve(declared, state._tensors, state._tensors[ledger.STEP], wanted)
    return {key.partition(".")[0]: value.detach() for key, value in values.items()}
