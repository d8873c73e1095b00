"""L-BFGS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import Hyperparam, check_count
from gradtx.core.stage import Number, Role, Setup, Slot, Stage, Tensors, Values, refuse_pieces
from gradtx.distributed.dtensors import whole
from gradtx.layout.layout import Leaf
from gradtx.optimizers.linesearch.line import dot
from gradtx.optimizers.linesearch.zoom import scale_by_zoom_linesearch
from gradtx.transformation.chain import chain
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.momentum import quotient
from gradtx.transforms.scaling import scale, scale_by_learning_rate

_LAST, _MEMORIES = ("params", "updates"), ("diff_params_memory", "diff_updates_memory")


@dataclass(frozen=True, eq=False, repr=False)
class ScaleByLbfgs(Stage):
    """It works on all its leaves as one vector. Its state is whole, and alike on all ranks."""

    factory, role = "scale_by_lbfgs", Role.OPTIMIZER
    has_moments = every_leaf = True

    memory_size: int
    scale_init_precond: bool

    def structure(self) -> Any:
        return super().structure(), self.memory_size

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        refuse_pieces(setup)
        if setup.layout.topology.stages > 1:
            raise ValueError(
                f"{setup.name} needs all its leaves on each rank, and pipeline stages hold "
                "different ones; use another optimizer"
            )
        rows = dict.fromkeys(_LAST, ()) | dict.fromkeys(_MEMORIES, (self.memory_size,))
        state = {
            f"{field}/{leaf.path}": torch.zeros(
                (*front, *leaf.whole), dtype=group.compute, device=group.device
            )
            for group in setup.groups.values()
            for leaf in group.leaves
            for field, front in rows.items()
        }
        dtype = reduce(torch.promote_types, (x.dtype for x in state.values()), torch.float32)
        state["weights_memory"] = torch.zeros(
            self.memory_size, dtype=dtype.to_real(), device=setup.layout.home
        )
        return {"count": Number(0, torch.int64), "memory": Tensors(state)}

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        if not ctx.leaves:
            return g, state
        run, why = partial(self._run, ctx.leaves), "it takes inner products in turn"
        (direction,) = ctx.callback(run, why, [ctx.params, g.values], [state["count"]])
        return g.with_values(direction), {"count": state["count"] + 1}

    def _run(self, leaves: Sequence[Leaf], given: Arguments) -> Any:
        old, count = given.state, given.numbers[0].long()
        weights = old["weights_memory"]
        likes = [old[f"params/{leaf.path}"] for leaf in leaves]

        def joined(tensors: Sequence[Tensor], *front: int) -> Tensor:
            pairs = zip(tensors, likes, strict=True)
            flats = [x.to(weights.device, y.dtype).reshape(*front, y.numel()) for x, y in pairs]
            return torch.cat(flats, -1)

        def kept(field: str, *front: int) -> Tensor:
            return joined([old[f"{field}/{leaf.path}"] for leaf in leaves], *front)

        def split(vectors: Tensor) -> list[Tensor]:
            pairs = zip(vectors.split([y.numel() for y in likes], -1), likes, strict=True)
            return [
                (x if y.is_complex() else x.real).to(y).reshape((*x.shape[:-1], *y.shape))
                for x, y in pairs
            ]

        x, g = (
            joined([whole(leaf.wrap(piece)) for leaf, piece in zip(leaves, pieces, strict=True)])
            for pieces in given.leaves
        )
        s, y = (
            torch.where(count > 0, now - kept(field), 0)
            for field, now in zip(_LAST, (x, g), strict=True)
        )
        # The memory is a ring. Selections keep its position on the device, and let vmap batch it.
        ring = torch.arange(self.memory_size, device=count.device)
        newest, curvature = ring == (count - 1) % self.memory_size, dot(y, s)
        weights = torch.where(newest, _finite(quotient(1, curvature), 0), weights)
        memories = [
            torch.where(newest[:, None], row, kept(field, self.memory_size))
            for field, row in zip(_MEMORIES, (s, y), strict=True)
        ]
        gamma: Any = 1.0
        if self.scale_init_precond:
            change, first = dot(y, y), dot(g, g).detach().rsqrt().clamp(max=1)
            later = torch.where(change > 0, _finite(quotient(curvature, change), 1), 1)
            gamma = torch.where(count > 0, later, first)
        by_age = (ring + count) % self.memory_size
        direction = _two_loops(g, memories[0][by_age], memories[1][by_age], weights[by_age], gamma)

        new = {"weights_memory": weights}
        for field, vectors in zip(_LAST + _MEMORIES, (x, g, *memories), strict=True):
            new.update(zip((f"{field}/{x.path}" for x in leaves), split(vectors), strict=True))
        pairs = zip(leaves, split(direction), strict=True)
        return [[leaf.form.piece_of(d) if leaf.form else d for leaf, d in pairs]], new


def _finite(x: Tensor, otherwise: float) -> Tensor:
    """Near a minimum at 0 the curvature gets so small that dividing by it overflows."""
    return x.where(~x.isinf(), otherwise)


def _two_loops(g: Tensor, steps: Tensor, changes: Tensor, weights: Tensor, gamma: Any) -> Tensor:
    """The inverse Hessian's estimate times `g`, from pairs that go from oldest to newest."""
    pairs, alphas = list(zip(steps, changes, weights, strict=True)), []
    for s, y, rho in reversed(pairs):
        alphas.append(rho * dot(s, g))
        g = torch.addcmul(g, y, alphas[-1], value=-1)
    g = g * gamma
    for s, y, rho in pairs:
        g = torch.addcmul(g, s, alphas.pop() - rho * dot(y, g))
    return g


@factory
def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True
) -> GradientTransformation:
    """Multiply by an estimate of the inverse Hessian, from the last `memory_size` steps.

    With `s` a change of the parameters and `y` that of the gradient, the estimate starts from the
    identity, times `<s, y> / <y, y>` if `scale_init_precond`. The first step is then at most 1
    long. It keeps `2 * memory_size + 2` copies of the parameters, whole on every rank.

    >>> tx, w = gx.scale_by_lbfgs(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.6000, -0.8000])
    """
    memory_size = check_count("scale_by_lbfgs: memory_size", memory_size)
    return of_stages(ScaleByLbfgs(memory_size, bool(scale_init_precond)))


_ZOOM = scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")


@factory
def lbfgs(
    learning_rate: Hyperparam | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """`scale_by_lbfgs`, the learning rate, and a line search, which is by default the zoom.

    The line search needs `value=`, `grad=` and `value_fn=` in each call.

    Args:
        linesearch: A line search, or `None`.

    >>> def loss(w):
    ...     return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
    >>> tx, w = gx.lbfgs(), torch.zeros(2)
    >>> state, value_and_grad = tx.init(w), gx.value_and_grad_from_state(loss)
    >>> for _ in range(30):
    ...     value, grad = value_and_grad(w, state=state)
    ...     w, state = tx.step(grad, state, w, value=value, grad=grad, value_fn=loss)
    >>> w.round(decimals=3)
    tensor([1., 1.])
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale(-1.0) if learning_rate is None else scale_by_learning_rate(learning_rate),
        *([] if linesearch is None else [linesearch]),
    )
