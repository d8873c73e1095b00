"""`global_norm`."""

from collections import defaultdict
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx.distributed.dtensors import is_dtensor, local, summed
from gradtx.distributed.process_group import ProcessGroup
from gradtx.layout.paths import Tree, flatten, is_flat, named
from gradtx.layout.walk import by_path
from gradtx_kernels.norms import combine, widest
from gradtx_kernels.statistics import remeasured, statistics


def check_ord(ord: Any) -> float:
    if not isinstance(ord, Real) or not float(ord) >= 1:
        raise ValueError(f"ord must be a number of at least 1, or math.inf, not {ord!r}")
    return float(ord)


def global_norm(tree: Tree, ord: float = 2) -> Tensor:
    """The `ord`-norm of all the tree's elements together, as a 0-d float64 tensor.

    Every position counts, so a tensor under two names counts twice. With DTensors it is
    collective, and every logical element counts once.

    >>> gx.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0], dtype=torch.float16)})
    tensor(5., dtype=torch.float64)
    """
    if torch.compiler.is_dynamo_compiling():
        from gradtx.dynamo.norm import norm_in_graph

        return norm_in_graph(list(by_path(tree).values()), ord)
    try:
        return norm_of(list(tree.values()) if is_flat(tree) else flatten(tree)[0], ord)
    except _NotATensor:
        path, leaf = next(
            (p, v)
            for p, v in named(tree).items()
            if v is not None and (not isinstance(v, Tensor) or v.is_nested)
        )
        kind = "nested tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
        raise TypeError(f"the leaf {path!r} is a {kind}, not a plain tensor") from None


class _NotATensor(TypeError):
    pass


def norm_of(leaves: list[Any], ord: float) -> Tensor:
    ord, parts = check_ord(ord), []
    if (rows := remeasured(leaves, ord)) is not None:
        return combine(rows[0], ord, extreme=leaves[0].dtype == torch.float64)
    for mesh_dims, column in _columns(leaves):
        extreme = column[0].dtype in (torch.float64, torch.complex128)
        part = combine(statistics(column, ord)[0], ord, extreme=extreme)
        for mesh, dim in mesh_dims:
            if process_group := ProcessGroup.of(mesh.get_group(dim)):
                part = combine(process_group.all_gather([part.detach().reshape(1)])[0], ord)
        parts.append(part)
    if len(parts) < 2:
        return parts[0] if parts else torch.zeros((), dtype=torch.float64)
    home = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    return combine(torch.stack([part.to(home, widest(home)) for part in parts]), ord)


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def _columns(leaves: list[Any]) -> list[tuple[Any, list[Tensor]]]:
    """The leaves in lists that one launch can measure, each with the mesh dims that shard it."""
    kinds: dict[Any, list[Tensor]] = defaultdict(list)
    for leaf in leaves:
        if leaf is None:
            continue
        if not isinstance(leaf, Tensor) or leaf.is_nested:
            raise _NotATensor("global_norm takes a tree of tensors")
        mesh_dims, leaf = _piece(leaf) if is_dtensor(leaf) else ((), leaf)
        if leaf.layout != torch.strided:
            # Repeated indices add up before they are squared, and must not round meanwhile.
            wide = leaf.to(torch.promote_types(leaf.dtype, torch.float32))
            leaf = wide.to_sparse_coo().coalesce().values()
        elif not _inexact(leaf.dtype):
            leaf = leaf.to(widest(leaf.device))
        kinds[mesh_dims, leaf.dtype, leaf.device].append(leaf)
    return [(kind[0], tensors) for kind, tensors in kinds.items()]


def _piece(tensor: Any) -> tuple[Any, Tensor]:
    tensor = summed(tensor)
    cut = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple((tensor.device_mesh, dim) for dim in cut), local(tensor)
