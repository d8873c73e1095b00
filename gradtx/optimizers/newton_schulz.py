"""The stage that makes matrices orthogonal: in batches of one shape, and each on one rank."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import EPS
from gradtx.core.stage import Role, Setup, Slot, Stage, Values, hyperparam
from gradtx.distributed.dtensors import whole
from gradtx.distributed.process_group import ProcessGroup
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx.optimizers.matrices import Stack, stacks
from gradtx.transforms.leafwise import admit_leaves, without_autocast
from gradtx.transforms.momentum import quotient
from gradtx_kernels.statistics import statistics

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
_FLOOR = 1e-8  # Under the root in "aol" and "schatten", whatever `eps` is, as in optax.
# Elements in a batch. A CPU is fastest while they stay in its cache; elsewhere it bounds memory.
_BATCH = defaultdict(lambda: 1 << 26, cpu=1 << 18)


def _gram(x: Tensor) -> Tensor:
    """`x x^H`. It is symmetric, so a quarter of a large one is copied and not computed."""
    if (half := x.shape[1] // 2) < 256:
        return x @ x.mH
    top, low = x[:, :half] @ x.mH, x[:, half:]
    return torch.cat([top, torch.cat([top[..., half:].mH, low @ low.mH], 2)], 1)


def newton_schulz(x: Tensor, eps: Tensor, steps: Sequence[Any], preconditioning: str) -> Tensor:
    """Take the singular values of a batch of matrices towards 1. `eps` has one for each."""
    if preconditioning == "spectral":  # The SVD would raise for a NaN, on this rank alone.
        norms = torch.linalg.matrix_norm(x.nan_to_num(), 2)
    else:
        norms = statistics(x.unbind())[0]
    real, by_gram = x.dtype.to_real(), preconditioning in ("aol", "schatten")
    if steps or not by_gram:  # Those two do not need it, but their Gram matrices could overflow.
        x = quotient(x, (norms if by_gram else norms + eps).to(real)[:, None, None])
    for i, (a, b, c) in enumerate(steps):
        gram = _gram(x)
        if by_gram and i == 0:
            ord, dims = (1, 2) if preconditioning == "aol" else (2, (1, 2))
            size = torch.linalg.vector_norm(gram, ord, dims, keepdim=True)
            floor = (_FLOOR / norms.square()).to(real).clamp(min=torch.finfo(real).tiny)
            scale = size.maximum(floor[:, None, None]).rsqrt()
            x, gram = x * scale, gram * scale * scale.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = factor @ x if x.stride(2) == 1 else (x.mT @ factor.mT).mT  # Each keeps its strides.
    return x


@dataclass(frozen=True, eq=False, repr=False)
class Orthogonalize(Stage):
    factory, role = "orthogonalize", Role.OPTIMIZER

    eps: Any = hyperparam(EPS)
    steps: Sequence[Sequence[float]] = ()
    adaptive: bool = False
    preconditioning: str = "frobenius"
    layout: str | None = None
    dimension_numbers: Any = None

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        admit_leaves(setup)
        leaves = [leaf for group in setup.groups.values() for leaf in group.leaves]
        stacks(setup.layout, leaves, self.layout, self.dimension_numbers)
        return {}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        found = stacks(ctx.layout, ctx.leaves, self.layout, self.dimension_numbers)
        shapes = [found[leaf.number] for leaf in ctx.leaves]
        run = partial(self._run, ctx.leaves, shapes, list(_batches(ctx, shapes)))
        (updates,) = ctx.callback(run, "it works on whole matrices", [g.values], [self.eps])
        return g.with_values(updates), state

    def _run(
        self, leaves: list[Leaf], shapes: list[Stack], batches: list["_Batch"], given: Arguments
    ) -> Any:
        wholes = [whole(leaf.wrap(x)) for leaf, x in zip(leaves, given.leaves[0], strict=True)]
        inputs = [shape.matrices(x) for shape, x in zip(shapes, wholes, strict=True)]
        done: list[dict[int, Tensor]] = [{} for _ in leaves]
        sends: dict[ProcessGroup, list[tuple[Tensor, int]]] = defaultdict(list)
        for batch in batches:
            matrices, ranks = [inputs[i][j] for i, j in batch.members], batch.ranks
            x, eps = matrices[0][None], given.numbers[0]
            if ranks is None or batch.owner == ranks.rank:
                eps = (eps[[i for i, _ in batch.members]] if eps.ndim else eps).to(x.device)
                x = torch.stack(matrices) if len(matrices) > 1 else x
                with without_autocast(x.device.type):
                    x = newton_schulz(
                        x.mT if batch.tall else x, eps, self.steps, self.preconditioning
                    )
                x = x.mT if batch.tall else x
            else:
                x = x.new_empty((len(matrices), *x.shape[1:]))
            if ranks is not None:
                sends[ranks].append((x := x.contiguous(), batch.owner))
            for (i, j), matrix in zip(batch.members, x, strict=True):
                done[i][j] = matrix
        for ranks, pairs in sends.items():
            ranks.broadcast([x for x, _ in pairs], [owner for _, owner in pairs])
        results = []
        for leaf, shape, g, parts in zip(leaves, shapes, wholes, done, strict=True):
            x = shape.restored([parts[j] for j in sorted(parts)], leaf.whole) if parts else g
            x = (g.conj() * x).sum() * x if self.adaptive else x
            results.append(leaf.form.piece_of(x.contiguous()) if leaf.form else x)
        return [results], {}


@dataclass(frozen=True)
class _Batch:
    members: list[tuple[int, int]]  # Each a leaf's place, and a matrix in its stack.
    ranks: ProcessGroup | None  # That hold them, and get the result from the `owner`.
    owner: int
    tall: bool


def _holders(layout: Layout, group: Group, leaf: Leaf, reduced: bool) -> ProcessGroup | None:
    """Ranks that have the same whole gradient for a leaf."""
    topology = layout.topology
    if leaf.form and len(leaf.form.ranks) == topology.ranks:
        return topology.process_group
    if reduced and group.sharding.reduce:
        return topology.along(group.sharding.reduce)
    return ProcessGroup.of(leaf.form.mesh.get_group(0)) if leaf.form else None


def _batches(ctx: Context, shapes: Sequence[Stack]) -> Iterator[_Batch]:
    """The dearest matrix first, each to the rank with the least work so far. Ranks agree on it."""
    places = [(group, leaf) for group in ctx.groups.values() for leaf in group.leaves]
    costs = [
        min(x.rows, x.columns) ** 2 * (x.rows + x.columns + max(x.rows, x.columns)) for x in shapes
    ]
    loads: dict[ProcessGroup | None, list[int]] = {}
    alike: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    for i in sorted(range(len(shapes)), key=lambda i: -costs[i]):
        (group, leaf), shape = places[i], shapes[i]
        ranks = _holders(ctx.layout, group, leaf, ctx.reduced)
        load = loads.setdefault(ranks, [0] * (ranks.size if ranks else 1))
        for j in range(shape.height if costs[i] else 0):
            owner = load.index(min(load))
            load[owner] += costs[i]
            kind = shape.tall, shape.rows, shape.columns, group.device, group.compute
            alike[ranks, owner, kind].append((i, j))
    for (ranks, owner, (tall, rows, columns, device, _)), members in alike.items():
        most = max(_BATCH[device.type] // (rows * columns), 1)
        for at in range(0, len(members), most):
            yield _Batch(members[at : at + most], ranks, owner, tall)
