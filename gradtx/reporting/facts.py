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
    _rejection: Rejection | None = None
    _dynamic: bool = False
    _window: tuple[int, int | None] = field(default=(0, None))
    _usual_norm: float | None = None

    def scalars(self) -> dict[str, float]:
        """The fields that are numbers and not `None`, for TensorBoard or W&B."""
        values = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return {key: float(v) for key, v in values.items() if isinstance(v, int | float)}
