"""The format: which entries a checkpoint has, and the few that differ from the state's tensors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradtx.checkpoint.overrides import PREFIX, override_entries
from gradtx.core import outcomes
from gradtx.core.plan import NUMBERS, OVERRIDES, POSITION, Plan
from gradtx.core.state import State
from gradtx.distributed.dtensors import whole

GROUPS = "param_groups/"  # Prefixes the entries of param groups' values that differ between leaves.
VERSION, VERSION_KEY = 3, "format_version"
RANKS_KEPT = 256  # A fixed length, so that the entry fits any number of ranks.

# Checkpoint entries that each join several of the state's entries.
_JOINED = {
    "report/norms": (outcomes.NORM, outcomes.LEAF_NORMS),
    "report/faults": (outcomes.NANS, outcomes.INFS),
    "report/rejection": outcomes.REJECTION,
}
# Entries that list the leaves by position, without their paths.
ROWS = ("report/norms", "report/faults")

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]


def spelled(plan: Plan, key: str) -> str:
    """The key of one of a callback's tensors, with its leaf's path as checkpoints have it."""
    if (number := plan.leaf_of.get(key)) is None:
        return key
    path, saved = plan.layout.paths[number], plan.layout.saved_paths[number]
    return key.removesuffix(path) + saved if key.endswith(path) else key


def own_tensors(state: State) -> dict[str, Tensor]:
    """The tensors of users' transforms and other callbacks, as DTensors where they were such."""
    forms = {
        f"{n}/{key}": form for n, tree in state._plan.trees.items() for key, form in tree.items()
    }
    tensors = {key: state._tensors[key].detach() for key in forms}
    plan = state._plan
    rows = {key: tensors[row.batch][row.place] for key, row in plan.rows.items() if row.batch}
    own = ((key, form) for key, form in forms.items() if key not in plan.batches)
    return {key: form.wrap(tensors[key]) if form else tensors[key] for key, form in own} | rows


def leaf_numbers(plan: Plan) -> dict[str, list[str]]:
    """For each `PerLeaf` slot, the keys of its leaves' entries."""
    return {
        key: [f"{key}/{plan.layout.saved_paths[number]}" for number in entry.extent or ()]
        for key, entry in plan.entries.items()
        if entry.start is not None
    }


def leaf_starts(plan: Plan) -> dict[str, Tensor]:
    """The starting values of `PerLeaf` entries, for leaves that a checkpoint does not have."""
    return {
        own: torch.tensor(plan.entries[key].start, dtype=torch.float64, device="cpu")
        for key, keys in leaf_numbers(plan).items()
        for own in keys
    }


def small_entries(state: State) -> dict[str, Tensor]:
    """All entries that are not in chunks. They may be views.

    A stage's count is the largest of its leaves' counts.
    """
    plan = state._plan
    entries = {VERSION_KEY: torch.tensor(VERSION)}
    for key, entry in plan.entries.items():
        value = state._read(key).detach().to(entry.dtype).reshape(entry.shape)
        entries[key] = pad(value.view(-1), (0, 1)).max() if entry.counts else value
    for key, keys in leaf_numbers(plan).items():
        entries.update(zip(keys, entries.pop(key), strict=True))
    for key, parts in _JOINED.items():
        entries[key] = torch.cat([entries.pop(part).reshape(-1) for part in parts])
    entries["report/faults"] = entries["report/faults"].view(2, -1)
    for key in outcomes.unsaved(plan.entries):
        del entries[key]
    entries |= override_entries(state)
    flags = pad((entries[outcomes.BAD_RANKS] > 0).int(), (0, RANKS_KEPT))
    flags, ranks = flags.sort(descending=True, stable=True)
    entries[outcomes.BAD_RANKS] = torch.where(flags > 0, ranks, -1)[:RANKS_KEPT].int()
    return entries | {spelled(plan, key): value for key, value in own_tensors(state).items()}


def small_tensors(
    state: State, plan: Plan, entries: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], int]:
    """The state's two small tensors from their entries, and the window's position."""
    like = state._tensors[NUMBERS].detach()
    ranks = torch.arange(len(plan.layout.ranks), device="cpu")
    found = {**entries, outcomes.BAD_RANKS: torch.isin(ranks, entries[outcomes.BAD_RANKS].cpu())}
    for key, start in outcomes.unsaved(plan.entries).items():
        found[key] = like.new_full(plan.entries[key].shape, start)
    for key, parts in _JOINED.items():
        lengths = [math.prod(plan.entries[part].shape) for part in parts]
        found.update(zip(parts, entries[key].reshape(-1).split(lengths), strict=True))
    overrides, by_leaf = [PREFIX + name for name in state._chain.declared], leaf_numbers(plan)
    numbers = [own for key in plan.entries for own in by_leaf.get(key, [key])]
    tensors = {
        name: torch.cat([like[:0], *(whole(found[key]).to(like).reshape(-1) for key in keys)])
        for name, keys in ((OVERRIDES, overrides), (NUMBERS, numbers))
    }
    tensors[OVERRIDES][::2].clamp_(max=1)
    position = int(entries[POSITION]) if plan.every else 0
    if not 0 <= position < (plan.every or 1):
        raise ValueError(
            f"the checkpoint's {POSITION!r} is {position}, which a window of {plan.every} cannot "
            "hold; load it with the window that saved it"
        )
    if not 0 <= int(entries[outcomes.OUTCOME]) < len(outcomes.OUTCOMES):
        raise ValueError(f"the checkpoint's {outcomes.OUTCOME!r} is damaged")
    return tensors, position
