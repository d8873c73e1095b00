"""Rules that need one whole leaf at a time: its norm, its rows, or the matrix that it is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparams import Hyperparam, Limit
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Trait
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx.layout.layout import Leaf
from gradtx.ranks.dtensors import whole
from gradtx.transforms.elementwise import Rule, RuleStage
from gradtx_kernels import Leaves, statistics, widest

# From a leaf's shape and the stage's settings, the shapes of its moments by name.
Shapes = Callable[..., dict[str, tuple[int, ...]]]


class Leafwise(RuleStage):
    """ZeRO slices and DTensors are gathered first. Moments are whole, and alike on all ranks."""

    shapes: Shapes | None
    admit: Callable[..., Any] | None  # Raises for a shape that the rule cannot work on.

    def _moments(self, leaf: Leaf) -> dict[str, tuple[int, ...]]:
        return self.shapes(leaf.whole, **self.settings) if self.shapes else {}

    def structure(self) -> Any:
        return super().structure(), [v for v in self.settings.values() if not callable(v)]

    def setup(self, setup: Setup) -> None:
        super().setup(setup)
        for group in setup.groups.values():
            for leaf in group.leaves:
                if leaf.cuts:
                    raise ValueError(
                        f"{setup.name} needs whole leaves, and {leaf.path!r} is declared as a "
                        "piece of one; make it a DTensor, or give it another transform"
                    )
                for name, shape in self._moments(leaf).items():
                    moment = torch.zeros(shape, dtype=group.compute.to_real(), device=group.device)
                    setup.keep(f"{name}/{leaf.path}", moment)
                try:
                    if self.admit:
                        self.admit(leaf.whole, **self.settings)
                except ValueError as error:
                    raise ValueError(f"{setup.name} cannot take {leaf.path!r}: {error}") from None

    def apply(self, turn: Turn) -> None:
        run, keywords = turn.run, self.keywords(turn)
        for lane in turn.lanes:
            group, results = lane.group, []
            grads = run.whole(lane, run.materialise(lane))
            params = run.whole_params(lane) if "param" in self.wants else []
            here = {
                k: v.to(group.device) if isinstance(v, Tensor) else v for k, v in keywords.items()
            }
            for i, leaf in enumerate(group.leaves):
                if params:
                    here["param"] = whole(leaf.wrap(params[i])).to(group.compute)
                keys = [f"{name}/{leaf.path}" for name in self._moments(leaf)]
                update = whole(leaf.wrap(grads[i]))
                if update.numel():
                    with _without_autocast(group.device.type):
                        result = self.rule(update, *map(turn.get, keys), **here)
                    update, *moments = result if keys else (result,)
                    for key, moment in zip(keys, moments, strict=True):
                        turn.propose(key, moment)
                results.append(leaf.form.piece_of(update) if leaf.form else update)
            run.resume(lane, Leaves([result.to(group.compute) for result in results]))


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    """A step inside the model's autocast block must still multiply matrices in float32."""
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def leafwise(
    factory: str,
    rule: Rule,
    hyper: Mapping[str, tuple[Hyperparam, Limit]],
    *,
    traits: Trait = Trait.RULE,
    shapes: Shapes | None = None,
    admit: Callable[..., Any] | None = None,
    **settings: Any,
) -> GradientTransformation:
    """`rule(g, *moments, **hyper, **settings)`, like an elementwise one but on real tensors."""
    stage = Leafwise(
        factory, rule, hyper, traits | (Trait.MOMENTS if shapes else traits), **settings
    )
    stage.shapes, stage.admit = shapes, admit
    return of_stages(stage)


def norm_of(leaf: Tensor) -> Tensor:
    """Accurate on long leaves, where torch's float32 norm is not."""
    return statistics(Leaves([leaf]))[0, 0]


def norm_over(leaf: Tensor, axes: Sequence[int]) -> Tensor:
    wide = leaf.abs().to(widest(leaf.device))
    return torch.linalg.vector_norm(wide, dim=tuple(axes) or None, keepdim=True)
