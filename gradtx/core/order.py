"""The order rules: chains that would give wrong numbers are refused, with a right order."""

from collections.abc import Iterator, Sequence

from gradtx.core.stage import Stage, Trait

_FRONT = {
    Trait.SCALE: "scale_loss",
    Trait.WINDOW: "accumulate",
    Trait.REDUCE: "shard_reduce",
    Trait.UNSCALE: "unscale",
    Trait.CHECK: "check_finite",
    Trait.SPIKE: "skip_spikes",
}


def check_order(stages: Sequence[Stage], *, pooled: bool = False) -> None:
    """`pooled` says that some gradients hold other ranks' work: experts, or FSDP2."""
    for fault in _faults(stages, pooled):
        raise ValueError(f"{fault}. A right order is: {', '.join(_mended(stages))}")


def _faults(stages: Sequence[Stage], pooled: bool) -> Iterator[str]:
    def places(trait: Trait) -> list[int]:
        return [i for i, stage in enumerate(stages) if stage.traits & trait]

    def before(early: Trait, late: Trait) -> list[tuple[str, str]]:
        pairs = ((i, j) for i in places(early) for j in places(late) if i < j)
        return [(stages[i].factory, stages[j].factory) for i, j in pairs]

    for trait, name in _FRONT.items():
        if len(places(trait)) > 1 and trait not in Trait.CHECK | Trait.SPIKE:
            yield f"A chain takes one {name}, and this one has {len(places(trait))}"
        if any(stages[i].masks for i in places(trait)):
            yield f"{name} acts on the whole gradient, and cannot be inside masked or partition"
    if places(Trait.SCALE) and not places(Trait.UNSCALE):
        yield "scale_loss needs unscale, or the updates stay scaled"
    if places(Trait.DYNAMIC):
        if not places(Trait.CHECK):
            yield "A dynamic scale_loss moves on the verdict of check_finite, and there is none"
        if before(Trait.CHECK, Trait.WINDOW) and before(Trait.WINDOW, Trait.UNSCALE):
            yield "check_finite could move the scale while scaled gradients wait in accumulate"
    if places(Trait.SCALE | Trait.GIVEN):
        for early, _ in before(Trait.CLIP | Trait.RULE | Trait.SPIKE, Trait.UNSCALE):
            yield f"{early} comes before unscale, and would see scaled gradients"
    for early, late in before(Trait.MOMENTS, Trait.CHECK | Trait.SPIKE):
        yield f"{early} comes before {late}, and would remember gradients that are then rejected"
    for early, _ in before(Trait.MOMENTS | Trait.SPIKE, Trait.REDUCE):
        yield f"{early} comes before shard_reduce, and its state would differ from rank to rank"
    if pooled:
        for early, _ in before(Trait.CLIP | Trait.RULE, Trait.REDUCE):
            yield (
                f"{early} comes before shard_reduce, but expert and FSDP2 gradients already hold "
                "other ranks' work"
            )


def _mended(stages: Sequence[Stage]) -> list[str]:
    present = Trait.NONE
    for stage in stages:
        present |= stage.traits
    present |= Trait.UNSCALE if present & Trait.SCALE else Trait.NONE
    present |= Trait.CHECK if present & Trait.DYNAMIC else Trait.NONE
    rest = [s.factory for s in stages if not any(s.traits & trait for trait in _FRONT)]
    return [name for trait, name in _FRONT.items() if present & trait] + rest
