"""Saving and loading in the form of torch's `optimizer.state_dict()`."""

import copy
from collections.abc import Container, Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

from gradtx.bridge import torch_optim
from gradtx.bridge.entries import SHARED, flattened, nested, paths_of
from gradtx.bridge.keys import KEYS, OPTIONS
from gradtx.bridge.parameters import Parameters, ParamGroups, names_by_id, unused
from gradtx.bridge.training import Training
from gradtx.checkpoint.folders import for_folders
from gradtx.checkpoint.local import local_entries, rank_entry
from gradtx.checkpoint.portable import state_dict
from gradtx.checkpoint.schema import VERSION_KEY
from gradtx.core.state import usable
from gradtx.internals import called_by_dcp
from gradtx.layout.paths import listed, unwrapped

Names = list[list[str]]  # By group.


def save(training: Training) -> dict[str, Any]:
    state, parameters = usable(training.state), training.parameters
    mark = rank_entry(state)  # Pipeline stages may differ in it, and must all communicate or not.
    if (mark or state._plan.layout.topology.pipeline) and called_by_dcp():
        entries = state_dict(state)
    else:
        entries = {key: value.clone() for key, value in local_entries(state).items()} | mark
    entries = for_folders(entries, ("param_names", *KEYS.keys() - {"lr"}))
    index, bare = dict(zip(chain(*parameters.names), count())), _bare_names(parameters)
    groups = []
    for group, names in zip(training.param_groups, parameters.names, strict=True):
        groups.append(group | {"params": [index[name] for name in names]})
        if parameters.named:
            groups[-1]["param_names"] = [bare[name] for name in names]
    by_index = {index[name]: own for name, own in nested(training, entries).items()}
    return {"state": by_index, "param_groups": groups}


def load(training: Training, saved: Mapping[str, Any], strict: bool) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "this is not an optimizer's state_dict; load that of gx.state_dict with "
            "gx.load_state_dict(optimizer, saved)"
        )
    groups, parameters = saved["param_groups"], training.parameters
    names = _names_in(groups, parameters)
    indices = zip(chain(*names), chain(*(group["params"] for group in groups)), strict=True)
    by_name = {name: saved["state"][i] for name, i in indices if i in saved["state"]}
    training.wake(by_name)
    values = _values_for(parameters.names, groups, names, strict)
    paths = paths_of(training.state._plan)
    if any(SHARED + VERSION_KEY in own for own in by_name.values()):
        entries = flattened(training.state._plan, by_name)
        new = [path for name, path in paths.items() if name not in by_name]  # Frozen when saved.
        # The keys of a stage go with it.
        gone = [KEYS.keys() - own.keys() for own in training.groups.targets]
        values = [_without(group, keys) for group, keys in zip(values, gone, strict=True)]
    else:
        homes = {name: group for group, own in zip(groups, names, strict=True) for name in own}
        entries = torch_optim.from_torch(training.state, by_name, homes)
        values = [torch_optim.values_from_torch(group) for group in values]
        new = list(paths.values())  # torch keeps nothing until a parameter's first gradient.
    values = [_without(group, OPTIONS) for group in values]  # The chain's stages say these.
    training.load(entries, values, strict=strict, collective=False, new=new)


def copy_to(training: Training, optimizer: Any) -> None:
    parameters, saved = training.parameters, optimizer.state_dict()
    known = names_by_id(parameters.by_name)
    names = [[known.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]
    if not any(chain(*names)):  # It is over another copy of the model.
        names = _names_in(saved["param_groups"], parameters)
    by_leaf = training.groups.by_leaf(training.param_groups)
    hosts = _values_for(names, training.param_groups, parameters.names, strict=False)
    torchs = {*KEYS, *OPTIONS, *optimizer.defaults}  # The rest are hosts', such as `initial_lr`.
    for i, (group, own) in enumerate(zip(saved["param_groups"], names, strict=True)):
        group |= _without(hosts[i], torchs)
        leaves = {name: by_leaf[name] for name in own if name in by_leaf}
        if leaves or hosts[i]:  # A group that is frozen as a whole has only its keys.
            group |= torch_optim.values_to_torch(group, leaves or {"": hosts[i]})
    homes = {n: group for group, own in zip(saved["param_groups"], names, strict=True) for n in own}
    by_name = torch_optim.to_torch(usable(training.state), homes)
    for i, name in enumerate(chain(*names)):
        if name:
            saved["state"].pop(i, None)
        if by_name.get(name):
            saved["state"][i] = by_name[name]
    optimizer.load_state_dict(saved)


def _without(group: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}


def _bare_names(parameters: Parameters) -> dict[str, str]:
    return dict(zip(parameters.by_name, unwrapped(list(parameters.by_name)), strict=True))


def _names_in(groups: ParamGroups, parameters: Parameters) -> Names:
    """This optimizer's name for each saved parameter: by name if both have them, else by place."""
    sizes = [len(group["params"]) for group in groups]
    # torch.distributed.checkpoint has matched by name already, and lists them in our order.
    matched = any(isinstance(index, str) for group in groups for index in group["params"])
    if parameters.named and not matched and all("param_names" in group for group in groups):
        mine = {bare: name for name, bare in _bare_names(parameters).items()}
        theirs: dict[str, None] = {}
        for name in unwrapped([name for group in groups for name in group["param_names"]]):
            theirs[unused(name, theirs)] = None
        names = (mine.get(name, name) for name in theirs)
        return [list(islice(names, size)) for size in sizes]
    if sizes == list(map(len, parameters.names)):
        return [list(group) for group in parameters.names]
    if parameters.model is not None and sizes == [len(everything := parameters.in_model_order())]:
        return [everything]  # As from `model.parameters()`, with the frozen ones.
    raise ValueError(
        f"the saved param_groups hold {sizes} parameters without names to match them by, and this "
        f"optimizer's hold {list(map(len, parameters.names))}; give gx.Optimizer the same groups"
    )


def _values_for(
    mine: Names, saved: Sequence[Mapping[str, Any]], theirs: Names, strict: bool
) -> list[dict[str, Any]]:
    """For each group, the keys of the saved one that held its parameters."""
    homes = {name: i for i, group in enumerate(theirs) for name in group}
    found = []
    for i, names in enumerate(mine):
        sources = {homes[name] for name in names if name in homes}
        if not names and theirs[i : i + 1] == [[]]:
            sources = {i}
        if strict and (new := [name for name in names if name not in homes]):
            raise ValueError(f"the saved param_groups lack {listed(new)}; pass strict=False")
        if strict and len(sources) > 1:
            raise ValueError(
                f"the parameters of group {i} were saved in the groups {sorted(sources)}; give "
                "gx.Optimizer the same groups, or pass strict=False to keep this group's values"
            )
        group = saved[sources.pop()] if len(sources) == 1 else {}
        found.append(_without(group, ("params", "param_names")))
    return copy.deepcopy(found)
