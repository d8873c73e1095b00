"""What a report holds."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

BY_LEAF = "grad_norm", "update_norm", "param_norm", "update_ratio"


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
    update_norms: dict[str, float] = field(default_factory=dict)
    param_norms: dict[str, float] = field(default_factory=dict)
    update_norm: float | None = None
    param_norm: float | None = None
    update_ratio: float | None = None
    clipped: bool | None = None
    _rejection: Rejection | None = None
    _dynamic: bool = False
    _window: tuple[int, int | None] = field(default=(0, None))
    _usual_norm: float | None = None
    _losses: tuple[float, ...] = ()  # Of the latest spike, and the usual one.

    def scalars(self, leaves: bool = False) -> dict[str, float]:
        """The fields that are numbers and not `None`, for TensorBoard or W&B.

        Args:
            leaves: Add `grad_norm/<path>` for each leaf, and under `track_norms` its
                `update_norm/`, `param_norm/` and `update_ratio/`.

        >>> gx.report(gx.sgd(0.5).init(torch.zeros(2))).scalars()["learning_rate"]
        0.5
        """
        values = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        found = {key: float(v) for key, v in values.items() if isinstance(v, int | float)}
        pairs = zip(self.update_norms.items(), self.param_norms.values(), strict=True)
        ratios = {path: x and (x / size if size else math.inf) for (path, x), size in pairs}
        rows = self.leaf_norms, self.update_norms, self.param_norms, ratios
        for key, row in zip(BY_LEAF, rows, strict=True) if leaves else ():
            found |= {f"{key}/{path}": value for path, value in row.items()}
        return found
