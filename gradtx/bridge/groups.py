"""Param groups as a view of the chain's hyperparameters, under torch's keys."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.bridge.keys import KEYS, OPTIONS, CannotHonour, check_options, no_stage_for
from gradtx.bridge.parameters import ParamGroups, identical, values_in
from gradtx.bridge.targets import Target, find_targets, with_arrays
from gradtx.core.chain import Chain
from gradtx.core.hyperparams import (
    NUMBER,
    Curve,
    check_value,
    entries_of,
    follows_schedule,
    is_tree,
    scheduled,
    tensors_in,
)
from gradtx.core.plan import Plan

_WATCHED = (*KEYS, *OPTIONS)
_OFF_AT_ZERO = ("lr", "weight_decay", "momentum")
_AHEAD = 256  # Steps of a built-in schedule that are worked out at once.


class Groups:
    """The chain's inputs, as the groups' keys have them now.

    Until a host gives a key a value, it shows the chain's. `shown` remembers those, by group.
    """

    def __init__(
        self,
        chain: Chain,
        plan: Plan,
        names: Sequence[Sequence[str]],
        rates: Sequence[int],
        shown: Sequence[dict[str, Any]],
    ) -> None:
        self.layout = layout = plan.layout
        self.shown = [dict(shown[i]) if i < len(shown) else {} for i in range(len(names))]
        self.targets = find_targets(chain, plan, names, rates)
        self.chain = with_arrays(chain, self.targets)
        numbers = self.chain.numbers_for(plan, made_it=True)
        self.numbers = tuple(x.copy() if isinstance(x, np.ndarray) else x for x in numbers)
        self.tensors = dict(self.chain.tensors)
        self.keys = [key for key in KEYS if key == "lr" or any(key in own for own in self.targets)]
        self.scheduled = [
            (i, key)
            for i, key, targets in self._slots()
            if any(follows_schedule(chain.declared[target.name][0]) for target in targets)
        ]
        self.fixed: Collection[str] = ()  # Set by `set_hyperparams` in a way that no key can say.
        places = {n: g.stages for g in layout.groups for leaf in g.leaves for n in leaf.names}
        reaching = [{place for name in own for place in places.get(name, ())} for own in names]
        self._stages = [[chain.stages[place] for place in sorted(own)] for own in reaching]
        self._seen: list[Any] = [None] * len(names)
        self._values: list[Any] = []  # All that the groups held then, unless one is mutable.
        self._tables: dict[str, tuple[int, list[float]]] = {}

    def _slots(self) -> Iterator[tuple[int, str, list[Target]]]:
        return ((i, key, own[key]) for i, own in enumerate(self.targets) for key in own)

    def show(self, groups: ParamGroups, step: int, keys: Iterable[tuple[int, str]]) -> None:
        """Give the chain's values to those of these keys that the host has not set."""
        for i, key in keys:
            if key not in groups[i] or _plain(groups[i][key]) == self.shown[i].get(key):
                groups[i][key] = self.shown[i][key] = self.own(i, key, step)
                if self._seen[i]:
                    self._seen[i] = tuple(map(groups[i].get, _WATCHED))
        self._values = self._values and values_in(groups)

    def own(self, i: int, key: str, step: int = 0) -> Any:
        """The chain's value. A group that no such stage reaches shows 0, or else another's."""
        for own in (self.targets[i], *(() if key in _OFF_AT_ZERO else self.targets)):
            if key in own:
                first = self._value(own[key][0], step)
                return (first, self._value(own[key][1], step)) if key == "betas" else first
        return 0.0

    def _value(self, target: Target, step: int) -> float:
        name, value = target.name, self.chain.declared[target.name][0]
        if not follows_schedule(value):
            return target.shown
        value = next(filter(callable, entries_of(value)))
        if isinstance(value, Curve) and self.chain.forms[name].first not in self.chain.schedules:
            start, table = self._tables.get(name, (0, []))
            if not 0 <= step - start < len(table):
                start, table = self._tables[name] = step, value(range(step, step + _AHEAD))
            return table[step - start]
        at = torch.full((), step, dtype=torch.int64, device=self.layout.home)
        return float(scheduled(name, value, NUMBER, at))

    def read(self, groups: ParamGroups) -> None:
        """Follow the keys that have changed since the last call: all of them, or none."""
        if identical(values := values_in(groups), self._values):
            return
        now = [tuple(map(group.get, _WATCHED)) for group in groups]
        accepted, mutable = [], False
        for i, (group, seen) in enumerate(zip(groups, self._seen, strict=True)):
            pairs = zip(_WATCHED, now[i], seen or now[i], strict=True)
            changed = [
                key
                for key, new, old in pairs
                if new is not None and not (seen and _is_same(new, old))
            ]
            for key in filter(KEYS.__contains__, changed):
                mutable |= not _is_same(group[key], group[key])
                if (value := _plain(group[key])) != self.shown[i].get(key):
                    self._check(i, key, value)
                    accepted.append((i, key, value))
            if changed and changed != ["lr"] and self._stages[i]:
                check_options(group, self._stages[i])
        numbers = list(self.numbers)
        for i, key, value in accepted:
            for target in self.targets[i].get(key, ()):
                at, number = self.chain.forms[target.name].first, target.pick(value) * target.share
                if isinstance(numbers[at], np.ndarray):
                    numbers[at][target.leaves] = number
                else:
                    numbers[at] = float(number)
                self.tensors.pop(at, None)
                self.shown[i].pop(key, None)
        self.numbers, self._seen, self._values = tuple(numbers), now, [] if mutable else values

    def _check(self, i: int, key: str, value: Any) -> None:
        targets = self.targets[i].get(key, ())
        if not targets and self._stages[i] and (value or key == "lr"):
            raise no_stage_for(key, value, i)
        if (key == "betas") != (isinstance(value, tuple) and len(value) == 2):
            kind = "a pair of numbers" if key == "betas" else "a number"
            raise ValueError(f"{key} of group {i} must be {kind}, not {value}")
        for target in targets:
            declared, limit = self.chain.declared[target.name]
            tensors = tensors_in(declared) if is_tree(declared) or not target.whole else ()
            if follows_schedule(declared) or tensors:
                kind = "schedule" if follows_schedule(declared) else "tensor"
                raise CannotHonour(
                    f"{key} was set to {value}, but the chain has its own "
                    f"{kind} for {target.name}; leave "
                    "the key alone and drop the host's scheduler, or give the chain a number there"
                )
            if target.name in self.fixed:
                raise CannotHonour(
                    f"{key} was set to {value}, but gx.set_hyperparams has set {target.name} apart "
                    f"from the rest of group {i}; give its parameters a group of their own"
                )
            check_value(f"{key} of group {i}", target.pick(value), limit)

    def hyperparams(self, *, uniform: bool) -> dict[str, float]:
        """What the keys have set. One that differs by leaf gives its first, or is left out."""
        found: dict[str, float] = {}
        for i, key, targets in self._slots():
            for target in () if key in self.shown[i] else targets:
                values = np.atleast_1d(self.numbers[self.chain.forms[target.name].first])
                if len(values) and (not uniform or (values == values[0]).all()):
                    found.setdefault(target.name, float(values[0]))
        return {name: value for name, value in found.items() if name not in self.fixed}

    def by_leaf(self, groups: ParamGroups) -> dict[str, dict[str, Any]]:
        """For each leaf's name, the keys as a group that held it alone would have them."""
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        for i, key, targets in self._slots():
            for target in targets:
                leaves, value = self.layout.reaching(target.place), _plain(groups[i][key])
                values = np.broadcast_to(target.pick(value) * target.share, target.leaves.shape)
                for place, number in zip(target.leaves, values.tolist(), strict=True):
                    own = found[leaves[place].names[0]]
                    own[key] = (*own.get(key, ()), number) if key == "betas" else number
        return dict(found)

    def write(self, groups: ParamGroups, values: Mapping[str, float]) -> set[str]:
        """Set hyperparameters through the keys. Returns those that the keys now say in full."""
        written: Counter[str] = Counter()  # Leaves, by hyperparameter.
        places: dict[str, int] = {}
        for i, key, targets in self._slots():
            for part in range(len(KEYS[key][0])):
                alike = [target for target in targets if target.part == part]
                wanted = [values.get(target.name, np.nan) for target in alike]
                largest = max(wanted, key=abs)
                pairs = zip(alike, wanted, strict=True)
                if all(np.allclose(largest * t.share, x, rtol=1e-12, atol=0) for t, x in pairs):
                    pair = groups[i][key]
                    groups[i][key] = (
                        (*pair[:part], largest, *pair[part + 1 :]) if key == "betas" else largest
                    )
                    written.update({target.name: len(target.leaves) for target in alike})
                    places |= {target.name: target.place for target in alike}
        return {name for name, n in written.items() if n == len(self.layout.reaching(places[name]))}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value


def _is_same(a: Any, b: Any) -> bool:
    """Tensors and lists can change in place, so they never count as the same."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return not isinstance(a, Tensor | list) and not isinstance(b, Tensor | list) and a == b
