"""Format 1: which entries a checkpoint has, and the few that differ from the state's tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.state import State
from gradtx.distributed.dtensors import whole
from gradtx.layout.paths import listed

VERSION, VERSION_KEY = 1, "format_version"
POSITION = "accumulate/position"
RANKS_KEPT = 256  # A fixed length, so that the entry fits any number of ranks.

# Entries that hold several of the state's.
_JOINED = {
    "report/norms": (outcomes.NORM, outcomes.LEAF_NORMS),
    "report/faults": (outcomes.NANS, outcomes.INFS),
    "report/rejection": outcomes.REJECTION,
}

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]


def own_tensors(state: State) -> dict[str, Tensor]:
    """Those of users' transforms and other callbacks, as the kind of tensor that they were."""
    forms = {
        f"{n}/{key}": form for n, tree in state._plan.trees.items() for key, form in tree.items()
    }
    tensors = {key: state._tensors[key].detach() for key in forms}
    return {key: form.wrap(tensors[key]) if form else tensors[key] for key, form in forms.items()}


def small_entries(state: State) -> dict[str, Tensor]:
    """All that does not lie in chunks. These are not copies."""
    entries = {VERSION_KEY: torch.tensor(VERSION)}
    for key, entry in state._plan.entries.items():
        entries[key] = state._read(key).detach().to(entry.dtype).reshape(entry.shape)
    for key, parts in _JOINED.items():
        entries[key] = torch.cat([entries.pop(part).reshape(-1) for part in parts])
    entries["report/faults"] = entries["report/faults"].view(2, -1)
    overrides = state._tensors[OVERRIDES].detach().view(-1, 2)
    for name, override in zip(state._chain.declared, overrides, strict=True):
        entries[f"hyperparams/{name}"] = override
    flags = torch.nn.functional.pad((entries[outcomes.BAD_RANKS] > 0).int(), (0, RANKS_KEPT))
    flags, ranks = flags.sort(descending=True, stable=True)
    entries[outcomes.BAD_RANKS] = torch.where(flags > 0, ranks, -1)[:RANKS_KEPT].int()
    if state._plan.windowed:
        entries[POSITION] = torch.tensor(state._position)
    return entries | own_tensors(state)


def small_tensors(state: State, entries: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], int]:
    """The state's two small tensors from their entries, and the window's position."""
    like, plan = state._tensors[NUMBERS], state._plan
    ranks = torch.arange(len(plan.layout.ranks), device="cpu")
    found = {**entries, outcomes.BAD_RANKS: torch.isin(ranks, entries[outcomes.BAD_RANKS].cpu())}
    for key, parts in _JOINED.items():
        lengths = [math.prod(plan.entries[part].shape) for part in parts]
        found.update(zip(parts, entries[key].reshape(-1).split(lengths), strict=True))
    overrides = [f"hyperparams/{name}" for name in state._chain.declared]
    tensors = {
        name: torch.cat([like[:0], *(whole(found[key]).to(like).reshape(-1) for key in keys)])
        for name, keys in ((OVERRIDES, overrides), (NUMBERS, list(plan.entries)))
    }
    position = int(entries[POSITION]) if plan.every else 0
    if not 0 <= position < (plan.every or 1):
        raise ValueError(
            f"the checkpoint's {POSITION!r} is {position}, which a window of {plan.every} cannot "
            "hold; load it with the window that saved it"
        )
    if not 0 <= int(entries[outcomes.OUTCOME]) < len(outcomes.OUTCOMES):
        raise ValueError(f"the checkpoint's {outcomes.OUTCOME!r} is damaged")
    return tensors, position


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
