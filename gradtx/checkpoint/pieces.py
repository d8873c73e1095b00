"""Between this rank's piece of a leaf's state and the entry that a checkpoint holds for it."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gradtx.core.plan import Chunks, Plan
from gradtx.core.stage import Role
from gradtx.core.state import State
from gradtx.distributed.dtensors import DTensorForm, form_of, sendable, whole
from gradtx.distributed.topology import Topology
from gradtx.layout.geometry import window
from gradtx.layout.layout import Leaf
from gradtx_kernels.torch_backend.formats import decode


def local_parts(
    plan: Plan, chunks: Chunks, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[Leaf, Sequence[Tensor]]]:
    """This rank's leaves, each with the flat parts of its format. Under ZeRO it gathers them."""
    group, columns = plan.layout.groups[chunks.group], []
    for column in chunks.columns:
        flats = [tensors[key] for key in column.keys]
        if chunks.sliced and (ranks := plan.layout.topology.along(group.sharding.reduce)):
            flats = ranks.all_gather([x.view(torch.uint8) for x in flats])  # NCCL has no int16.
            flats = [x.view(column.part.dtype) for x in flats]
        columns.append(group.packing.by_span(column.part.span).unpack(flats))
    return zip(group.leaves, zip(*columns, strict=True), strict=True)


def local_leaves(
    plan: Plan, chunks: Chunks, tensors: Mapping[str, Tensor]
) -> list[tuple[Leaf, Tensor]]:
    """Like `local_parts`, but decoded and in the leaves' shapes."""
    pairs = local_parts(plan, chunks, tensors)
    return [(leaf, leaf.shaped(decode(chunks.format, parts))) for leaf, parts in pairs]


def entry_of(leaf: Leaf, piece: Tensor, topology: Topology, *, spread: bool, full: bool) -> Tensor:
    """A copy in the whole leaf's shape. `spread` asks for a DTensor even of a replicated leaf."""
    if leaf.form and not (spread or full):
        return leaf.form.wrap(piece.clone())
    if leaf.cuts:
        values = piece.new_zeros(leaf.whole, dtype=sendable(piece.dtype))
        _window(leaf, values).copy_(piece)
        topology.sum_over([dim for dim, _ in leaf.cuts], [values])
        values = values.to(piece.dtype)
    else:
        values = whole(leaf.wrap(piece.clone(memory_format=torch.contiguous_format)))
    if full or not (spread or leaf.cuts) or not leaf.whole:
        return values
    return _cut_anew(values, topology)


def _cut_anew(values: Tensor, topology: Topology) -> Tensor:
    """A whole tensor as a DTensor that is sharded along its longest dim.

    No DTensor placement can describe ZeRO slices, uneven pieces or owners.
    """
    from torch.distributed.tensor import Shard

    mesh = topology.stage_mesh(values.device)
    axis = max(range(values.ndim), key=values.shape.__getitem__)
    form = DTensorForm(mesh, (), (Shard(axis),) * mesh.ndim, tuple(values.shape))
    return form.wrap(form.piece_of(values).clone())


def owned_entries(state: State, full: bool) -> Iterator[tuple[str, Tensor]]:
    """The entries of moments that only their owner keeps, broadcast to its peers one by one."""
    plan, topology = state._plan, state._plan.layout.topology
    for key, row in plan.rows.items():
        if row.owner is not None and (ranks := topology.peers):
            values = torch.empty(row.shape, dtype=row.dtype, device=plan.layout.home)
            if row.batch:
                values.copy_(state._tensors[row.batch][row.place])
            ranks.broadcast([values], [row.owner])
            yield key, values if full or not row.shape else _cut_anew(values, topology)


def piece_of(leaf: Leaf, entry: Tensor, device: torch.device) -> Tensor:
    """This rank's piece of an entry, however the entry is spread."""
    if leaf.form:
        same_mesh = (form := form_of(entry)) and form.mesh == leaf.form.mesh
        return leaf.form.piece_of(entry if same_mesh else whole(entry).to(device)).to(device)
    values = whole(entry).detach()
    return (_window(leaf, values) if leaf.cuts else values).to(device)


def _window(leaf: Leaf, values: Tensor) -> Tensor:
    return values[window(leaf.origin, leaf.shape)]


def users_pieces(state: State) -> dict[str, Leaf]:
    """The tensors of users' transforms that follow a declared piece of a leaf."""
    cut = {leaf.number: leaf for leaf in state._plan.layout.leaves if leaf.cuts}
    keyed = (
        x for x in state._plan.leaf_of.items() if x[0].partition("/")[0] not in state._plan.whole
    )
    pieces = {key: cut[number] for key, number in keyed if number in cut}
    for key, leaf in pieces.items():
        if state._tensors[key].shape != leaf.shape:
            raise ValueError(
                f"cannot save {key!r}: it belongs to this rank's piece of {leaf.path!r} and has "
                "another shape, so the ranks' values cannot be joined"
            )
    return pieces


def unreduced_trees(state: State) -> list[str]:
    """The stages before `shard_reduce` that keep their own tensors, which may differ by rank."""
    plan, roles = state._plan, [stage.role for stage in state._stages]
    before = plan.names[: roles.index(Role.REDUCE)] if plan.layout.topology.data else ()
    return [name for name in before if plan.trees.get(name)]
