"""A sequence of stages, with the numbers that a program takes as inputs set apart."""

import hashlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import Limit, Schedule, compilable, split
from gradtx.core.plan import declared_hyperparams
from gradtx.core.stage import Stage


class Chain:
    """Chains that differ only in their inputs have one `key`, and share their programs."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        self.declared = declared_hyperparams(self.stages)
        self.forms: dict[str, Any] = {}
        self.schedules: dict[int, tuple[str, Schedule, Limit]] = {}  # Those that the host calls.
        inputs: list[Any] = []
        for name, (value, limit) in self.declared.items():
            if callable(value) and not compilable(value, limit):
                self.schedules[len(inputs)], value = (name, value, limit), 0.0
            self.forms[name] = split(value, inputs)
        self.tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        self.numbers = tuple(0.0 if isinstance(x, Tensor) else float(x) for x in inputs)
        self.retraced = [place for place, stage in enumerate(self.stages) if stage.retraced]
        keys = [stage.key() for stage in self.stages], self.forms, list(self.schedules)
        self.key = hashlib.sha256(repr(keys).encode()).hexdigest()

    def __reduce__(self) -> Any:
        return Chain, (self.stages,)

    def __deepcopy__(self, _: Any) -> "Chain":
        return self

    # A call's own inputs follow the chain's.
    @property
    def weight(self) -> int:
        return len(self.numbers)

    @property
    def present(self) -> int:
        return len(self.numbers) + 1

    @property
    def captured(self) -> int:
        return len(self.numbers) + 2
