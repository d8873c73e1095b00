"""The plan: the static half of a state. It says what each of the state's tensors is."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakValueDictionary

import optree
import torch
from torch import Tensor

from gradtx.core.hyperparams import Hyperparam
from gradtx.core.stage import Stage
from gradtx.layout.layout import Layout
from gradtx_kernels import Packed, Packing

_RESERVED = ("report", "hyperparams")
plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()


def stage_names(stages: Sequence[Stage]) -> list[str]:
    """Each stage's factory; repeats get `_1`, `_2`."""
    names = list(_RESERVED)
    for stage in stages:
        name, repeat = stage.factory, 0
        while name in names:
            repeat += 1
            name = f"{stage.factory}_{repeat}"
        names.append(name)
    return names[len(_RESERVED) :]


def declared_hyperparams(stages: Sequence[Stage]) -> dict[str, Hyperparam]:
    """By "stage.name", in the chain's order."""
    pairs = zip(stage_names(stages), stages, strict=True)
    return {f"{name}.{key}": value for name, stage in pairs for key, value in stage.hyper.items()}


@dataclass(frozen=True)
class Buffer:
    """A value for each element of one group's leaves, such as a moment, in flat chunks."""

    name: str  # "stage/what"
    group: int
    packing: Packing = field(repr=False)
    sliced: bool
    keys: tuple[str, ...]  # Of its chunks in the state.

    def column(self, tensors: Mapping[str, Tensor]) -> Packed:
        return Packed([tensors[key] for key in self.keys], self.packing)


@dataclass(eq=False)  # Not frozen, or Dynamo would walk all of it.
class Plan:
    layout: Layout
    names: tuple[str, ...]  # Of the stages.
    structure: tuple[Any, ...]
    slots: dict[str, tuple[torch.Size, torch.dtype]]  # Every tensor of the state.
    buffers: dict[tuple[str, int], Buffer]
    trees: dict[str, tuple[optree.PyTreeSpec, list[str | None]]]  # Users' states, by stage.
    every: int | None  # The window, if calls close it.
    windowed: bool
    scale: str | None  # The key of the loss scale.
    key: str = field(default="", repr=False)

    @property
    def chunks(self) -> list[str]:
        """The keys of all buffers' chunks."""
        return [key for buffer in self.buffers.values() for key in buffer.keys]

    def __deepcopy__(self, _: Any) -> Plan:
        return self

    def __reduce__(self) -> Any:
        return make_plan, tuple(getattr(self, f.name) for f in fields(self) if f.name != "key")


def make_plan(*parts: Any) -> Plan:
    """Equal plans are one object, so a state from a second `init` does not recompile."""
    topology = parts[0].topology
    mesh = topology.mesh is not None and id(topology.mesh)
    key = hashlib.sha256(repr((parts, mesh)).encode()).hexdigest()
    return plans.setdefault(key, Plan(*parts, key=key))  # type: ignore[misc]
