"""`migrate`: converts a checkpoint of any release to the newest format, which the loader takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint.counts import SEEN, is_leaf_count
from gradtx.checkpoint.folders import as_in_folder
from gradtx.checkpoint.schema import VERSION, VERSION_KEY

Entries = dict[str, Any]


def _from_format_1(saved: Entries) -> Entries:
    """Drop the counts that format 1 never had, which `dcp.load` has left unfilled."""
    return {k: x for k, x in saved.items() if k != SEEN and not is_leaf_count(k, saved)}


# From each format to the next. Format 3 has only gained entries, which may be missing.
_MIGRATIONS: dict[int, Callable[[Entries], Entries]] = {1: _from_format_1, 2: dict}


def migrate(saved: Any) -> Entries:
    """The entries of one state, in the newest format. They are not copies."""
    version = saved.get(VERSION_KEY) if isinstance(saved, Mapping) else None
    if not isinstance(version, Tensor) or version.numel() != 1 or version.is_meta:
        raise ValueError(f"this is not a gradtx checkpoint: it has no {VERSION_KEY!r} entry")
    if (number := version.item()) not in (*_MIGRATIONS, VERSION):
        cure = "upgrade gradtx" if number > VERSION else "it is damaged"
        raise ValueError(
            f"the checkpoint has format version {number}, and this release reads up to {VERSION}; "
            f"{cure}"
        )
    entries = as_in_folder({str(key): value for key, value in saved.items()})
    for older in range(int(number), VERSION):
        entries = _MIGRATIONS[older](entries)
    return entries | {VERSION_KEY: torch.tensor(VERSION, device="cpu")}


def migrate_group(version: Tensor, group: Entries, decay: float | None) -> Entries:
    """A param group that was saved in format `version`, converted to the newest format.

    `decay` is the chain's own weight decay, if that comes after the learning rate, as Adafactor's
    does. Up to format 2 the key holds that number itself; from format 3 the rate multiplies it.
    """
    if decay is None or version > 2 or "weight_decay" not in group:
        return group
    old = (group := dict(group)).pop("weight_decay")
    return group if old == decay else group | {"weight_decay": old / (group["lr"] or 1)}
