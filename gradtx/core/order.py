"""The order rules: chains that would give wrong numbers are refused, with a right order."""

from collections.abc import Iterator, Sequence
from typing import Any

from gradtx.core.hyperparams import is_number
from gradtx.core.kinds import Adapter, Search
from gradtx.core.stage import Role, Stage, first_with
from gradtx.core.wrapper import enclosing
from gradtx.layout.selectors import Labelled

FRONT = (Role.SCALE, Role.WINDOW, Role.REDUCE, Role.UNSCALE, Role.CHECK, Role.SPIKE)
_WHOLE, _SINGLE = (*FRONT, Role.WATCH), FRONT[:4]


def check_order(stages: Sequence[Stage], *, prereduced: bool = False) -> None:
    """Refuse a chain whose stages are in a wrong order.

    `prereduced` says that some gradients hold other ranks' work: those of experts, or of FSDP2.
    """
    other = first_with(Role.WINDOW, stages) or first_with(Role.UNSCALE, stages)
    for search in (stage for stage in stages if isinstance(stage, Search) and other):
        raise ValueError(
            f"{search.factory} takes true gradients of the whole loss from the function that it is "
            f"given; drop {other.factory}, and have that function add up any micro-batches"
        )
    for place, (stage, around) in enumerate(zip(stages, enclosing(stages), strict=True)):
        adapts = isinstance(stage, Adapter)
        outer = stages[around[-1][0]].factory if around else adapts and stage.masks and "a mask"
        if outer and (stage.role in _WHOLE or adapts):
            raise ValueError(
                f"{stage.factory} acts on the whole call, and cannot be inside {outer}; put it in "
                "the outer chain"
            )
        for rate in (x for x in stages[:place] if stage.before_rate and _turns(x, stage)):
            raise ValueError(
                f"{stage.factory} compares signs, which {rate.factory} may have turned round; put "
                "it between the moments and the rate, as after scale_by_adam and not after adam"
            )
        if isinstance(stage, Adapter):
            stage.check_place(stages[:place], stages[place + 1 :])
    for fault in _faults(stages, prereduced):
        raise ValueError(f"{fault}. A right order is: {', '.join(_mended(stages))}")


def _turns(early: Stage, late: Stage) -> bool:
    """Whether `early` may flip the signs that `late` sees, as a rate or a negative factor does."""
    factor: Any = early.hyperparams.get(early.rate_factor or "", [1])[0]
    is_rate = "learning_rate" in early.hyperparams or (is_number(factor) and factor < 0)
    labels = {id(x.labels): x.label for x in early.masks if isinstance(x, Labelled)}
    apart = (
        labels.get(id(x.labels), x.label) != x.label for x in late.masks if isinstance(x, Labelled)
    )
    return bool(early.rate_factor) and is_rate and not any(apart)


def _faults(stages: Sequence[Stage], prereduced: bool) -> Iterator[str]:
    """A message for each order rule that the stages break."""

    def places(*roles: Role) -> list[int]:
        return [i for i, stage in enumerate(stages) if stage.role in roles]

    def before(early: list[int], *late: Role) -> list[tuple[str, str]]:
        return [
            (stages[i].factory, stages[j].factory) for j in places(*late) for i in early if i < j
        ]

    for role in _WHOLE:
        if (count := len(places(role))) > 1 and role in _SINGLE:
            yield f"A chain takes one {role.value}, and this one has {count}"
        for name in (stages[i].factory for i in places(role) if stages[i].masks):
            yield f"{name} acts on the whole gradient, and cannot be inside masked or partition"
    scale, unscale = first_with(Role.SCALE, stages), first_with(Role.UNSCALE, stages)
    moments = [i for i, stage in enumerate(stages) if stage.has_moments]
    if scale and not unscale:
        yield "scale_loss needs unscale, or the updates stay scaled"
    if scale and scale.dynamic:
        if not places(Role.CHECK):
            yield "A dynamic scale_loss moves on the verdict of check_finite, and there is none"
        if before(places(Role.CHECK), Role.WINDOW) and before(places(Role.WINDOW), Role.UNSCALE):
            yield "check_finite could move the scale while scaled gradients wait in accumulate"
    if scale or (unscale and unscale.scale is not None):
        for early, _ in before(
            places(Role.CLIP, Role.OPTIMIZER, Role.SPIKE) + moments, Role.UNSCALE
        ):
            yield f"{early} comes before unscale, and would see scaled gradients"
    for early, late in before(moments, Role.CHECK, Role.SPIKE):
        yield f"{early} comes before {late}, and would remember gradients that are then rejected"
    for guard, fault in (Role.CHECK, "an inf"), (Role.SPIKE, "a spike"):
        for stage in stages[: min(places(guard), default=0)]:
            if guard in stage.hides:
                yield f"{stage.factory} comes before {guard.value}, and would hide {fault} from it"
    for early, _ in before(moments + places(Role.SPIKE), Role.REDUCE):
        yield f"{early} comes before shard_reduce, and its state would differ from rank to rank"
    if prereduced:
        for early, _ in before(places(Role.CLIP, Role.OPTIMIZER), Role.REDUCE):
            yield (
                f"{early} comes before shard_reduce, but expert and FSDP2 gradients already hold "
                "other ranks' work"
            )


def _mended(stages: Sequence[Stage]) -> list[str]:
    """The stages' names in a right order, with those that a loss scale needs added."""
    present = {stage.role for stage in stages}
    if scale := first_with(Role.SCALE, stages):
        present |= {Role.UNSCALE, Role.CHECK} if scale.dynamic else {Role.UNSCALE}
    rest = [stage.factory for stage in stages if stage.role not in FRONT]
    return [role.value for role in FRONT if role in present] + rest
