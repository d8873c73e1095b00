"""What a report holds."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Offender(NamedTuple):
    """A leaf that held values that are not finite."""

    path: str
    nans: int
    infs: int


class Rejection(NamedTuple):
    """The latest rejected gradient."""

    reason: str
    step: int  # The update that it was meant for, from 1.
    scale_before: float
    scale_after: float


@dataclass(frozen=True, repr=False)
class Facts:
    applied: bool
    reason: str | None
    step: int
    skipped: int
    skipped_in_a_row: int
    grad_norm: float | None
    leaf_norms: dict[str, float]
    loss_scale: float | None
    learning_rate: float | None
    offenders: tuple[Offender, ...]
    bad_ranks: tuple[int, ...]
    stuck: bool
    tracked: dict[str, dict[str, float]] = field(default_factory=dict)
    update_norm: float | None = None
    param_norm: float | None = None
    update_ratio: float | None = None
    clipped: bool | None = None
    _rejection: Rejection | None = None
    _dynamic: bool = False
    _window: tuple[int, int | None] = field(default=(0, None))
    _usual_norm: float | None = None
    _losses: tuple[float, ...] = ()  # Of the latest spike, and the usual one.

    @property
    def update_norms(self) -> dict[str, float]:
        return self.tracked.get("update_norm", {})

    @property
    def param_norms(self) -> dict[str, float]:
        return self.tracked.get("param_norm", {})

    def scalars(self, leaves: bool = False) -> dict[str, float]:
        """The fields that are numbers and not `None`, for TensorBoard or W&B.

        Args:
            leaves: Add `grad_norm/<path>` for each leaf, and `<name>/<path>` for all that is
                `tracked`. `track_norms` has `update_norm`, `param_norm` and `update_ratio`.

        >>> gx.report(gx.sgd(0.5).init(torch.zeros(2))).scalars()["learning_rate"]
        0.5
        """
        values = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        found = {key: float(v) for key, v in values.items() if isinstance(v, int | float)}
        for key, row in ({"grad_norm": self.leaf_norms} | self.tracked).items() if leaves else ():
            found |= {f"{key}/{path}": value for path, value in row.items()}
        return found
