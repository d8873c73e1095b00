"""An optimizer's parameters, which callers replace, rename, move, add, freeze and unfreeze.

A parameter is identified by its object. Its name is what the module currently calls it, or else the
name that it was given.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import chain, count
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradtx.distributed.dtensors import is_dtensor
from gradtx.layout.paths import WRAPPERS
from gradtx.layout.snapshot import ModuleSnapshot, Snapshot, stale
from gradtx_kernels.internals import lookalike_test

ParamGroups = Sequence[dict[str, Any]]
_params_of = itemgetter("params")


def unused(name: str, taken: Container[str]) -> str:
    """`name`, with a number appended if it is taken.

    torch lets names repeat, as when each group has the `named_parameters()` of one layer.
    """
    return next(x for x in chain([name], (f"{name}_{n}" for n in count(1))) if x not in taken)


def held_in(groups: ParamGroups) -> set[Tensor]:
    return {p for group in groups for p in group["params"]}


def _trains(p: Tensor) -> bool:
    """Whether `p` needs state. A lazy parameter has no shape until the first forward."""
    return not is_lazy(p) and (p.requires_grad or p.grad is not None)


class Parameters:
    """Tracks an optimizer's parameters: their names, their groups and which have state.

    Methods replace its containers and never mutate them, so a shallow copy can undo a change.
    """

    def __init__(self, model: torch.nn.Module | None, owned: bool) -> None:
        """With `owned`, the groups hold all of `model`'s parameters. Else it only gives names."""
        self.model, self.owned = model, owned
        self.named = model is not None
        self.names: list[list[str]] = []  # By group.
        self.by_name: dict[str, Tensor] = {}
        self.trained: dict[str, Tensor] = {}  # Those that have state. Freezing does not drop it.
        self.repeated: list[str] = []  # Names that were given to more than one parameter.
        self._known: dict[Tensor, str] = {}  # Each parameter's name in the current state.
        self._of_model: dict[str, Tensor] = {}
        self._with_state: set[Tensor] = set()
        # Parameters that were put in a group automatically, and so may move to another.
        self._loose: set[Tensor] = set()
        self._module = stale()
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fits": None}

    def forget(self) -> None:
        """Make the next call of `changed` return True."""
        self._members = stale()
        self._fits: Callable[..., bool] | None = None

    def remember(self, groups: ParamGroups) -> None:
        """Record the current groups and parameters, for `changed` to compare with."""
        self._dormant = [p for name, p in self.by_name.items() if name not in self.trained]
        self._groups, self._lists = groups, list(map(_params_of, groups))
        self._members = Snapshot([groups, *self._lists])
        self._fits = lookalike_test(list(self.by_name.values()))

    def changed(self, groups: ParamGroups) -> bool:
        """Whether the groups or parameters differ from what `remember` recorded.

        It runs on every step, so it uses only a few native loops.
        """
        self.gather(groups)
        return not (
            self._fits
            and groups is self._groups
            and self._members.holds()
            and all(map(is_, map(_params_of, groups), self._lists))
            and self._fits(*self.by_name.values())
            and not (self._dormant and any(p.grad is not None for p in self._dormant))
        )

    def gather(self, groups: ParamGroups) -> None:
        """Follow the module: the groups get its new parameters, and lose those that it has lost."""
        if self.model is None or self._module.holds():
            return
        now: dict[str, Tensor] = dict(self.model.named_parameters())
        for name, old in self._of_model.items():
            if name in now and is_dtensor(old) and not is_dtensor(now[name]):
                now[name] = old  # FSDP2 has temporarily swapped in an unsharded copy.
        before = set(self._of_model.values())
        gone = before - set(now.values())
        new = {WRAPPERS.sub("", name): p for name, p in now.items() if p not in before}
        places = ((p, WRAPPERS.sub("", name)) for name, p in self._of_model.items() if p in gone)
        heirs = {p: new.pop(name) for p, name in places if name in new}
        if self.owned:
            self._regroup(groups, gone, heirs, new.values())
        self._inherit(heirs)
        self._of_model, self._module = now, ModuleSnapshot(self.model)
        self.forget()

    def _regroup(
        self,
        groups: ParamGroups,
        gone: set[Tensor],
        heirs: Mapping[Tensor, Tensor],
        new: Iterable[Tensor],
    ) -> None:
        held = held_in(groups)
        leaving = {p for p in gone if heirs.get(p, p) in held}
        for group in groups:
            group["params"][:] = [heirs.get(p, p) for p in group["params"] if p not in leaving]
        joining = [p for p in new if p not in held]
        groups[0]["params"] += joining
        self._loose = self._loose.union(joining)

    def _inherit(self, heirs: Mapping[Tensor, Tensor]) -> None:
        """Pass each replaced parameter's name and state to its replacement in `heirs`."""
        self._known = {heirs.get(p, p): name for p, name in self._known.items()}
        self._with_state = {heirs.get(p, p) for p in self._with_state}
        self._loose = {heirs.get(p, p) for p in self._loose}

    def follow(self, groups: ParamGroups) -> dict[str, str]:
        """Name the groups' current parameters. Returns a map from the state's names to the new."""
        self.gather(groups)
        held = held_in(groups)
        self._inherit(
            {
                old: p
                for group, before in zip(groups, self.names, strict=False)
                if len(before) == len(group["params"])
                for p, old in zip(group["params"], map(self.by_name.get, before), strict=True)
                if old is not None and old not in held and p not in self._known
            }
        )
        names = self._named(groups, held)
        self.names = [[names[p] for p in group["params"]] for group in groups]
        self.by_name = {names[p]: p for group in groups for p in group["params"]}
        self.named |= any(group.get("param_names") for group in groups)
        self._loose = self._loose & held
        self.train(name for name, p in self.by_name.items() if _trains(p))
        return {old: names[p] for p, old in self._known.items() if p in held}

    def _named(self, groups: ParamGroups, held: set[Tensor]) -> dict[Tensor, str]:
        names = {p: x for p, x in self._known.items() if p in held and x not in self._of_model}
        names |= {p: name for name, p in self._of_model.items()}
        taken, given = set(names.values()), []
        earlier = set(self._known.values())
        numbers = (n for n in map(str, count()) if n not in taken and n not in earlier)
        for group in groups:
            own = group.get("param_names", ())
            given += own
            for i, p in enumerate(group["params"]):
                if p not in names:
                    names[p] = unused(own[i], taken) if i < len(own) else next(numbers)
                    taken.add(names[p])
        self.repeated = (
            [] if self.model is not None else [x for x, n in Counter(given).items() if n > 1]
        )
        return names

    def train(self, names: Iterable[str]) -> None:
        """Add the parameters with these names to those that have state."""
        wanted = self._with_state.union(self.by_name[x] for x in names if x in self.by_name)
        self.trained = {name: p for name, p in self.by_name.items() if p in wanted}

    def settle(self, groups: ParamGroups, homes: Mapping[str, int]) -> None:
        """Commit the new names, and move automatically placed parameters to their `homes`.

        Call it once the state has those names.
        """
        first, self._known = not self._known, {p: name for name, p in self.by_name.items()}
        self._with_state = set(self.trained.values())
        moves = {p: homes.get(self._known[p], 0) for p in self._loose}
        # A checkpoint without names goes by the module's order.
        order = {p: i for i, p in enumerate(self._of_model.values())}
        for i, group in enumerate(groups):
            params = [p for p in group["params"] if p not in moves]
            if joining := [p for p, home in moves.items() if home == i]:
                params = sorted(params + joining, key=lambda p: order.get(p, len(order)))
            group["params"][:] = params
        self.names = [[self._known[p] for p in group["params"]] for group in groups]
        if first:  # As in torch, a parameter trained from the start cannot join a second group.
            self._loose = self._loose - self._with_state

    def in_model_order(self) -> list[str]:
        return list(self._of_model)

    def release(self, groups: ParamGroups, params: Iterable[Tensor]) -> None:
        """Take `params` out of their groups. Only automatically placed ones may leave."""
        moving = held_in(groups).intersection(params)
        if not moving <= self._loose:
            raise ValueError("some parameters appear in more than one parameter group")
        for group in groups:
            group["params"][:] = [p for p in group["params"] if p not in moving]
        self._loose = self._loose - moving
