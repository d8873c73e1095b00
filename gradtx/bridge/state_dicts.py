"""Saving and loading in the form of torch's `optimizer.state_dict()`."""

import copy
from collections.abc import Container, Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

from torch import Tensor

from gradtx.bridge.entries import SHARED, ByName, flattened, paths_of, split
from gradtx.bridge.keys import CURES, OPTIONS
from gradtx.bridge.parameters import Parameters, ParamGroups, unused
from gradtx.bridge.torch_optim import exchange
from gradtx.bridge.training import Training
from gradtx.checkpoint.folders import for_folders, may_be_torchs, placeholder
from gradtx.checkpoint.local import local_entries, rank_entry
from gradtx.checkpoint.migration import migrate_group
from gradtx.checkpoint.portable import state_dict
from gradtx.checkpoint.schema import VERSION_KEY
from gradtx.core import outcomes
from gradtx.internals import called_by_dcp
from gradtx.layout.paths import listed, parametrized, unwrapped

Names = list[list[str]]  # By group.


def nested(
    training: Training, entries: Mapping[str, Tensor], as_saved: bool = True
) -> dict[str, dict[str, Tensor]]:
    """The entries by the name of each trained parameter.

    The moments of torch's own rules are saved under torch's names, so its optimizer loads them too.
    """
    trained, entries = training.parameters.trained, dict(entries)
    names = [name for name in chain(*training.parameters.names) if name in trained]
    aliased = training.source.real or not as_saved
    theirs = exchange.take_out(training.state, entries, trained) if aliased else {}
    own, shared = split(training.state._plan, entries)
    result = {name: theirs.get(name, {}) | own.get(name, {}) for name in names}
    if names and as_saved:
        # torch.distributed.checkpoint drops the state of a parameter that requires no grad.
        first = next((name for name in names if trained[name].requires_grad), names[0])
        result[first] |= {SHARED + key: value for key, value in shared.items()}
    return result


def entries_in(training: Training, by_name: ByName) -> dict[str, Any]:
    """The inverse of `nested`: a checkpoint's flat entries."""
    rest = {name: dict(own) for name, own in by_name.items()}
    entries = exchange.put_in(training.state, rest) | flattened(training.state._plan, rest)
    exchange.refuse_underflow(training.state, entries)
    return entries


def save(training: Training) -> dict[str, Any]:
    parameters = training.parameters
    index, bare = dict(zip(chain(*parameters.names), count())), _bare_names(parameters)
    groups = []
    for group, names in zip(training.param_groups, parameters.names, strict=True):
        groups.append(group | {"params": [index[name] for name in names]})
        if parameters.named:
            groups[-1]["param_names"] = [bare[name] for name in names]

    def by_index() -> dict[int, dict[str, Tensor]]:
        return {index[name]: own for name, own in _saved_state(training).items()}

    if training.fresh and training.hollow and not training.groups.fixed and not called_by_dcp():
        return {"state": {}, "param_groups": groups, VERSION_KEY: placeholder(by_index)}
    return {"state": by_index(), "param_groups": groups}


def _saved_state(training: Training) -> dict[str, dict[str, Tensor]]:
    state = training.filled()
    # Pipeline stages may differ in having a mark, but either all or none must communicate.
    mark = rank_entry(state)
    if (mark or state._plan.layout.topology.pipeline) and called_by_dcp():
        entries = state_dict(state)
    else:
        entries = {key: value.clone() for key, value in local_entries(state).items()} | mark
    optional = {key for group in training.param_groups for key in group} - {"params", "lr"}
    entries = for_folders(entries, {"param_names", *optional})
    by_name = nested(training, entries)
    if training.source.real:
        own = (pair for own in by_name.values() for pair in own.items())
        may_be_torchs(entries[VERSION_KEY], [x for key, x in own if exchange.may_lack(key)])
    return by_name


def load(training: Training, saved: Mapping[str, Any], strict: bool, resumes: bool = True) -> None:
    """Load a state dict of gradtx's or of torch's. If it is refused, nothing changes.

    `resumes` says that the chain's own schedules must continue from the saved step.
    """
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "this is not an optimizer's state_dict; load that of gx.state_dict with "
            "gx.load_state_dict(optimizer, saved)"
        )
    groups, parameters = saved["param_groups"], training.parameters
    states = getattr(saved.get(VERSION_KEY), "found", None) or saved["state"]
    names = _names_in(groups, parameters)
    indices = zip(chain(*names), chain(*(group["params"] for group in groups)), strict=True)
    by_name = _without_stale({name: states[i] for name, i in indices if states.get(i)})
    with training.all_or_nothing():
        training.wake(by_name)
        values = _values_for(parameters.names, groups, names, parameters.trained if strict else ())
        if _is_torchs(training, saved, by_name):
            homes = {name: group for group, own in zip(groups, names, strict=True) for name in own}
            _load_torchs(training, by_name, homes, values, strict, resumes)
        elif by_name:
            _load_own(training, by_name, values, strict)
        else:
            training.restart()
            training.set_keys(_answered(training, values))


def _without_stale(by_name: ByName) -> ByName:
    """Drop gradtx's own entries if they have passed through one of torch's optimizers.

    torch never updates them, and casts them to the parameters' dtype, which gives them away.
    """
    versions = (own.get(SHARED + VERSION_KEY) for own in by_name.values())
    if not any(isinstance(x, Tensor) and x.is_floating_point() for x in versions):
        return by_name
    return {name: {k: x for k, x in own.items() if "/" not in k} for name, own in by_name.items()}


def _is_torchs(training: Training, saved: Mapping[str, Any], by_name: ByName) -> bool:
    first = next((own for own in by_name.values() if SHARED + VERSION_KEY in own), None)
    if first is None:
        return VERSION_KEY not in saved
    # torch.distributed.checkpoint leaves a fresh optimizer's own entries around those of torch's.
    used = (first.get(SHARED + key, 1) for key in (outcomes.OUTCOME, outcomes.STEP))
    return training.source.real and not any(used)


def _answered(training: Training, values: ParamGroups) -> list[dict[str, Any]]:
    """`values` without the keys that no stage responds to.

    Such a key belonged to a stage that is gone, or names an option that the stages fix.
    """
    pairs = zip(values, training.groups.by_key, strict=True)
    return [_without(group, {*CURES, *OPTIONS} - own.keys()) for group, own in pairs]


def _load_own(training: Training, by_name: ByName, values: ParamGroups, strict: bool) -> None:
    version = next(own[key] for own in by_name.values() if (key := SHARED + VERSION_KEY) in own)
    decays = {x.group: x.largest for x in training.groups.targets if x.key.per_rate}
    values = [migrate_group(version, group, decays.get(i)) for i, group in enumerate(values)]
    training.set_keys(values := _answered(training, values))
    paths = paths_of(training.state._plan)
    new = [path for name, path in paths.items() if name not in by_name]  # Frozen when saved.
    entries, then = entries_in(training, by_name), lambda: training.set_keys(values)
    training.load(entries, then, strict=strict, collective=False, new=new)


def _load_torchs(
    training: Training,
    by_name: ByName,
    homes: ByName,
    values: ParamGroups,
    strict: bool,
    resumes: bool,
) -> None:
    exchange.check_match(training.state, homes, resumes and strict)
    if not training.source.real:
        values = [exchange.values_from_torch(group) for group in values]
    training.set_keys(values := _answered(training, values))
    if by_name or not training.fresh:
        entries = exchange.from_torch(training.filled(), by_name, homes)
        # torch keeps nothing until a parameter's first gradient.
        new, then = list(paths_of(training.state._plan).values()), lambda: training.set_keys(values)
        training.load(entries, then, strict=strict, collective=False, new=new)


def copy_to(training: Training, optimizer: Any) -> None:
    parameters, saved = training.parameters, optimizer.state_dict()
    known = {p: name for name, p in parameters.by_name.items()}
    names = [[known.get(p, "") for p in group["params"]] for group in optimizer.param_groups]
    if not any(chain(*names)):  # `optimizer` is over another copy of the model.
        names = _names_in(saved["param_groups"], parameters)
    by_leaf = training.groups.of_leaves()
    given = _values_for(names, training.param_groups, parameters.names, ())
    # Any other key is the caller's, such as `initial_lr`.
    torchs = {*CURES, *OPTIONS, *optimizer.defaults}
    for i, (group, own) in enumerate(zip(saved["param_groups"], names, strict=True)):
        group |= _without(given[i], torchs)
        leaves = {name: by_leaf[name] for name in own if name in by_leaf}
        if leaves or given[i]:  # A group that is frozen as a whole has only its keys.
            group |= exchange.values_to_torch(group, leaves or {"": given[i]}, training.source.real)
    homes = {n: group for group, own in zip(saved["param_groups"], names, strict=True) for n in own}
    exchange.check_match(training.state, homes, False)
    by_name = exchange.to_torch(training.filled(), homes, parameters.trained)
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
        names = (mine.get(name) or mine.get(parametrized(name), name) for name in theirs)
        return [list(islice(names, size)) for size in sizes]
    # torch's optimizer may have been given only those of a module's parameters that train.
    unfrozen = [[x for x in own if parameters.by_name[x].requires_grad] for own in parameters.names]
    others = [unfrozen, [parameters.in_model_order()]] if parameters.owned else []
    for candidate in parameters.names, *others:
        if sizes == list(map(len, candidate)):
            return [list(group) for group in candidate]
    raise ValueError(
        f"the saved param_groups hold {sizes} parameters without names to match them by, and this "
        f"optimizer's hold {list(map(len, parameters.names))}; give gx.Optimizer the same groups"
    )


def _values_for(
    mine: Names, saved: Sequence[Mapping[str, Any]], theirs: Names, needed: Container[str]
) -> list[dict[str, Any]]:
    """For each group, the keys of the saved one that held its parameters.

    Each group's `needed` parameters must all have been saved, and in the same group.
    """
    homes = {name: i for i, group in enumerate(theirs) for name in group}
    found = []
    for i, names in enumerate(mine):
        must = [name for name in names if name in needed]
        sources = {homes[name] for name in must or names if name in homes}
        if not sources and theirs[i : i + 1] == [[]]:
            sources = {i}
        if new := [name for name in must if name not in homes]:
            raise ValueError(f"the saved param_groups lack {listed(new)}; pass strict=False")
        if must and len(sources) > 1:
            raise ValueError(
                f"the parameters of group {i} were saved in the groups {sorted(sources)}; give "
                "gx.Optimizer the same groups, or pass strict=False to keep this group's values"
            )
        group = saved[sources.pop()] if len(sources) == 1 else {}
        found.append(_without(group, ("params", "param_names")))
    return copy.deepcopy(found)
