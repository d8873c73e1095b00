"""A checkpoint's flat entries in the form of torch's `optimizer.state`: by parameter."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradtx.bridge.parameters import names_by_id
from gradtx.bridge.training import Training
from gradtx.checkpoint.loading import load
from gradtx.checkpoint.local import local_entries, rank_entry
from gradtx.core.plan import Plan
from gradtx.core.state import usable

SHARED = "shared/"  # Marks the entries that ride along with the first parameter's.
WINDOW = "accumulate/"
ByName = Mapping[str, Mapping[str, Any]]


def paths_of(plan: Plan) -> dict[str, str]:
    """For each name that holds a leaf's state, the path under which it is saved."""
    return {leaf.names[0]: plan.layout.saved_paths[leaf.number] for leaf in plan.layout.leaves}


def split(plan: Plan, entries: Mapping[str, Tensor]) -> tuple[ByName, dict[str, Tensor]]:
    """Each leaf's moments and counts by its name, and the entries that all share."""
    slots = {chunks.name for chunks in plan.chunks}
    slots |= {key for key, entry in plan.entries.items() if entry.counts or entry.start is not None}
    names = {path: name for name, path in paths_of(plan).items()}
    own: dict[str, dict[str, Tensor]] = defaultdict(dict)
    shared = {}
    for key, value in entries.items():
        *start, path = key.split("/", 2)
        if (slot := "/".join(start)).partition(":")[0] in slots and path in names:
            own[names[path]][slot] = value
        else:
            shared[key] = value
    return own, shared


def nested(training: Training, entries: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The entries by the name of each trained parameter."""
    parameters, (own, shared) = training.parameters, split(training.state._plan, entries)
    names = [name for group in parameters.names for name in group if name in parameters.trained]
    result = {name: dict(own.get(name, {})) for name in names}
    if names:
        # torch.distributed.checkpoint drops the state of a parameter that requires no grad.
        first = next((name for name in names if parameters.trained[name].requires_grad), names[0])
        result[first] |= {SHARED + key: value for key, value in shared.items()}
    return result


def flattened(plan: Plan, by_name: ByName) -> dict[str, Any]:
    """The way back from `nested`."""
    paths, entries = paths_of(plan), {}
    for name, own in by_name.items():
        for key, value in own.items():
            shared = key.startswith(SHARED)
            entries[key[len(SHARED) :] if shared else f"{key}/{paths.get(name, name)}"] = value
    return entries


class Loan:
    """`optimizer.state`, in which a host may remove or replace entries until the next call."""

    def __init__(self, training: Training) -> None:
        self._lent = {
            training.parameters.trained[name]: own
            for name, own in nested(training, local_entries(usable(training.state))).items()
        }
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.state.update({p: dict(own) for p, own in self._lent.items()})

    def take_back(self, training: Training) -> None:
        """Load what the host has left. The moments and counts that it removed start afresh."""
        if _identities(self.state) == _identities(self._lent):
            return
        state, known = usable(training.state), names_by_id(training.parameters.trained)
        by_name = {known[id(p)]: own for p, own in self.state.items() if id(p) in known}
        if self.state and not by_name:  # It speaks of parameters that have been replaced.
            return
        before = local_entries(state)
        entries = split(state._plan, before)[1] | rank_entry(state)
        entries |= {key: value for key, value in before.items() if key.startswith(WINDOW)}
        entries |= flattened(state._plan, by_name)
        paths = list(paths_of(state._plan).values())
        training.state = load(state, entries, in_place=True, collective=False, new=paths)


def _identities(state: Mapping[Tensor, Mapping[str, Any]]) -> dict[tuple[int, str], int]:
    return {(id(p), key): id(value) for p, own in state.items() for key, value in own.items()}
