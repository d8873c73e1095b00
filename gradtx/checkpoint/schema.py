"""Format 1: which entries a checkpoint has, and the few that differ from the state's tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core import ledger
from gradtx.core.hyperparams import IS_SET, VALUES
from gradtx.core.plan import declared_hyperparams
from gradtx.core.state import State
from gradtx.layout.paths import listed

VERSION, VERSION_KEY = 1, "format_version"
POSITION = "accumulate/position"
RANKS_KEPT = 256  # A fixed length, so that the entry fits any number of ranks.

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]


def small_entries(state: State, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that does not lie in chunks. These are not copies."""
    chunks = set(state._plan.chunks)
    entries = {VERSION_KEY: torch.tensor(VERSION)}
    entries |= {key: tensor.detach() for key, tensor in tensors.items() if key not in chunks}
    overrides = torch.stack([entries.pop(IS_SET).to(entries[VALUES]), entries.pop(VALUES)], dim=1)
    for name, override in zip(declared_hyperparams(state._stages), overrides, strict=True):
        entries[f"hyperparams/{name}"] = override
    flags = torch.nn.functional.pad(entries[ledger.BAD_RANKS].int(), (0, RANKS_KEPT))
    flags, ranks = flags.sort(descending=True, stable=True)
    entries[ledger.BAD_RANKS] = torch.where(flags > 0, ranks, -1)[:RANKS_KEPT].int()
    if state._plan.windowed:
        entries[POSITION] = torch.tensor(state._position)
    return entries


def small_tensors(state: State, entries: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], int]:
    """The state's tensors that `small_entries` changes, and the window's position."""
    like, plan = state._tensors, state._plan
    overrides = [entries[f"hyperparams/{name}"] for name in declared_hyperparams(state._stages)]
    is_set, values = torch.stack(overrides, dim=1) if overrides else torch.zeros(2, 0)
    ranks = torch.arange(len(like[ledger.BAD_RANKS]), device="cpu")
    tensors = {IS_SET: is_set != 0, VALUES: values}
    tensors[ledger.BAD_RANKS] = torch.isin(ranks, entries[ledger.BAD_RANKS].cpu())
    position = int(entries[POSITION]) if plan.every else 0
    if not 0 <= position < (plan.every or 1):
        raise ValueError(
            f"the checkpoint's {POSITION!r} is {position}, which a window of {plan.every} cannot "
            "hold; load it with the window that saved it"
        )
    if not 0 <= int(entries[ledger.OUTCOME]) < len(ledger.OUTCOMES):
        raise ValueError(f"the checkpoint's {ledger.OUTCOME!r} is damaged")
    return {key: tensor.to(like[key], copy=True) for key, tensor in tensors.items()}, position


def check_entries(saved: Any, expected: Outline, others: frozenset[str] = frozenset()) -> None:
    """`others` are the entries of other pipeline stages, which may be there too."""
    version = saved.get(VERSION_KEY) if isinstance(saved, Mapping) else None
    if not isinstance(version, Tensor) or version.numel() != 1:
        raise ValueError(f"this is not a gradtx checkpoint: it has no {VERSION_KEY!r} entry")
    if version.item() != VERSION:
        cure = "upgrade gradtx" if version.item() > VERSION else "it is damaged"
        raise ValueError(
            f"the checkpoint has format version {version.item()}, and this release reads up to "
            f"{VERSION}; {cure}"
        )
    problems = []
    if missing := [key for key in expected if key not in saved]:
        problems.append(f"it lacks {listed(missing, 8)}")
    if unknown := [str(key) for key in saved if key not in expected and key not in others]:
        problems.append(f"it has {listed(unknown, 8)}, which the state does not")
    for key in (key for key in expected if key in saved):
        value, (shape, dtype) = saved[key], expected[key]
        if not isinstance(value, Tensor) or value.is_meta:
            problems.append(f"{key!r} is a {type(value).__name__}, not a tensor with values")
        elif (value.shape, value.dtype) != (shape, dtype):
            problems.append(f"{key!r} is {value.dtype} {tuple(value.shape)}, not {dtype} {shape}")
    if problems:
        raise ValueError(
            f"the checkpoint does not fit this state: {'; '.join(problems[:8])}. Load it into the "
            "chain and parameters that saved it"
        )


def outline(entries: Mapping[str, Tensor]) -> Outline:
    return {key: (tuple(entry.shape), entry.dtype) for key, entry in entries.items()}
