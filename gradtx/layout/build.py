"""Building the layout from the parameters, together with the other ranks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.distributed.agreement import locate_pieces, require_same, together
from gradtx.distributed.dtensors import form_of, local
from gradtx.distributed.topology import Topology
from gradtx.layout.aliasing import identity
from gradtx.layout.holders import Holder
from gradtx.layout.layout import CHUNK_BYTES, Group, Layout, Leaf
from gradtx.layout.paths import Tree, flatten, listed, paths_of
from gradtx.layout.placements import (
    Placements,
    Sharding,
    cuts_of,
    declared,
    dtensor_sharding,
    plain_sharding,
)
from gradtx.layout.selectors import Scope, Selector
from gradtx.layout.ties import checked_ties, found_ties, refuse_overlaps, weights
from gradtx_kernels.tensors import Order, order_of

_TRAINABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


@dataclass(frozen=True)
class Options:
    """The keywords of `init`."""

    frozen: Selector | None
    ties: Iterable[Sequence[str]]
    find_ties: bool
    tied_grads: str
    mesh: Any
    placements: Placements | None
    pipeline: str | None


@dataclass(frozen=True)
class Request:
    """What `init` and the chain ask of the layout."""

    options: Options
    masks: Mapping[str, Sequence[Selector]]  # By stage name, in the chain's order.
    chunk_bytes: int | None
    span: int  # Leaves and ZeRO's slices start at multiples of this many elements.
    dormant: Sequence[str]  # The paths of parameters that are not in the tree, but may join it.
    holders: Mapping[str, Holder]


def build_layout(params: Tree, request: Request, topology: Topology) -> Layout:
    process_group, options = topology.process_group, request.options
    with together(process_group) as step:
        values, spec = flatten(params)
        paths = paths_of(spec)
        tensors = _tensors(dict(zip(paths, values, strict=True)))
        alike = found_ties(tensors)
        holdings = {topology.stage: (list(tensors), alike if options.find_ties else [])}
        step.share(holdings if topology.pipeline else {})
    for theirs in step.shared:
        holdings = theirs | holdings

    with together(process_group) as step:
        stage_of = _stages(holdings)
        scope = Scope(params, list(tensors), [*stage_of, *request.dormant], request.holders)
        ties = checked_ties(options.ties, list(stage_of))
        everything = weights(
            stage_of, [*ties, *(t for _, found in holdings.values() for t in found)]
        )
        survey = _Survey(tensors, scope, request, topology)
        facts = {
            names[0]: survey.add(names, tuple(sorted({stage_of[name] for name in names})))
            for names in everything
            if any(name in tensors for name in names)
        }
        refuse_overlaps(tensors, {name for leaf, _ in survey.leaves for name in leaf.names})
        spanning = {n[0] for n in everything if len({stage_of[name] for name in n}) > 1}
        step.share(
            (
                [leaf.path for leaf, _ in survey.leaves] if topology.pipeline else [],
                {path: fact for path, fact in facts.items() if path in spanning},
                {leaf.path: leaf.order for leaf, _ in survey.leaves if leaf.order},
                topology.stage,
            )
        )
    require_same(process_group, facts, "the parameters", among=topology.stage)
    _require_same_ties([tied for _, tied, *_ in step.shared])
    orders = [theirs for *_, theirs, stage in step.shared if stage == topology.stage]

    trained = {leaf.path for leaf, _ in survey.leaves}.union(*(p for p, *_ in step.shared))
    numbers = {p: i for i, p in enumerate(n[0] for n in everything if n[0] in trained)}
    cut = [(leaf.path, leaf.shape, leaf.cuts) for leaf, _ in survey.leaves if leaf.cuts]
    located = locate_pieces(topology, cut) if topology.mesh is not None else {}
    kinds: dict[Any, list[Leaf]] = defaultdict(list)
    for leaf, kind in survey.leaves:
        whole, origin = located.get(leaf.path, (leaf.whole, ()))
        order = _common_order(leaf, kind[-1], orders, topology)
        # Tied leaves get their own groups: their summed gradients are float32, and would force that
        # dtype on half-precision neighbours.
        kinds[kind, len(leaf.names) > 1].append(
            replace(leaf, number=numbers[leaf.path], whole=whole, origin=origin, order=order)
        )
    chunk_bytes = request.chunk_bytes or CHUNK_BYTES
    groups = tuple(
        group
        for (kind, _), ls in kinds.items()
        for group in Group.of(ls, kind, chunk_bytes, topology, request.span)
    )

    devices = [group.device for group in groups] or [t.device for t in tensors.values()]
    names = {name for leaf, _ in survey.leaves for name in leaf.names}
    return Layout(
        skeleton=optree.tree_unflatten(spec, paths),
        aliases={name: leaf.names[0] for leaf, _ in survey.leaves for name in leaf.names[1:]},
        groups=groups,
        frozen={path: _outline(tensors.get(path)) for path in paths if path not in names},
        paths=tuple(numbers),
        known=tuple(scope.everywhere),
        untied=() if options.find_ties else tuple(alike),
        requires_grad=survey.requires_grad,
        holders=dict(request.holders),
        tied_grads=options.tied_grads,
        topology=topology,
        home=next((device for device in devices if device.type != "cpu"), torch.device("cpu")),
    )


def _common_order(
    leaf: Leaf, sharding: Sharding, orders: Sequence[Mapping[str, Order]], topology: Topology
) -> Order:
    """The leaf's memory order if all ranks share it, and otherwise row-major.

    Ranks add up flat chunks, so they need one order. ZeRO's saved slices are always row-major.
    """
    if len(sharding.stages) > 1 or (sharding.reduce and topology.scatter):
        return ()
    same = leaf.order and all(theirs.get(leaf.path) == leaf.order for theirs in orders)
    return leaf.order if same else ()


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    for path, value in values.items():
        if value is not None and not isinstance(value, Tensor):
            of_model = isinstance(value, torch.nn.Module | Iterator)
            cure = "use gx.params(model)" if of_model else "use a tensor"
            raise TypeError(f"the parameter {path!r} is a {type(value).__name__}; {cure}")
        if value is not None and value.is_nested:
            raise TypeError(f"the parameter {path!r} is a nested tensor; make its parts leaves")
    return {path: value for path, value in values.items() if value is not None}


def _outline(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return tuple(local(tensor).shape), tensor.dtype, tensor.device, form_of(tensor)


def _stages(holdings: Mapping[int, tuple[list[str], Any]]) -> dict[str, int]:
    stage_of: dict[str, int] = {}
    for stage, (paths, _) in sorted(holdings.items()):
        if twice := [path for path in paths if path in stage_of]:
            raise ValueError(
                f"{listed(twice)} is on pipeline stages {stage_of[twice[0]]} and {stage}; give "
                "each stage's leaves their own paths, and declare a shared weight in ties="
            )
        stage_of.update(dict.fromkeys(paths, stage))
    return stage_of


def _require_same_ties(ranks: Sequence[Mapping[str, dict[str, Any]]]) -> None:
    seen: dict[str, dict[str, Any]] = {}
    for tied in ranks:
        for path, fact in tied.items():
            fact = {key: value for key, value in fact.items() if key != "names"}
            if seen.setdefault(path, fact) != fact:
                raise ValueError(
                    f"{path!r} is tied across pipeline stages, but it is {seen[path]} on one and "
                    f"{fact} on another; make the copies alike"
                )


class _Survey:
    """Applies the selectors to one weight at a time."""

    def __init__(
        self, tensors: Mapping[str, Tensor], scope: Scope, request: Request, topology: Topology
    ) -> None:
        self.tensors, self.topology, options = tensors, topology, request.options
        self.frozen = set() if options.frozen is None else scope.select(options.frozen, "frozen")
        self.requires_grad = {
            path: x.requires_grad
            for path, x in tensors.items()
            if isinstance(x, torch.nn.Parameter) and path not in self.frozen
        }
        self.frozen |= {path for path, tensor in tensors.items() if _born_frozen(tensor)}
        self.masks = {
            name: set(tensors).intersection(
                *(scope.select(m, f"the mask of {name}") for m in masks)
            )
            for name, masks in request.masks.items()
        }
        self.placed = declared(options.placements or {}, scope, topology)
        self.leaves: list[tuple[Leaf, Any]] = []
        self._kinds: dict[Any, Any] = {}  # Shared, so that the garbage collector has less to walk.

    def add(self, everywhere: tuple[str, ...], stages: tuple[int, ...]) -> dict[str, Any]:
        """Record a weight, and return what all ranks that hold it must agree on."""
        names = tuple(name for name in everywhere if name in self.tensors)
        path, tensor, topology = names[0], self.tensors[names[0]], self.topology
        fact = self._fact(path)
        for name in names[1:]:
            other = self._fact(name)
            for key in fact:
                if other[key] != fact[key]:
                    raise ValueError(
                        f"{path!r} and {name!r} are tied but differ in {key}: {fact[key]} and "
                        f"{other[key]}; tied names must be alike, and selected alike"
                    )
        fact |= {"names": names, "device": tensor.device.type}
        if fact["frozen"]:
            return fact | {"shape": None}
        if tensor.dtype not in _TRAINABLE or tensor.layout != torch.strided:
            raise TypeError(f"cannot train {path!r} ({tensor.dtype}, {tensor.layout}); freeze it")

        form, by_dim = form_of(tensor), self.placed.get(path, {})
        cuts = () if form else cuts_of(path, tensor, by_dim, topology)
        if form:
            sharding = dtensor_sharding(path, form, by_dim, stages, topology)
        else:
            sharding = plain_sharding(by_dim, stages, topology)
        apart = tuple(n for n in names[1:] if identity(self.tensors[n]) != identity(tensor))
        shape, whole = tuple(local(tensor).shape), tuple(tensor.shape)
        partial = (
            tuple(map(form.mesh.mesh_dim_names.index, sharding.partial))
            if form and sharding.partial
            else ()
        )
        order = () if form else order_of(tensor)
        leaf = Leaf(everywhere[0], names, apart, 0, shape, whole, cuts, (), form, partial, order)
        chosen = frozenset(i for i, mask in enumerate(self.masks.values()) if path in mask)
        kind = tensor.device, tensor.dtype, chosen, sharding
        self.leaves.append((leaf, self._kinds.setdefault(kind, kind)))
        axes = {axis: dim for dim, axis in cuts}
        return fact | {"shape": tuple(axes.get(axis, n) for axis, n in enumerate(whole))}

    def _fact(self, path: str) -> dict[str, Any]:
        tensor, frozen = self.tensors[path], path in self.frozen
        form = form_of(tensor)
        return {
            "shape": tuple(tensor.shape),
            "dtype": str(tensor.dtype),
            "device": tensor.device,
            "frozen": frozen,
            "placements": str(
                form.placements if form else sorted(self.placed.get(path, {}).items())
            ),
            "masks": ", ".join(n for n, mask in self.masks.items() if not frozen and path in mask),
        }


def _born_frozen(tensor: Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return not inexact or (isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad)
