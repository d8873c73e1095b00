"""Param groups as a view of the chain's hyperparameters, under torch's keys."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradtx.bridge.group_stages import GroupStages, is_idle
from gradtx.bridge.keys import CURES, OPTIONS, CannotHonour
from gradtx.bridge.parameters import ParamGroups
from gradtx.bridge.rates import TensorRates
from gradtx.bridge.targets import Target, by_leaf, is_rate
from gradtx.core.chain import Chain
from gradtx.core.hyperparams import (
    NUMBER,
    Curve,
    Key,
    check_value,
    entries_of,
    follows_schedule,
    scheduled,
)
from gradtx.core.plan import Plan
from gradtx.layout.snapshot import Snapshot, stale
from gradtx.runtime.executors.capture import cannot_capture

Values = dict[str, Any]  # A group's keys, as numbers and tuples of them.
# What a group shows for a key that has an effect only in other groups.
_OFF = {"weight_decay": 0.0, "momentum": 0.0, "betas": (0.0, 0.0)}
_AHEAD = 256  # Steps of a built-in schedule that are worked out at once.


class Groups:
    """The chain's inputs, as a function of the groups' keys.

    A key starts at the chain's value, which `shown` remembers. While the key holds that value, the
    chain's own values apply. Any other value scales those of the group's leaves in proportion.
    """

    def __init__(
        self, chain: Chain, plan: Plan, names: Sequence[Sequence[str]], targets: Sequence[Target]
    ) -> None:
        self.layout, self.chain, self.targets = plan.layout, by_leaf(chain, targets), targets
        self._own = self.numbers = self.chain.numbers_for(plan, made_it=True)
        self.tensors = dict(self.chain.tensors)
        self.by_key: list[dict[str, list[Target]]] = [{} for _ in names]
        self.by_name: dict[str, list[Target]] = {}
        for target in targets:
            self.by_key[target.group].setdefault(target.key.name, []).append(target)
            self.by_name.setdefault(target.name, []).append(target)
        self._schedules = {x for x in self.by_name if follows_schedule(chain.declared[x][0])}
        self.scheduled = [x for x in targets if x.name in self._schedules and not x.key.follows]
        # Hyperparameters that `set_hyperparams` has set in a way that no key can express.
        self.fixed: Collection[str] = ()
        self.shown: list[Values] = []
        self.now: list[Values] = [{} for _ in names]  # Each group's keys at the last `read`.
        answered = (key for own in self.by_key for key in own)
        self._watched = {*CURES, *OPTIONS, *answered, "initial_lr"}
        # A snapshot of the groups' values at the last `read`. It is stale if any is mutable.
        self._values = stale()
        self._rates = TensorRates({}, {})
        self._tables: dict[str, tuple[int, list[float]]] = {}
        places = {n: g.stages for g in plan.layout.groups for x in g.leaves for n in x.names}
        self._stages = [
            GroupStages(chain, i, {places[name] for name in own if name in places})
            for i, own in enumerate(names)
        ]

    def show(self, groups: ParamGroups, step: int, before: "Groups | None") -> None:
        """Write the chain's values into the groups' keys.

        A key that already had an effect in `before` keeps its base value, as a scheduler may have
        read it.
        """
        keys = {key for own in self.by_key for key in own}
        for i, (group, own) in enumerate(zip(groups, self.by_key, strict=True)):
            old, answered = {}, set()
            if before and i < len(before.shown):
                old, answered = before.shown[i], before.by_key[i].keys() & own.keys()
            shown: Values = {"lr": 1.0} | {key: x for key, x in _OFF.items() if key in keys}
            for key in sorted(own, key=lambda key: key != "lr"):
                shown[key] = old[key] if key in answered else self._value(own[key], step, shown)
            for key, value in shown.items():
                if key not in group or _plain(group[key]) == old.get(key, self) != value:
                    group[key] = value
            self.shown.append(shown)
        for target in self.scheduled:
            if is_rate(target.key) and not self._scheduled(target.name, 0):
                # A scheduler multiplies `initial_lr`, so at 0 its changes could not be detected.
                groups[target.group].setdefault("initial_lr", 1.0)

    def _value(self, targets: Sequence[Target], step: int, shown: Values) -> Any:
        parts: dict[int | None, list[float]] = defaultdict(list)
        for x in [target for target in targets if not target.key.follows] or targets:
            number = self._scheduled(x.name, step) if x.name in self._schedules else x.largest
            parts[x.key.part].append(number / ((x.key.per_rate and shown["lr"]) or 1))
        keys = {target.key.part: target.key for target in targets}
        values = {part: keys[part].value(max(own, key=abs)) for part, own in parts.items()}
        size = max(2, len(values))
        return values[None] if None in values else tuple(values.get(i, 0.0) for i in range(size))

    def _scheduled(self, name: str, step: int) -> float:
        schedule = next(filter(callable, entries_of(self.chain.declared[name][0])))
        if isinstance(schedule, Curve) and self.chain.forms[name].first not in self.chain.schedules:
            start, table = self._tables.get(name, (0, []))
            if not 0 <= step - start < len(table):
                start, table = self._tables[name] = step, schedule(range(step, step + _AHEAD))
            return table[step - start]
        return float(scheduled(name, schedule, NUMBER, step))

    def advance(self, groups: ParamGroups, step: int) -> None:
        """Write the values that the chain's schedules have at `step` into the groups' keys."""
        up_to_date = self._values.holds()
        for target in self.scheduled:
            i, number = target.group, self._scheduled(target.name, step)
            for values in groups[i], self.shown[i], self.now[i]:
                _put(values, target.key, number)
        self._values = _snapshot(groups) if up_to_date else stale()

    def read(self, groups: ParamGroups, waits: bool = True) -> Collection[tuple[int, str]]:
        """Apply the keys that have changed since the last call, and return each as (group, key).

        If one is refused, none is applied. With `waits=False`, an `lr` that `inputs` reads on the
        device is not copied to the host, and keeps its last reading.
        """
        if self._values.holds():
            return ()
        raw = [{key: group[key] for key in self._watched.intersection(group)} for group in groups]
        unread = () if waits else [i for i in self._following(groups) if not raw[i]["lr"].is_cpu]
        now = [
            {
                key: self.now[i][key] if key == "lr" and i in unread else _plain(x)
                for key, x in own.items()
            }
            for i, own in enumerate(raw)
        ]
        changed = [
            (i, key)
            for i, (new, old) in enumerate(zip(now, self.now, strict=True))
            for key in new.keys() | old.keys()
            if new.get(key, self) != old.get(key, self)
        ]
        names: set[str] = set()
        for i, key in changed:
            self._check(i, key, now[i])
            names.update(target.name for target in self.by_key[i].get(key, ()))
            decays = self.by_key[i].get("weight_decay", ()) if key == "lr" else ()
            names.update(target.name for target in decays if target.key.per_rate)
        numbers, tensors = list(self.numbers), dict(self.tensors)
        for name in names - self._schedules:
            self._compute(name, now, numbers, tensors)
        self.numbers, self.tensors, self.now = tuple(numbers), tensors, now
        mutable = any(any(map(_is_mutable, own.values())) for own in raw)
        self._values = stale() if mutable else _snapshot(groups)
        self._follow_tensors(groups)
        return changed

    def inputs(self) -> Mapping[int, Tensor]:
        """The chain's inputs that are tensors, by their place."""
        if not self._rates.tensors:
            return self.tensors
        return self.tensors | self._rates.inputs(self.numbers)

    def _following(self, groups: ParamGroups) -> list[int]:
        """The groups whose `lr` is still the tensor that `inputs` reads on the device."""
        return [i for i, rate in self._rates.tensors.items() if groups[i].get("lr") is rate]

    def _follow_tensors(self, groups: ParamGroups) -> None:
        rates = {i: group.get("lr") for i, group in enumerate(groups)}
        tensors = {
            i: x
            for i, x in rates.items()
            if isinstance(x, Tensor) and x.device == self.layout.home and self._is_a_factor(i)
        }
        if list(tensors) != self._following(groups) or len(tensors) != len(self._rates.tensors):
            shares: dict[int, dict[int, np.ndarray]] = {i: {} for i in tensors}
            for target in (target for i in tensors for target in self.by_key[i].get("lr", ())):
                at = self.chain.forms[target.name].first
                share = shares[target.group].setdefault(at, np.zeros_like(self._own[at]))
                share[target.leaves] = self.shares(target)
            self._rates = TensorRates(tensors, shares)

    def _is_a_factor(self, i: int) -> bool:
        """Whether all that the group's `lr` does is to multiply its leaves' rates."""
        own = self.by_key[i]
        by_leaf = all(
            self.chain.forms[x.name].parts == () and x.name not in self.fixed
            for x in own.get("lr", ())
        )
        decays = any(target.key.per_rate for target in own.get("weight_decay", ()))
        return by_leaf and not decays and self._stages[i].follow_lr_alone

    def check_capturable(self, groups: ParamGroups) -> None:
        following = self._following(groups)
        shown = {target.group for target in self.scheduled if is_rate(target.key)}
        for i, group in enumerate(groups):
            for key in self._watched.intersection(group) - {"initial_lr"}:
                if _is_mutable(group[key]) and not (key == "lr" and i in following):
                    raise cannot_capture(f"the host reads {key} of group {i}; make it a number")
            if "initial_lr" in group and i not in (*following, *shown):
                raise cannot_capture(
                    f"a scheduler sets lr of group {i} on the host; make that a tensor on "
                    f"{self.layout.home}, or give the chain one of gradtx's schedules"
                )

    def _given(self, target: Target, values: Values) -> Any:
        """The number that a caller has given the target's key, or None."""
        key = target.key
        if key.name not in values or (values[key.name] is None and None not in key.words):
            return None
        value = _part(values, key)
        return None if value == _part(self.shown[target.group], key) else key.number(value)

    def _applied(self, target: Target, values: Values) -> np.ndarray | None:
        """The hyperparameter for each of the target's leaves, if a caller has set its key."""
        if (number := self._given(target, values)) is None:
            return None
        rate = values["lr"] if target.key.per_rate else 1
        return number * rate * self.shares(target)

    def shares(self, target: Target) -> np.ndarray:
        """Each leaf's value as a fraction of the value that the target's key shows."""
        shown = self.shown[target.group]
        base = target.key.number(_part(shown, target.key)) * (
            shown["lr"] if target.key.per_rate else 1
        )
        whole = not base or target.name in self._schedules
        return np.ones_like(target.own) if whole else target.own / base

    def _compute(
        self, name: str, now: Sequence[Values], numbers: list[Any], tensors: dict[int, Tensor]
    ) -> None:
        """Write the value that the keys give hyperparameter `name` into `numbers` and `tensors`."""
        form = self.chain.forms[name]
        at, applied = form.first, [(x, self._applied(x, now[x.group])) for x in self.by_name[name]]
        if form.parts is not None:
            places = slice(at, at + 1 + bool(form.parts))
            numbers[places] = arrays = [array.copy() for array in self._own[places]]
            for target, values in applied:
                # The second array says which leaves take a tensor in place of their number.
                for array, value in zip(arrays, (values, 0), strict=False):
                    if values is not None:
                        array[target.leaves] = value
            return
        found = {float(x) for t, values in applied for x in (t.own if values is None else values)}
        key = applied[0][0].key
        if len(found) > 1 and not key.follows:
            raise CannotHonour(
                f"{name} is one number for all parameters, but the groups' {key.name} are "
                f"{sorted(found)}; give all groups the same"
            )
        numbers[at] = self._own[at]
        if at in self.chain.tensors:
            tensors[at] = self.chain.tensors[at]
        if found and any(values is not None for _, values in applied):
            numbers[at] = max(found)
            tensors.pop(at, None)

    def _check(self, i: int, key: str, values: Values) -> None:
        """Raise if the chain cannot honour the value that group `i` has for `key`."""
        value, shown, targets = values.get(key), self.shown[i].get(key), self.by_key[i].get(key, ())
        if key == "initial_lr" or value is None or value == shown:
            return
        self._stages[i].check(key, values, bool(targets))
        numbers = type(value) is type(shown) is float
        if targets and not numbers and np.shape(value) != np.shape(shown or 0):
            kind = f"{len(shown)} numbers" if isinstance(shown, tuple) else "a number"
            raise ValueError(f"{key} of group {i} must be {kind}, not {value}")
        for target in targets:
            if (number := self._given(target, values)) is None:
                continue
            if target.name in self._schedules and not (is_idle(key, values) or target.key.follows):
                raise CannotHonour(
                    f"{key} was set to {value}, but the chain has its own schedule for "
                    f"{target.name}; make the framework's scheduler a constant one (for Trainer, "
                    'lr_scheduler_type="constant"), or give the chain a number there'
                )
            if target.name in self.fixed:
                raise CannotHonour(
                    f"{key} was set to {value}, but gx.set_hyperparams has set {target.name} apart "
                    f"from the rest of group {i}; give its parameters a group of their own"
                )
            if target.key.per_rate and any(is_rate(x.key) for x in self.scheduled):
                raise CannotHonour(
                    f"{key} was set to {value}, which the chain's schedule would have to scale; "
                    f"give the chain a schedule for {target.name}, or schedule lr with a scheduler"
                )
            check_value(f"{key} of group {i}", number, self.chain.declared[target.name][1])

    def in_force(self, name: str) -> np.ndarray | None:
        """A hyperparameter's value for each of its leaves, if a caller has set one of its keys."""
        applied = (self._given(x, self.now[x.group]) for x in self.by_name[name])
        if name in self._schedules or name in self.fixed or all(x is None for x in applied):
            return None
        return np.atleast_1d(self.numbers[self.chain.forms[name].first])

    def hyperparams(self, *, uniform: bool) -> dict[str, float]:
        """The hyperparameters that a caller has set through the keys.

        One that differs between leaves gives its first leaf's value, or with `uniform` is left out.
        """
        found = {name: self.in_force(name) for name in self.by_name}
        return {
            name: float(x[0])
            for name, x in found.items()
            if x is not None and len(x) and not (uniform and (x != x[0]).any())
        }

    def number(self, target: Target) -> float:
        """The current value of the target's key, as a number."""
        given = self._given(target, self.now[target.group])
        if given is None or target.name in self._schedules:
            return target.key.number(_part(self.shown[target.group], target.key))
        return given

    def of_leaves(self) -> dict[str, Values]:
        """For each leaf's name, the keys that a group holding only that leaf would have."""
        found: dict[str, Values] = defaultdict(dict)
        for target in (x for x in self.targets if not x.key.follows):
            leaves, key = self.layout.reaching(target.place), target.key
            values = self.number(target) * self.shares(target)
            for place, number in zip(target.leaves, values.tolist(), strict=True):
                own = found[leaves[place].names[0]]
                own.setdefault(key.name, self.shown[target.group][key.name])
                _put(own, key, number)
        return dict(found)

    def assign(self, groups: ParamGroups, numbers: Iterable[tuple[Target, float]]) -> None:
        for target, number in numbers:
            _put(groups[target.group], target.key, number)

    def write(self, groups: ParamGroups, values: Mapping[str, float]) -> Collection[str]:
        """Set hyperparameters through the keys. Returns the names that the keys fully express."""
        slots: dict[Any, list[Target]] = defaultdict(list)
        for target in self.targets:
            if not (target.key.follows or target.key.per_rate):
                slots[target.group, target.key[:2]].append(target)
        written: dict[str, list[Target]] = defaultdict(list)
        for alike in slots.values():
            wanted = [values.get(target.name, math.nan) for target in alike]
            largest = max(wanted, key=abs)
            if not any(map(math.isnan, wanted)) and all(
                np.allclose(largest * self.shares(target), x, rtol=1e-12, atol=0)
                for target, x in zip(alike, wanted, strict=True)
            ):
                self.assign(groups, [(alike[0], largest)])
                for target in alike:
                    written[target.name].append(target)
        return [
            name
            for name, own in written.items()
            if sum(len(x.leaves) for x in own) == len(self.layout.reaching(own[0].place))
        ]


def _snapshot(groups: ParamGroups) -> Snapshot:
    return Snapshot([groups, *(group.values() for group in groups)])


def _part(values: Values, key: Key) -> Any:
    return values[key.name] if key.part is None else values[key.name][key.part]


def _put(values: Values, key: Key, number: float) -> None:
    value = key.value(number)
    if key.part is not None:
        value = (*values[key.name][: key.part], value, *values[key.name][key.part + 1 :])
    values[key.name] = value


def _plain(value: Any) -> Any:
    if type(value) is float:  # First, as a scheduler has every group read on every step.
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value


def _is_mutable(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return type(value) is not float and isinstance(value, (Tensor, list))
