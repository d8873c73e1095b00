"""Loading from the folders of `torch.distributed.checkpoint`.

`dcp.load` fills the entries of a fresh state by key. It refuses a folder that lacks one, and passes
over the folder's others. But whether leaves have their own counts is the folder's to say, so the
version entry tells the planner which to read.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.counts import SEEN, is_leaf_count
from gradtx.checkpoint.schema import VERSION_KEY
from gradtx.internals import before_dcp_plans

_ABSENT = -1  # In a count that the folder does not have.


class Marker(Tensor):
    """An entry that only `dcp` tells from a plain tensor. Operations and pickles give those."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.clone().as_subclass(type(self))


class _Version(Marker):
    counts: Collection[Tensor] = ()  # Those of the state's entries that a folder may lack.
    group_keys: Collection[str] = ()  # The same among the keys of an optimizer's param groups.
    found: Mapping[str, Tensor] = {}  # The folder's counts that the state had no entry for.

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """The planner asks every tensor for it, before it compares any keys."""
        before_dcp_plans(self._follow)
        return super().device

    def _follow(self, wanted: dict[str, Any], folder: Collection[str]) -> None:
        own = next((key for key, value in wanted.items() if value is self), None)
        if own is None or own not in folder:
            return
        start, counts = own.removesuffix(VERSION_KEY), set(map(id, self.counts))
        groups = tuple(
            f"{own[:i]}param_groups." for i in range(len(own)) if own[i:][:6] == "state."
        )
        for key in [key for key in wanted if key not in folder]:
            if id(wanted[key]) in counts:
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


def as_in_folder(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The same once it has filled them: with the folder's counts, and no others."""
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
