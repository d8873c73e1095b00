"""The state of torch's own optimizers, into a chain and back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.bridge.entries import SHARED, WINDOW, ByName, split
from gradtx.bridge.torch_optim.table import (
    OPTIONAL,
    Build,
    Group,
    is_torchs,
    kind_of,
    needs_of,
    rule_of,
    torch_names,
)
from gradtx.checkpoint.local import local_entries
from gradtx.checkpoint.narrow import joined, values_of
from gradtx.checkpoint.portable import state_dict
from gradtx.checkpoint.schema import VERSION, VERSION_KEY
from gradtx.core import outcomes
from gradtx.core.hyperparams import follows_schedule
from gradtx.core.stage import Stage
from gradtx.core.state import State
from gradtx.distributed.dtensors import local
from gradtx.layout.layout import Layout, Leaf
from gradtx.transforms.matrices import stacks
from gradtx.transforms.matrix_partition import NoEmbeddings
from gradtx.transforms.matrixwise import Matrixwise

_LONG_AGO = 10**6  # torch's Muon has no bias correction; a count this large turns it off.
# Settings that `_meaning` ignores: `_check_leaf` checks their effect, or they change only rounding
# or the first steps.
_READINGS = ("layout", "dimension_numbers", "ns_dtype", "bias_correction")


class _Route(NamedTuple):
    """The stages that one leaf passes."""

    leaf: Leaf
    path: str
    dtype: torch.dtype
    stages: dict[str, Stage]

    def core(self) -> dict[str, Stage]:
        """The stages of the optimizer itself, without the guards and clips that a user adds."""
        stages = {name: x for name, x in self.stages.items() if not (x.linear or _is_schedule(x))}
        if own := {name: x for name, x in stages.items() if is_torchs(x)}:
            return own
        keyed = [i for i, x in enumerate(stages.values()) if x.has_moments or _has_key(x)]
        return dict(list(stages.items())[keyed[0] : keyed[-1] + 1]) if keyed else {}

    def slots(self, lr: float = 1.0) -> Iterator[tuple[str, str, float]]:
        """For each slot: torch's name, gradtx's key, and the factor from torch's value to ours."""
        factor, seen = 1.0, set[str]()
        for name, stage in self.core().items():
            for theirs, slot in torch_names(stage).items():
                if theirs == "step" or theirs not in seen:
                    yield theirs, f"{name}/{slot}/{self.path}", 1 if theirs == "step" else factor
                seen.add(theirs)
            factor *= -lr if stage.rate_factor == "learning_rate" else 1


def _has_key(stage: Stage) -> bool:
    return any(limit.key for _, limit in stage.hyperparams.values())


def _is_schedule(stage: Stage) -> bool:
    values = (value for value, _ in stage.hyperparams.values())
    return bool(stage.rate_factor) and not _has_key(stage) and any(map(follows_schedule, values))


def _routes(state: State) -> dict[str, _Route]:
    layout, named = state._plan.layout, list(zip(state._plan.names, state._stages, strict=True))
    routes = {}
    for group in layout.groups:
        stages = dict(named[i] for i in sorted(group.stages))
        for leaf in group.leaves:
            path = layout.saved_paths[leaf.number]
            routes[leaf.names[0]] = _Route(leaf, path, group.dtype, stages)
    return routes


def _meaning(stages: Sequence[Stage], group: Group) -> list[Any]:
    """What the stages compute, apart from the numbers that the group gives them."""

    def decays(stage: Stage) -> bool:
        keys = [limit.key and limit.key.name for _, limit in stage.hyperparams.values()]
        return keys == ["weight_decay"]

    return [
        (
            rule_of(x),
            {} if is_torchs(x) else {k: v for k, v in x.settings.items() if k not in _READINGS},
        )
        for x in stages
        if (group.get("weight_decay") or not decays(x)) and not isinstance(x, NoEmbeddings)
    ]


def check_match(state: State, groups: ByName, resumes: bool) -> None:
    """Raise unless the chain computes what torch's optimizer does, for each leaf in `groups`."""
    checked = set()
    for name, route in _routes(state).items():
        if (group := groups.get(name)) is None:
            continue
        kind, core = kind_of(group), list(route.core().values())
        what = f"torch's {kind.classes[0].__name__}"
        _check_leaf(state._plan.layout, route, core, what)
        if (pair := (id(route.stages), id(group))) in checked:
            continue
        checked.add(pair)
        equals = [] if group.get("maximize") else [tx._stages for tx in kind.equals(group)]
        if any(map(is_torchs, core)):
            equals = [
                tuple(
                    kind.exact(
                        Build({"decoupled_weight_decay": 0} | dict(group), needs_of([group]))
                    )
                )
            ]
        if _meaning(core, group) not in [_meaning(stages, group) for stages in equals]:
            like = (
                f"the stages {_shown(equals[0], group)}"
                if equals
                else "no chain of optax's transforms"
            )
            raise ValueError(
                f"with these options {what} is {like}, and {route.path!r} has "
                f"{_shown(core, {'weight_decay': 1})}; use the same stages, or gx.from_torch"
            )
        schedules = [key for key, (x, _) in state._chain.declared.items() if follows_schedule(x)]
        if resumes and schedules and not kind.counts:
            raise ValueError(
                f"{what} keeps no step, so the schedule of {schedules[0]} would start again; use "
                "one of torch's schedulers, or shift the schedule and pass strict=False"
            )


def _shown(stages: Sequence[Stage], group: Group) -> str:
    def one(stage: Stage) -> str:
        settings = _meaning([stage], group)[0][1]
        return f"{stage.factory}({', '.join(f'{k}={v}' for k, v in settings.items())})"

    return f"[{', '.join(one(stage) for stage in stages if _meaning([stage], group))}]"


def _check_leaf(layout: Layout, route: _Route, core: Sequence[Stage], what: str) -> None:
    if route.dtype.is_complex and any(set(torch_names(x)) - {"momentum_buffer"} for x in core):
        raise ValueError(
            f"{what} scales the real and imaginary parts of {route.path!r} apart, and this chain "
            "scales them together; use gx.from_torch"
        )
    for stage in (
        x for x in core if isinstance(x, Matrixwise) and x.options.get("consistent_rms", 0) is None
    ):
        (stack,) = stacks(layout, [route.leaf], stage.layout, stage.dimension_numbers).values()
        if stack.fans != route.leaf.whole[::-1]:
            raise ValueError(
                f"{what} reads {route.path!r} as (out, in), and this chain does not, so their "
                'steps differ in size; give it layout="torch", or use gx.from_torch'
            )


def _inward(theirs: str, value: Any, route: _Route) -> Any:
    """Convert a value of torch's state, which torch calls `theirs`, to gradtx's form."""
    if theirs == "step":
        return torch.tensor(int(value), device="cpu")
    value = value.to_dense() if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    return torch.view_as_real(value) if value.is_complex() > route.dtype.is_complex else value


def _outward(theirs: str, value: Tensor, param: Tensor) -> Tensor:
    """The inverse of `_inward`."""
    if theirs == "step":
        return value.to("cpu", torch.float32)
    return torch.view_as_complex(value) if param.is_complex() and value.ndim > param.ndim else value


def take_out(
    state: State, entries: dict[str, Tensor], params: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """Remove the entries that torch has a name for, and return them by leaf under that name."""
    return {
        name: {
            theirs: _outward(theirs, entries.pop(key), params[name])
            for theirs, key, _ in route.slots()
            if key in entries
        }
        for name, route in _routes(state).items()
    }


def put_in(state: State, by_name: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `take_out`: pop torch's names from `by_name`, and return flat entries."""
    entries: dict[str, Any] = {}
    for name, route in _routes(state).items():
        own, slots = by_name.get(name, {}), list(route.slots())
        entries |= {key: _inward(x, own[x], route) for x, key, _ in slots if x in own}
        for theirs, *_ in slots:
            own.pop(theirs, None)
    return entries


def may_lack(key: str) -> bool:
    """Whether torch's own optimizer may have no such entry for a parameter."""
    return "/" in key or key in OPTIONAL


def refuse_underflow(state: State, entries: Mapping[str, Any]) -> None:
    """Raise if a float16 second moment is 0 where the first is not, as the step would be huge."""
    if not any(getattr(value, "dtype", None) is torch.float16 for value in entries.values()):
        return
    for route in _routes(state).values():
        found = {theirs: entries.get(key) for theirs, key, _ in route.slots()}
        first, second = found.get("exp_avg"), found.get("exp_avg_sq")
        if (
            isinstance(first, Tensor)
            and isinstance(second, Tensor)
            and (second.dtype, second.shape) == (torch.float16, first.shape)
            and local(first)[local(second) == 0].any()
        ):
            raise ValueError(
                f"the second moment of {route.path!r} has underflowed to 0 in float16, so the next "
                "step would be huge; load the moments in float32 or bfloat16, or start without them"
            )


def from_torch(state: State, saved: ByName, groups: ByName) -> dict[str, Any]:
    """Checkpoint entries from torch's state. `saved` and `groups` are keyed by parameter name."""
    # Keep state that torch lacks, such as the loss scale, but drop an open window.
    present = local_entries(state)
    entries: dict[str, Any] = split(state._plan, present)[1]
    entries |= {key: torch.zeros_like(x) for key, x in entries.items() if key.startswith(WINDOW)}
    routes, longest = _routes(state), 0
    for name, route in routes.items():
        group, own = groups.get(name, {}), saved.get(name, {})
        entries |= {key.removeprefix(SHARED): x for key, x in own.items() if key.startswith(SHARED)}
        own = {key: value for key, value in own.items() if value is not None and "/" not in key}
        longest, used = max(longest, step := int(own.get("step", 0))), {"step"}
        for theirs, key, factor in route.slots(float(group.get("lr", 1))) if group else ():
            used.add(theirs)
            if theirs in own or theirs == "step":
                value = _inward(theirs, own.get(theirs, 0), route)
                entries[key] = value if factor == 1 else value * factor
            elif step and key in present and (theirs not in OPTIONAL or group[OPTIONAL[theirs]]):
                raise ValueError(f"torch's state for {name!r} lacks {theirs!r}")
            else:
                entries.pop(key, None)
        entries |= _implied(route, own, present)
        entries |= {f"{key}/{name}": value for key, value in own.items() if key not in used}
    # Pass on the entries of unknown parameters, so that loading reports them.
    entries |= {f"{k}/{name}": x for name in saved.keys() - routes for k, x in saved[name].items()}
    refuse_underflow(state, entries)
    return entries | {VERSION_KEY: torch.tensor(VERSION), outcomes.STEP: torch.tensor(longest)}


def _implied(route: _Route, own: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    """The `count` and `started` entries that a momentum buffer of torch's SGD or Muon implies."""
    if (buffer := own.get("momentum_buffer")) is None or "step" in own:
        return {}
    values = {"count": _LONG_AGO, "started": float(local(buffer.to_dense()).any())}
    keys = {
        f"{x}/{slot}/{route.path}": value for x in route.core() for slot, value in values.items()
    }
    return {key: torch.tensor(value, device="cpu") for key, value in keys.items() if key in present}


def to_torch(
    state: State, groups: ByName, params: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """By name, the state that torch's optimizer with these groups keeps."""
    entries = joined(state_dict(state, full=state._plan.layout.topology.scatter))
    result: dict[str, dict[str, Tensor]] = {}
    for name, route in _routes(state).items():
        if (group := groups.get(name)) is None:
            continue
        own = {"step": _outward("step", entries[outcomes.STEP], params[name])}
        own = own if kind_of(group).counts else {}
        for theirs, key, factor in route.slots(float(group["lr"])):
            if key in entries and (theirs not in OPTIONAL or group[OPTIONAL[theirs]]):
                value = values_of(entries[key])
                value = value.to(torch.promote_types(value.dtype, torch.float32))
                own[theirs] = _outward(
                    theirs, value if factor in (0, 1) else value / factor, params[name]
                )
        started = (entries.get(f"{stage}/started/{route.path}", 1) for stage in route.core())
        # torch makes its state at a parameter's first gradient. Only Adagrad's is there before.
        result[name] = own if (own.get("step", 1) and all(started)) or "sum" in own else {}
    return result


def values_from_torch(group: dict[str, Any]) -> dict[str, Any]:
    """A group's keys for optax's formulas: Adagrad's eps is squared, to go inside the root."""
    return group | {"eps": group["eps"] ** 2} if "lr_decay" in group else group


def values_to_torch(group: Group, by_leaf: ByName, exact: bool) -> dict[str, Any]:
    """The keys for one of torch's groups, from those of its leaves."""
    values = {}
    keys = {key for own in by_leaf.values() for key in own} | {"weight_decay", "momentum"}
    for key in (keys - {"params", "param_names"}) & group.keys():
        off = 0.0 if key in ("weight_decay", "momentum") else group[key]
        found = {own.get(key, off): name for name, own in by_leaf.items()}
        if len(found) > 1:
            raise ValueError(
                f"the chain's {key} differs between {sorted(found.values())}, which torch's "
                "optimizer has in one group; give it a group for each value"
            )
        (value,) = found
        values[key] = (
            type(group[key])(value) if key == "ns_steps" or type(group[key]) is bool else value
        )
    if "lr_decay" in group and not exact:
        values["eps"] = math.sqrt(values["eps"])
    return values
