"""Between this rank's piece of a leaf's state and the entry that a checkpoint holds for it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradtx.core.plan import Buffer, Plan
from gradtx.layout.layout import Leaf
from gradtx.ranks import slices
from gradtx.ranks.dtensors import DTensorForm, form_of, whole
from gradtx.ranks.topology import Topology
from gradtx_kernels import Leaves, Packed


def local_leaves(
    plan: Plan, buffer: Buffer, tensors: Mapping[str, Tensor]
) -> list[tuple[Leaf, Tensor]]:
    """A buffer as this rank's leaves, in their shapes. Under ZeRO it gathers them."""
    group, column = plan.layout.groups[buffer.group], buffer.column(tensors)
    if buffer.sliced:
        column = slices.join(group, column, plan.layout.topology)
    pairs = zip(group.leaves, column.leaves(), strict=True)
    return [(leaf, values.view(leaf.shape)) for leaf, values in pairs]


def pack_leaves(plan: Plan, buffer: Buffer, pieces: Sequence[Tensor]) -> Packed:
    """The way back."""
    group, leaves = plan.layout.groups[buffer.group], Leaves(pieces)
    return Packed.of(
        (slices.cut(group, leaves) if buffer.sliced else leaves).tensors, buffer.packing
    )


def entry_of(leaf: Leaf, piece: Tensor, topology: Topology, *, spread: bool, full: bool) -> Tensor:
    """A copy in the whole leaf's shape. `spread` asks for a DTensor even of a replicated leaf."""
    if leaf.form and not (spread or full):
        return leaf.form.wrap(piece.clone())
    if leaf.cuts:
        values = piece.new_zeros(leaf.whole)
        _window(leaf, values).copy_(piece)
        topology.sum_over([dim for dim, _ in leaf.cuts], [values])
    else:
        values = whole(leaf.wrap(piece.clone()))
    if full or not (spread or leaf.cuts) or not leaf.whole:
        return values
    # ZeRO slices and uneven pieces are not placements, so the entry is cut anew.
    from torch.distributed.tensor import Shard

    mesh = topology.stage_mesh(piece.device)
    axis = max(range(len(leaf.whole)), key=leaf.whole.__getitem__)
    form = DTensorForm(mesh, (), (Shard(axis),) * mesh.ndim, leaf.whole)
    return form.wrap(form.piece_of(values).clone())


def piece_of(leaf: Leaf, entry: Tensor, device: torch.device) -> Tensor:
    """This rank's piece of an entry, however the entry is spread."""
    if leaf.form:
        same_mesh = (form := form_of(entry)) and form.mesh == leaf.form.mesh
        return leaf.form.piece_of(entry if same_mesh else whole(entry).to(device)).to(device)
    values = whole(entry).detach()
    return (_window(leaf, values) if leaf.cuts else values).to(device)


def _window(leaf: Leaf, values: Tensor) -> Tensor:
    return values[tuple(slice(at, at + n) for at, n in zip(leaf.origin, leaf.shape, strict=True))]
