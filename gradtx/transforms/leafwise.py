"""Rules that run on real tensors, one whole leaf at a time, such as factored moments."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.stage import Role, Setup, Slot, Tensors
from gradtx.core.value import Value
from gradtx.distributed.dtensors import whole
from gradtx.layout.layout import Leaf
from gradtx.transformation.chain import GradientTransformation, of_stages
from gradtx.transforms.rules import Hyperparams, Rule

# From a leaf's shape and the stage's options, the shapes of its moments by name.
Shapes = Callable[..., dict[str, tuple[int, ...]]]


def admit_leaves(setup: Setup, admit: Callable[[Leaf], Any] = lambda _: None) -> None:
    """For a stage that needs whole leaves. `admit` raises for one that it cannot work on."""
    for leaf in (leaf for group in setup.groups.values() for leaf in group.leaves):
        if leaf.cuts:
            raise ValueError(
                f"{setup.name} needs whole leaves, and {leaf.path!r} is declared as a piece of "
                "one; make it a DTensor, or give it another transform"
            )
        try:
            admit(leaf)
        except ValueError as error:
            raise ValueError(f"{setup.name} cannot take {leaf.path!r}: {error}") from None


@dataclass(frozen=True, eq=False, repr=False)
class Leafwise(Rule):
    """ZeRO slices and DTensors are gathered first. Moments are whole, and alike on all ranks."""

    shapes: Shapes | None = None

    @property
    def has_moments(self) -> bool:  # type: ignore[override]
        return self.shapes is not None

    def _moments(self, leaf: Leaf) -> dict[str, tuple[int, ...]]:
        shapes = self.shapes(leaf.whole, **self.options) if self.shapes else {}
        return {f"{name}/{leaf.path}": shape for name, shape in shapes.items()}

    def structure(self) -> Any:
        return super().structure(), [v for v in self.options.values() if not callable(v)]

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        admit_leaves(setup)
        moments = {
            key: torch.zeros(shape, dtype=group.compute.to_real(), device=group.device)
            for group in setup.groups.values()
            for leaf in group.leaves
            for key, shape in self._moments(leaf).items()
        }
        return {**super().init(setup), "moments": Tensors(moments)}

    def results(
        self, elements: list[Value], numbers: dict[str, Any], ctx: Context
    ) -> Sequence[Any]:
        run = partial(self._run, ctx.leaves, list(numbers))
        return ctx.callback(run, "it works on whole matrices", elements, list(numbers.values()))

    def _run(self, leaves: list[Leaf], names: list[str], given: Arguments) -> Any:
        results, state = [], dict(given.state)
        for i, (leaf, piece) in enumerate(zip(leaves, given.leaves[0], strict=True)):
            update, keys = whole(leaf.wrap(piece)), list(self._moments(leaf))
            if update.numel():
                numbers = (x[i] if x.ndim else x for x in given.numbers)
                keywords = {
                    name: x.to(piece.device) for name, x in zip(names, numbers, strict=True)
                }
                with without_autocast(piece.device.type):
                    update, *moments = self.call([update, *map(state.get, keys)], keywords)
                state.update(zip(keys, moments, strict=True))
            results.append(leaf.form.piece_of(update) if leaf.form else update)
        return [results], state


def without_autocast(device: str) -> AbstractContextManager[Any]:
    """A step inside the model's autocast block must still multiply matrices in float32."""
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def leafwise(
    factory: str,
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    hyper: Hyperparams,
    *,
    shapes: Shapes | None = None,
    power: float = 0,
    **options: Any,
) -> GradientTransformation:
    """`rule(g, *moments, **hyper, **options)`, like an elementwise one but on real tensors."""
    return of_stages(
        Leafwise(factory, Role.OPTIMIZER, rule, hyper, options, {}, shapes, power=power)
    )
