"""Putting a functional loop's parameters into a module for the length of a block."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from operator import setitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.distributed.ddp import wrappers_in
from gradtx.internals import own_registry, reparametrize
from gradtx.layout.aliasing import identity
from gradtx.layout.snapshot import ModuleSnapshot, Snapshot


class _Slot(NamedTuple):
    path: str
    registry: dict[str, Any]
    key: str
    place: int  # The index among the caller's leaves of the tensor to install.
    own: Tensor


def _slots(module: torch.nn.Module, paths: Sequence[str], leaves: Sequence[Any]) -> list[_Slot]:
    """Where the module holds the parameters that have one of these paths, under any name."""
    if wrappers_in(module):
        raise ValueError(
            "DDP averages only what .backward() leaves in the module's own .grad, so these "
            "gradients would differ by rank; pass the module without DDP, and put "
            "gx.shard_reduce in the chain"
        )
    places = {path: i for i, path in enumerate(paths) if leaves[i] is not None}
    known = module.named_parameters(remove_duplicate=False)
    chosen = {id(param): places[name] for name, param in known if name in places}
    # List each slot once, or those of a reused submodule would be restored wrongly.
    slots = [
        _Slot(f"{prefix}.{key}" if prefix else key, own_registry(part), key, chosen[id(x)], x)
        for prefix, part in module.named_modules()
        for key, x in part.named_parameters(recurse=False, remove_duplicate=False)
        if id(x) in chosen
    ]
    if not slots:
        raise ValueError(
            "module= has no parameter with any of these paths; pass the module that they came from"
        )
    return slots


# Walking a module takes longer than a small forward, so its slots are cached while it is unchanged.
# Only a few modules are cached, as a submodule that points back to one keeps it alive.
_known: WeakKeyDictionary[torch.nn.Module, tuple[Snapshot, Any, Any]] = WeakKeyDictionary()
_KEPT = 4


class Installed:
    """Within the block, the module computes with these leaves."""

    def __init__(
        self, module: torch.nn.Module, paths: Sequence[str], leaves: Sequence[Any]
    ) -> None:
        if not ((known := _known.get(module)) and known[1] is paths and known[0].holds()):
            if len(_known) >= _KEPT:
                _known.clear()
            columns = list(zip(*_slots(module, paths, leaves), strict=True))
            known = _known[module] = ModuleSnapshot(module), paths, columns
        _, self._registries, self._keys, places, self._own = known[2]
        self._tensors = list(map(leaves.__getitem__, places))

    def __enter__(self) -> None:
        deque(map(setitem, self._registries, self._keys, self._tensors), maxlen=0)

    def __exit__(self, *_: Any) -> None:
        deque(map(setitem, self._registries, self._keys, self._own), maxlen=0)


def installed_in_graph(
    module: torch.nn.Module, tensors: Mapping[str, Any]
) -> AbstractContextManager[Any]:
    """As `Installed`, but in a form that Dynamo can trace."""
    leaves = list(tensors.values())
    own = {slot.path: leaves[slot.place] for slot in _slots(module, list(tensors), leaves)}
    return reparametrize(module, own, tie_weights=False)


def gathers_its_own(module: torch.nn.Module) -> bool:
    """Whether FSDP2 runs the module. FSDP2 uses only its own parameters, and fills `.grad`."""
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(part, FSDPModule) for part in module.modules())


def own_parameters(module: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each of `weights`, the module's parameter that shares its memory."""
    own = {identity(param): param for param in module.parameters()}
    for name, weight in weights.items():
        if (param := own.get(identity(weight))) is None or param.grad is not None:
            raise ValueError(
                f"FSDP2 computes with the module's own parameters, and {name!r} is none of them or "
                "has a .grad; pass gx.params(model) after zero_grad(), and step with donate=True"
            )
    return {name: own[identity(weight)] for name, weight in weights.items()}
