"""`init`: from a chain and parameters to the first state."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from gradtx.core.chain import Chain
from gradtx.core.kinds import OnOwners
from gradtx.core.order import check_order
from gradtx.core.plan import make_plan, stage_names
from gradtx.core.stage import Role, first_with
from gradtx.core.state import Lineage, State
from gradtx.distributed.agreement import require_same, together
from gradtx.distributed.dtensors import is_dtensor
from gradtx.distributed.topology import Topology, process_group_for
from gradtx.layout.build import Options, Request, build_layout
from gradtx.layout.directory import directory_of
from gradtx.layout.holders import Holder
from gradtx.layout.layout import Layout
from gradtx.layout.match import match_tree
from gradtx.layout.paths import Tree, flatten, listed
from gradtx.runtime.leaves import PARAMETER, piece_of
from gradtx.transformation.slots import Slots
from gradtx_kernels.internals import transformed
from gradtx_kernels.kernel import SPAN


def initialise(
    chain: Chain,
    params: Tree,
    options: Options,
    *,
    dormant: Sequence[str] = (),
    holders: Mapping[str, Holder] | None = None,
    skips_missing: bool = False,
) -> State:
    stages, mesh, tied_grads = chain.stages, options.mesh, options.tied_grads
    reducer, names = first_with(Role.REDUCE, stages), stage_names(stages)
    values = flatten(params)[0]
    meshes = list({id(v.device_mesh): v.device_mesh for v in values if is_dtensor(v)}.values())
    if mesh is None and meshes and reducer and reducer.dims:
        mesh = max(meshes, key=lambda candidate: candidate.size())
    process_group = process_group_for(
        mesh if hasattr(mesh, "mesh_dim_names") else None, meshes, bool(reducer)
    )

    with together(process_group):
        check_order(stages)
        if tied_grads not in ("auto", "sum", "once"):
            raise ValueError(f'tied_grads must be "auto", "sum" or "once", not {tied_grads!r}')
        topology = Topology.of(
            process_group,
            mesh,
            options.pipeline,
            reducer and (reducer.dims, reducer.scatter),
        )
        options = replace(options, ties=list(options.ties))
        facts = {f"stage {i}": repr(stage) for i, stage in enumerate(stages)}
        facts |= {"mesh": str(topology.sizes), "pipeline": str(options.pipeline)}
        facts |= {"ties": str(sorted(map(sorted, options.ties))), "tied_grads": tied_grads}
    require_same(process_group, facts, "the chain")
    topology.connect()

    masks = {name: stage.masks for name, stage in zip(names, stages, strict=True)}
    chunk_bytes = reducer and reducer.bucket_bytes
    span = SPAN if any(s.bits == 8 for stage in stages for s in stage.storage) else 1
    request = Request(options, masks, chunk_bytes, span, dormant, holders or {})
    layout = build_layout(params, request, topology)
    if any(isinstance(stage, OnOwners) for stage in stages):
        layout.directory = directory_of(layout)
    if len(devices := {x.device for x in layout.groups if x.device.type != "meta"}) > 1:
        warnings.warn(
            f"the parameters lie on {listed(sorted(map(str, devices)))}, so steps run on plain "
            "torch, which is far slower; keep those of one process on one device",
            stacklevel=2,
        )
    return first_state(chain, layout, params, skips_missing)


def first_state(chain: Chain, layout: Layout, params: Tree, skips_missing: bool = False) -> State:
    stages, process_group = chain.stages, layout.topology.process_group
    reducer, window, scale = (
        first_with(role, stages) for role in (Role.REDUCE, Role.WINDOW, Role.SCALE)
    )
    names, values = stage_names(stages), flatten(params)[0]
    tracked = transformed() or any(getattr(value, "grad_fn", None) for value in values)
    # A user's `init` may close over a tensor that is being learned.
    differentiable = torch.is_grad_enabled() and not (process_group or skips_missing)
    with together(process_group), torch.set_grad_enabled(differentiable):
        check_order(stages, prereduced=any(group.sharding.prereduced for group in layout.groups))
        given = match_tree(layout, params)
        pieces = [piece_of(layout, i, given, PARAMETER) for i in range(len(layout.leaves))]
        slots = Slots(layout, pieces if tracked else [x.detach() for x in pieces], skips_missing)
        reduction = stages.index(reducer) if reducer else len(stages)
        for place, stage in enumerate(stages):
            slots.add(place, names[place], stage, reduced=place > reduction)
        tensors = slots.finished(sum(len(stage.hyperparams) for stage in stages))

    plan = make_plan(
        layout,
        tuple(names),
        tuple(stage.structure() for stage in stages),
        {key: (tensor.shape, tensor.dtype, tensor.device) for key, tensor in tensors.items()},
        slots.entries,
        tuple(slots.chunks),
        slots.trees,
        slots.specs,
        slots.leaf_of,
        slots.rows,
        tuple(slots.whole),
        skips_missing,
        window and window.every,
        window is not None,
        scale and f"{names[stages.index(scale)]}/scale",
    )
    with together(process_group):
        chain.numbers_for(plan, made_it=True)
    return State(chain, plan, tensors, 0, Lineage())
