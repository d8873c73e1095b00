"""`init`: from a chain and parameters to the first state."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core import intake, ledger
from gradtx.core.hyperparams import IS_SET, VALUES
from gradtx.core.order import check_order
from gradtx.core.plan import Buffer, make_plan, stage_names
from gradtx.core.stage import Stage, Trait
from gradtx.core.state import State
from gradtx.layout.build import Request, build_layout
from gradtx.layout.layout import Group, Layout
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree, flatten
from gradtx.layout.placements import Placements
from gradtx.layout.selectors import Selector
from gradtx.ranks import slices
from gradtx.ranks.agreement import require_same, together
from gradtx.ranks.dtensors import is_dtensor
from gradtx.ranks.topology import Topology, team_for
from gradtx_kernels import Leaves, Packed, empty, transformed, widest


@dataclass
class Setup:
    """Where one stage makes its state."""

    layout: Layout
    params: list[Leaves]  # By group.
    name: str = ""
    place: int = 0
    reduced: bool = False  # Whether `shard_reduce` comes before this stage.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[tuple[str, int], Buffer] = field(default_factory=dict)
    trees: dict[str, Any] = field(default_factory=dict)

    @property
    def groups(self) -> dict[int, Group]:
        """Those that the stage's masks select."""
        return {i: g for i, g in enumerate(self.layout.groups) if self.place in g.stages}

    def keep(self, what: str, tensor: Tensor) -> None:
        self.tensors[f"{self.name}/{what}"] = tensor

    def scalar(self, what: str, value: float, dtype: torch.dtype) -> None:
        self.keep(what, torch.full((), value, dtype=dtype, device=self.layout.home))

    def number(self, what: str) -> None:
        """A wide zero. It has one dim, as the compiler takes a 0-d float64 for a Python float."""
        home = self.layout.home
        self.keep(what, torch.zeros(1, dtype=widest(home), device=home))

    def buffer(self, what: str, fill: float = 0.0) -> None:
        """A value for each element that reaches this stage."""
        for i, group in self.groups.items():
            packing = group.packed(self.reduced)
            chunks = [empty(n, group.compute, group.device).zero_() for n in packing.lengths]
            column = Packed(chunks, packing)
            for leaf in column.leaves() if fill else ():
                leaf.fill_(fill)
            self._add(what, i, column, self.reduced)

    def copy_params(self, what: str, groups: Iterable[int]) -> None:
        """A wide copy of the parameters that this rank updates."""
        for i in groups:
            group = self.layout.groups[i]
            pieces = slices.cut(group, self.params[i]).tensors
            self._add(what, i, Packed.of([p.to(group.compute) for p in pieces], group.slice), True)

    def _add(self, what: str, group: int, column: Packed, reduced: bool) -> None:
        name, topology = f"{self.name}/{what}", self.layout.topology
        keys = tuple(f"{name}/{group}.{chunk}" for chunk in range(len(column.tensors)))
        sliced = reduced and topology.scatter and bool(self.layout.groups[group].spread.reduce)
        self.buffers[name, group] = Buffer(name, group, column.packing, sliced, keys)
        self.tensors.update(zip(keys, column.tensors, strict=True))


@contextmanager
def _without_collection() -> Iterator[None]:
    """A large tree's lasting objects set off passes over the whole heap, which free nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def initialise(
    stages: tuple[Stage, ...],
    params: Tree,
    frozen: Selector | None,
    ties: Iterable[Sequence[str]],
    tied_grads: str,
    mesh: Any,
    placements: Placements | None,
    pipeline: str | None,
) -> State:
    def first(trait: Trait) -> Any:
        return next((stage for stage in stages if stage.traits & trait), None)

    reducer, window, names = first(Trait.REDUCE), first(Trait.WINDOW), stage_names(stages)
    values = flatten(params)[0]
    meshes = list({id(v.device_mesh): v.device_mesh for v in values if is_dtensor(v)}.values())
    if mesh is None and meshes and reducer and reducer.settings["dims"]:
        mesh = max(meshes, key=lambda candidate: candidate.size())
    team = team_for(mesh if hasattr(mesh, "mesh_dim_names") else None, meshes, bool(reducer))

    with together(team):
        check_order(stages)
        if tied_grads not in ("auto", "sum", "once"):
            raise ValueError(f'tied_grads must be "auto", "sum" or "once", not {tied_grads!r}')
        topology = Topology.of(
            team,
            mesh,
            pipeline,
            reducer and (reducer.settings["dims"], reducer.settings["scatter"]),
        )
        ties = list(ties)
        facts = {f"stage {i}": repr(stage) for i, stage in enumerate(stages)}
        facts |= {"mesh": str(topology.sizes), "pipeline": str(pipeline)}
        facts |= {"ties": str(sorted(map(sorted, ties))), "tied_grads": tied_grads}
    require_same(team, facts, "the chain")
    topology.connect()

    masks = {name: stage.masks for name, stage in zip(names, stages, strict=True)}
    chunk_bytes = reducer and reducer.settings["bucket_bytes"]
    request = Request(frozen, ties, tied_grads, placements or {}, masks, chunk_bytes)
    layout = build_layout(params, request, topology)

    tracked = transformed() or any(getattr(value, "grad_fn", None) for value in values)
    with together(team), torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        check_order(stages, pooled=any(group.spread.pooled for group in layout.groups))
        setup = Setup(layout, intake.parameters(layout, match_tree(layout, params)[0]))
        count = sum(len(stage.hyper) for stage in stages)
        setup.tensors[VALUES] = torch.zeros(count, dtype=widest(layout.home), device=layout.home)
        setup.tensors[IS_SET] = torch.zeros(count, dtype=torch.bool, device=layout.home)
        setup.tensors |= ledger.blank(layout)
        for place, stage in enumerate(stages):
            setup.name, setup.place = names[place], place
            stage.setup(setup)
            setup.reduced |= stage is reducer

    plan = make_plan(
        layout,
        tuple(names),
        tuple(stage.structure() for stage in stages),
        {key: (tensor.shape, tensor.dtype) for key, tensor in setup.tensors.items()},
        setup.buffers,
        setup.trees,
        window and window.settings["every"],
        window is not None,
        first(Trait.SCALE) and f"{names[stages.index(first(Trait.SCALE))]}/scale",
    )
    return State(stages, plan, setup.tensors, 0)
