"""The state of torch's own optimizers, into a chain and back."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.bridge.entries import WINDOW, ByName, split
from gradtx.bridge.keys import KEYS, check_options
from gradtx.checkpoint.local import local_entries
from gradtx.checkpoint.narrow import joined, values_of
from gradtx.checkpoint.portable import state_dict
from gradtx.checkpoint.schema import VERSION, VERSION_KEY
from gradtx.core import outcomes
from gradtx.core.stage import Stage
from gradtx.core.state import State
from gradtx.layout.layout import Leaf

# For each stage, torch's names for its moments.
_MOMENTS = {
    "scale_by_adam": {"exp_avg": "mu", "exp_avg_sq": "nu"},
    "trace": {"momentum_buffer": "trace"},
    "scale_by_muon": {"momentum_buffer": "mu"},
    "scale_by_rms": {"square_avg": "nu"},
    "scale_by_stddev": {"square_avg": "nu", "grad_avg": "mu"},
    "scale_by_rss": {"sum": "sum_of_squares"},
}
# By a key that only its groups have: torch's optimizer, and the stages that can be its moments.
_KINDS: dict[str, tuple[str, list[set[str]]]] = {
    "amsgrad": ("Adam", [{"scale_by_adam"}]),
    "dampening": ("SGD", [{"trace"}, set()]),
    "centered": (
        "RMSprop",
        [{root, *more} for root in ("scale_by_rms", "scale_by_stddev") for more in ([], ["trace"])],
    ),
    "lr_decay": ("Adagrad", [{"scale_by_rss"}]),
    "ns_steps": ("Muon", [{"scale_by_muon"}]),
}
_COUNTING = ("scale_by_adam", "scale_by_rms", "scale_by_stddev", "scale_by_rss")
_LONG_AGO = 10**6  # torch's Muon has no bias correction, which a large count comes to.


class _Reach(NamedTuple):
    """The stages that reach one leaf."""

    leaf: Leaf
    path: str
    dtype: torch.dtype
    stages: dict[str, Stage]

    def moments(self, lr: float) -> Iterator[tuple[str, str, float]]:
        """torch's name, the entry's key, and the factor from the first's value to the second's."""
        factor = 1.0
        for name, stage in self.stages.items():
            factor *= -lr if stage.factory == "scale_by_learning_rate" else 1
            for theirs, slot in _MOMENTS.get(stage.factory, {}).items():
                yield theirs, f"{name}/{slot}/{self.path}", factor


def _reaches(state: State) -> dict[str, _Reach]:
    layout, named = state._plan.layout, list(zip(state._plan.names, state._stages, strict=True))
    return {
        leaf.names[0]: _Reach(
            leaf,
            layout.saved_paths[leaf.number],
            group.dtype,
            dict(named[i] for i in sorted(group.stages)),
        )
        for group in layout.groups
        for leaf in group.leaves
    }


def _check_match(reach: _Reach, group: Mapping[str, Any]) -> None:
    """That the stages compute what torch's optimizer with this group does."""
    stages = list(reach.stages.values())
    kind, fitting = next((_KINDS[key] for key in _KINDS if key in group), ("", []))
    if not kind:
        raise ValueError(
            "only torch's AdamW, Adam, SGD, RMSprop, Adagrad and Muon can be exchanged with a "
            f"chain, and none of them has groups with just {sorted(group)}"
        )
    own = [stage.factory for stage in stages if stage.has_moments]
    if set(own) not in fitting or len(set(own)) < len(own):
        raise ValueError(
            f"torch's {kind} matches a chain with gx.{min(fitting[0])}, and this one has "
            f"{own or 'no moments'} for {reach.path!r}; use the matching chain"
        )
    if reach.dtype.is_complex and kind != "SGD":
        raise ValueError(
            f"torch's {kind} scales the real and imaginary parts of {reach.path!r} apart, and a "
            "chain scales them together; train it as the real tensor of torch.view_as_real"
        )
    implied = {"decoupled_weight_decay": kind == "Muon"} if own and kind != "Adam" else {}
    check_options(implied | dict(group), stages)
    for stage in stages:
        _check_settings(stage, reach.leaf, group)


def _check_settings(stage: Stage, leaf: Leaf, group: Mapping[str, Any]) -> None:
    settings = stage.settings
    if settings.get("eps_in_sqrt") or settings.get("bias_correction"):
        raise ValueError(
            "torch's RMSprop adds eps outside the root and corrects no bias; give the chain "
            "eps_in_sqrt=False and bias_correction=False"
        )
    if stage.factory == "scale_by_adam" and settings["nesterov"]:
        raise ValueError("torch's Adam has no Nesterov momentum; give the chain nesterov=False")
    if stage.factory == "orthogonalize":
        coefficients, steps = list(group["ns_coefficients"]), group["ns_steps"]
        own = settings["adaptive"], settings["preconditioning"], list(map(list, settings["steps"]))
        if own != (False, "frobenius", [coefficients] * steps):
            raise ValueError(
                f"give the chain torch's ns_coeffs={coefficients}, ns_steps={steps}, "
                'adaptive=False and preconditioning="frobenius"'
            )
    if stage.factory == "scale_by_shape":
        rms, (rows, columns) = settings["consistent_rms"], leaf.whole
        wanted = 0.2 if group.get("adjust_lr_fn") == "match_rms_adamw" else None
        if rms != wanted or (rms is None and rows != columns and settings["layout"] != "torch"):
            raise ValueError(
                "the steps of gx.muon would not be the size of torch's; give it "
                f'layout="torch" and consistent_rms={wanted}'
            )


def from_torch(state: State, saved: ByName, groups: ByName) -> dict[str, Any]:
    """The entries for torch's state. It and the groups go by the parameters' names."""
    # What torch knows nothing of stays, such as the loss scale, but an open window is dropped.
    entries: dict[str, Any] = split(state._plan, local_entries(state))[1]
    entries |= {key: torch.zeros_like(x) for key, x in entries.items() if key.startswith(WINDOW)}
    reaches, longest = _reaches(state), 0
    for name, reach in reaches.items():
        if name not in groups:
            continue
        _check_match(reach, groups[name])
        own = {key: value for key, value in saved.get(name, {}).items() if value is not None}
        step = int(own.pop("step", 0))
        for stage_name, stage in reach.stages.items():
            count = _LONG_AGO if own and stage.factory == "scale_by_muon" else step
            if f"{stage_name}/count" in state._plan.entries:
                entries[f"{stage_name}/count/{reach.path}"] = torch.tensor(count)
        longest = max(longest, step)
        for theirs, key, factor in reach.moments(float(groups[name]["lr"])):
            if theirs in own:
                entries[key] = own.pop(theirs) if factor == 1 else own.pop(theirs) * factor
            elif step and theirs != "momentum_buffer":
                raise ValueError(f"torch's state for {name!r} lacks {theirs!r}")
        entries |= {f"{key}/{name}": value for key, value in own.items()}
    # Loading names the entries that it has no place for.
    entries |= {f"{k}/{name}": x for name in saved.keys() - reaches for k, x in saved[name].items()}
    return entries | {VERSION_KEY: torch.tensor(VERSION), outcomes.STEP: torch.tensor(longest)}


def to_torch(state: State, groups: ByName) -> dict[str, dict[str, Tensor]]:
    """By name, the state that torch's optimizer with these groups keeps."""
    entries = joined(state_dict(state, full=state._plan.layout.topology.scatter))
    result: dict[str, dict[str, Tensor]] = {}
    for name, reach in _reaches(state).items():
        if name not in groups:
            continue
        _check_match(reach, groups[name])
        own = result[name] = {}
        for theirs, key, factor in reach.moments(float(groups[name]["lr"])):
            moment = values_of(entries[key])
            moment = moment.to(torch.promote_types(moment.dtype, torch.float32))
            own[theirs] = moment if factor in (0, 1) else moment / factor
        for stage_name, stage in reach.stages.items():
            if stage.factory in _COUNTING:
                count = entries.get(f"{stage_name}/count/{reach.path}", entries[outcomes.STEP])
                own["step"] = count.to("cpu", torch.float32)
    return result


def values_from_torch(group: dict[str, Any]) -> dict[str, Any]:
    """torch's Adagrad adds its eps outside the root, and gradtx's inside."""
    return group | {"eps": group["eps"] ** 2} if "lr_decay" in group else group


def values_to_torch(group: Mapping[str, Any], by_leaf: ByName) -> dict[str, Any]:
    """The keys for one of torch's groups, from those of its leaves."""
    values = {}
    for key in KEYS.keys() & group.keys():
        off = 0.0 if key in ("weight_decay", "momentum") else group[key]
        found = {own.get(key, off): name for name, own in by_leaf.items()}
        if len(found) > 1:
            raise ValueError(
                f"the chain's {key} differs between {sorted(found.values())}, which torch's "
                "optimizer has in one group; give it a group for each value"
            )
        values[key] = next(iter(found))
    if "lr_decay" in group:
        values["eps"] = math.sqrt(values["eps"])
    return values
