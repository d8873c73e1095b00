"""A wrapper: a stage that decides when, and on what, the stages inside it run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradtx.core.stage import Number, Setup, Slot, Stage


@dataclass(frozen=True, eq=False, repr=False)
class Wrapper(Stage):
    """A stage that runs inner chains, which follow it in the flat list. `ctx.inner` calls them.

    Each inner chain counts its own steps, which its schedules follow. That count is kept as its lag
    behind the whole chain's, so a wrapper that joins a running job does not restart a schedule.
    """

    spans: tuple[int, ...] = field(kw_only=True)  # The number of stages in each inner chain.

    @property
    def whole(self) -> bool:
        return True

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings.items() if name != "spans"}

    def structure(self) -> Any:
        return super().structure(), self.spans

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        if setup.skips_missing and self.masks and self.every_leaf:
            raise ValueError(
                f"under gx.Optimizer, {setup.name} cannot be inside masked or partition; put it "
                "around them"
            )
        return {lag_slot(i): Number() for i in range(len(self.spans))}


def lag_slot(inner: int) -> str:
    return f"lag_{inner}" if inner else "lag"


def inner_chains(stages: Sequence[Stage], place: int) -> Iterator[range]:
    """The places of each of a stage's inner chains."""
    start = place + 1
    for span in getattr(stages[place], "spans", ()):
        yield range(start, start := start + span)


def enclosing(stages: Sequence[Stage]) -> list[list[tuple[int, int]]]:
    """For each stage, the place and inner chain of each wrapper around it, outermost first."""
    found: list[list[tuple[int, int]]] = [[] for _ in stages]
    for place in range(len(stages)):
        for i, places in enumerate(inner_chains(stages, place)):
            for inner in places:
                found[inner].append((place, i))
    return found


def lag_keys(stages: Sequence[Stage], names: Sequence[str]) -> dict[str, str]:
    """By stage, the key of the lag that its schedules subtract from the step.

    A wrapper takes the lag of its own first inner chain.
    """
    keys = {}
    for place, around in enumerate(enclosing(stages)):
        for wrapper, i in [(place, 0)] if isinstance(stages[place], Wrapper) else around[-1:]:
            keys[names[place]] = f"{names[wrapper]}/{lag_slot(i)}"
    return keys
