"""Loading from the folders of `torch.distributed.checkpoint`.

`dcp.load` fills the entries of a fresh state by key. It refuses a folder that lacks one, and
ignores the folder's other keys. But only the folder knows whether leaves have their own counts, so
the version entry hooks into the planner and changes which keys it reads.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.counts import SEEN, is_leaf_count
from gradtx.checkpoint.overrides import PREFIX
from gradtx.checkpoint.schema import GROUPS, VERSION, VERSION_KEY
from gradtx.internals import before_dcp_plans

_ABSENT = -1  # The value of a count that the folder does not have.


class Marker(Tensor):
    """A tensor subclass that matters only to `dcp`. Operations and pickling give plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.clone().as_subclass(type(self))


class _Planning(Marker):
    """A version entry that changes which entries `dcp.load` reads."""

    found: Mapping[Any, Any] = {}  # The extra entries that it has made `dcp.load` read.

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """The hook into dcp's planner, which reads each tensor's device before comparing keys."""
        before_dcp_plans(self._follow)
        return super().device

    def _follow(self, wanted: dict[str, Any], folder: Collection[str]) -> None:
        raise NotImplementedError


class _Placeholder(_Planning):
    """Stands for the state of an optimizer that has made none yet."""

    make: Callable[[], Mapping[int, Mapping[str, Any]]]

    def _follow(self, wanted: dict[str, Any], folder: Collection[str]) -> None:
        own = next((key for key, value in wanted.items() if value is self), None)
        if own is None or own in folder:
            return
        del wanted[own]
        self.found, start = self.make(), own.removesuffix(VERSION_KEY)
        made = {f"{start}state.{i}.{k}": x for i, by in self.found.items() for k, x in by.items()}
        wanted.update(made)
        for version in (x for x in made.values() if isinstance(x, _Version)):
            version._follow(wanted, folder)


class _Version(_Planning):
    """A state's version entry. It skips entries that a folder may lack, and adds leaves' counts."""

    counts: Collection[Tensor] = ()  # The state's counts that a folder may lack.
    group_keys: Collection[str] = ()  # The param groups' keys that a folder may lack.
    extras: Collection[Tensor] = ()  # The entries that torch's own optimizer may not save.

    def _follow(self, wanted: dict[str, Any], folder: Collection[str]) -> None:
        own = next((key for key, value in wanted.items() if value is self), None)
        if own is None or not (own in folder or self.extras):
            return
        start, counts = own.removesuffix(VERSION_KEY), set(map(id, self.counts))
        extras = set(map(id, () if own in folder else self.extras))
        groups = tuple(
            f"{own[:i]}param_groups." for i in range(len(own)) if own[i:][:6] == "state."
        )
        for key in [key for key in wanted if key not in folder]:
            if id(wanted[key]) in extras or key.startswith(start + GROUPS):
                del wanted[key]
            elif key.startswith(start + PREFIX) and key.endswith(".key"):
                # Formats 1 and 2 have no entry for the hyperparameter `key`.
                wanted.pop(key).zero_()
            elif id(wanted[key]) in counts:
                wanted.pop(key).fill_(_ABSENT)
            elif key.startswith(groups) and any(f".{x}." in f"{key}." for x in self.group_keys):
                del wanted[key]
        theirs = {key.removeprefix(start) for key in folder if key.startswith(start)}
        unread = (key for key in theirs if start + key not in wanted and is_leaf_count(key, theirs))
        self.found = {key: torch.zeros((), dtype=torch.int64, device="cpu") for key in unread}
        wanted.update({start + key: count for key, count in self.found.items()})


def for_folders(entries: Mapping[str, Tensor], group_keys: Collection[str] = ()) -> dict[str, Any]:
    """A state's entries, for `dcp.load` to fill."""
    version = entries[VERSION_KEY].as_subclass(_Version)
    version.counts = [x for key, x in entries.items() if _is_optional(key, entries)]
    version.group_keys = group_keys
    return {**entries, VERSION_KEY: version}


def may_be_torchs(version: Tensor, extras: Collection[Tensor]) -> None:
    """Let `dcp.load` fill the other entries from a folder that one of torch's optimizers saved."""
    vars(version)["extras"] = extras


def placeholder(make: Callable[[], Mapping[int, Mapping[str, Any]]]) -> Tensor:
    """A version entry for an empty `state`. If `dcp.load` meets it, it fills what `make` gives."""
    version = torch.tensor(VERSION, device="cpu").as_subclass(_Placeholder)
    version.make = make
    return version


def as_in_folder(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The entries after `dcp.load` has filled them, with the folder's counts and no others."""
    absent = {
        key
        for key, value in saved.items()
        if _is_optional(key, saved) and isinstance(value, Tensor) and value.ndim == 0
        if not value.is_meta and value == _ABSENT
    }
    found = getattr(saved[VERSION_KEY], "found", {})
    return {key: value for key, value in {**saved, **found}.items() if key not in absent}


def _is_optional(key: str, keys: Collection[str]) -> bool:
    return key == SEEN or is_leaf_count(key, keys)
