"""Following an optimizer's parameters, which hosts replace, move, add, freeze and unfreeze."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import chain, count
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradtx.distributed.dtensors import is_dtensor
from gradtx.internals import registries
from gradtx_kernels.internals import lookalike_test

ParamGroups = Sequence[dict[str, Any]]


def unused(name: str, taken: Container[str]) -> str:
    """torch lets names repeat, as when each group has the `named_parameters()` of one layer."""
    return next(x for x in chain([name], (f"{name}_{n}" for n in count(1))) if x not in taken)


def names_by_id(by_name: Mapping[str, Tensor]) -> dict[int, str]:
    return {id(p): name for name, p in by_name.items()}


def values_in(dicts: Iterable[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, dicts)))


def identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def ids_in(groups: ParamGroups) -> set[int]:
    return {id(p) for group in groups for p in group["params"]}


def _trains(p: Tensor) -> bool:
    """A lazy module's parameters have no shape until its first forward."""
    return not is_lazy(p) and (p.requires_grad or p.grad is not None)


class Parameters:
    """Each has a name for good: the module's, the one it was given, or else a number."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self.model = model
        self.named = model is not None
        self.names: list[list[str]] = []  # By group.
        self.by_name: dict[str, Tensor] = {}  # Those in the groups, and those that are waiting.
        self.trained: dict[str, Tensor] = {}  # Those with state, which freezing does not take.
        self._of_model: dict[str, Tensor] = {}
        self._placed: set[str] = set()  # The module's that have been in a group.
        self._late: set[str] = set()  # The module's that have waited, frozen, outside the groups.
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listed": [], "_fits": None}

    def forget(self) -> None:
        """Have the next `changed` say yes."""
        self._listed: list[Any] = []
        self._fits: Callable[..., bool] | None = None

    def remember(self, groups: ParamGroups) -> None:
        """From here on, `changed` compares with what there is now."""
        self._registries = registries(self.model) if self.model is not None else []
        self._dormant = [p for name, p in self.by_name.items() if name not in self.trained]
        self._listed = self._watched(groups)
        self._fits = lookalike_test(list(self.by_name.values()))

    def changed(self, groups: ParamGroups) -> bool:
        """On every step, so it is a few native loops."""
        return not (
            self._fits
            and identical(self._watched(groups), self._listed)
            and self._fits(*self.by_name.values())
            and not any(grad is not None for grad in map(attrgetter("grad"), self._dormant))
        )

    def _watched(self, groups: ParamGroups) -> list[Any]:
        lists = map(itemgetter("params"), groups)
        # Each group's parameters, and then the group itself.
        members = chain.from_iterable(chain.from_iterable(zip(lists, zip(groups), strict=True)))
        return [*members, *values_in(self._registries)]

    def follow(self, groups: ParamGroups) -> None:
        """Name what the groups and the module hold now."""
        if self.model is not None:
            self._follow_model(self.model, groups)
        names, by_name = self._named(groups)
        held = ids_in(groups)
        # One that a host has taken out of its group stays out.
        self._placed = {*self._placed, *chain(*self.names)} & self._of_model.keys()
        waiting = {
            name: p
            for name, p in self._of_model.items()
            if id(p) not in held and name not in by_name and name not in self._placed
        }
        self.names, self.by_name = names, by_name | waiting
        self.named |= any(group.get("param_names") for group in groups)
        self.train(name for name, p in self.by_name.items() if _trains(p))

    def _named(self, groups: ParamGroups) -> tuple[list[list[str]], dict[str, Tensor]]:
        known, held = names_by_id(self._of_model) | names_by_id(self.by_name), ids_in(groups)
        for group, before in zip(groups, self.names, strict=False):
            if len(before) == len(group["params"]):
                for p, name in zip(group["params"], before, strict=True):
                    # One that has taken another's place takes its name, and so its state.
                    if id(self.by_name[name]) not in held:
                        known.setdefault(id(p), name)
        taken = {name for key, name in known.items() if key in held} | self._of_model.keys()
        numbers = (n for n in map(str, count()) if n not in taken and n not in self.by_name)
        for group in groups:
            given = group.get("param_names", ())
            for j, p in enumerate(group["params"]):
                if id(p) not in known:
                    known[id(p)] = unused(given[j], taken) if j < len(given) else next(numbers)
                    taken.add(known[id(p)])
        names = [[known[id(p)] for p in group["params"]] for group in groups]
        return names, {known[id(p)]: p for group in groups for p in group["params"]}

    def _follow_model(self, model: torch.nn.Module, groups: ParamGroups) -> None:
        """Put the module's new parameters in the places of those that they replace."""
        now: dict[str, Tensor] = dict(model.named_parameters())
        for name, old in self._of_model.items():
            if name in now and is_dtensor(old) and not is_dtensor(now[name]):
                now[name] = old  # FSDP2 lends the module whole copies.
        kept, held = names_by_id(now), ids_in(groups)
        heirs = {id(p): now.get(name) for name, p in self._of_model.items() if id(p) not in kept}
        for group in groups if heirs else ():
            pairs = [(p, heirs.get(id(p), p)) for p in group["params"]]
            group["params"][:] = [
                new for old, new in pairs if new is old or (new is not None and id(new) not in held)
            ]
        for name, p in self.by_name.items():
            if (heir := heirs.get(id(p))) is not None:
                self.by_name[name] = heir
        self._of_model = now

    def train(self, names: Iterable[str]) -> None:
        """Keep state for these too."""
        wanted = {*names, *self.trained}
        self.trained = {name: p for name, p in self.by_name.items() if name in wanted}

    def in_model_order(self) -> list[str]:
        known = names_by_id(self.by_name)
        return [known.get(id(p), name) for name, p in self._of_model.items()]

    def join(self, groups: ParamGroups, homes: Mapping[str, int]) -> None:
        """Put those that were waiting, and are now trained, in these groups or else the first."""
        waiting = self.by_name.keys() - chain(*self.names)
        joining = [name for name in self.trained if name in waiting]
        # Checkpoints without names go by the module's order, whenever a layer was unfrozen.
        order = {name: i for i, name in enumerate(self.in_model_order())}
        for i in {homes.get(name, 0) for name in joining}:
            names = [*self.names[i], *(name for name in joining if homes.get(name, 0) == i)]
            names.sort(key=lambda name: order.get(name, len(order)))
            self.names[i], groups[i]["params"][:] = names, [self.by_name[name] for name in names]
        self._late |= waiting - self.trained.keys()

    def release(self, groups: ParamGroups, params: Iterable[Tensor]) -> None:
        """Free these for a new group. Only one that joined another by itself may leave it."""
        moving = {id(p) for p in params} & ids_in(groups)
        if not moving <= {id(p) for name, p in self.by_name.items() if name in self._late}:
            raise ValueError("some parameters appear in more than one parameter group")
        for group in groups:
            group["params"][:] = [p for p in group["params"] if id(p) not in moving]
