"""Where an optimizer's chain comes from."""

from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import ClassVar

from gradtx.bridge.parameters import ParamGroups
from gradtx.core.chain import Chain
from gradtx.core.order import FRONT
from gradtx.core.stage import Stage


@dataclass(frozen=True)
class Source:
    """A chain that was given as it is."""

    chain: Chain
    real: ClassVar[bool] = False  # A complex parameter is trained as its two real parts.
    optional: ClassVar[Collection[str]] = ()  # Moments that exist only if a group's option is on.

    @property
    def places(self) -> Container[int]:
        """The stages that answer to the groups' keys."""
        return range(len(self.chain.stages))

    def for_groups(self, groups: ParamGroups) -> "Source":
        """The source for these groups: this one, unless they need another chain."""
        return self

    def around(
        self, before: tuple[Stage, ...], clip: tuple[Stage, ...], after: tuple[Stage, ...]
    ) -> "Source":
        """A source with these stages added. `clip` goes after the chain's own guards."""
        return Source(Chain([*before, *after_guards(self.chain.stages, clip), *after]))

    def retire(self) -> None:
        """Called at the first step."""


def after_guards(stages: tuple[Stage, ...], more: tuple[Stage, ...]) -> tuple[Stage, ...]:
    at = max((i + 1 for i, stage in enumerate(stages) if stage.role in FRONT), default=0)
    return (*stages[:at], *more, *stages[at:])
