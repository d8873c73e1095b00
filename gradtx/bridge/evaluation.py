"""Putting the weights to evaluate into the model, and the training ones back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge.training import Training
from gradtx.checkpoint.averages import ema_params
from gradtx.contrib.schedule_free import ScheduleFree, schedule_free_eval_params
from gradtx.core.state import State
from gradtx.distributed.drift import fingerprint
from gradtx.distributed.dtensors import local
from gradtx.internals import version_of
from gradtx.transformation.tuning import current


@contextmanager
def averaged(training: Training, which: int | None) -> Iterator[None]:
    """Put the average of `track_ema` into the parameters for the duration of the block.

    Buffers are restored afterwards too, as `update_bn` may have changed them.
    """
    averages, model = ema_params(training.filled(), which), training.parameters.model
    leaves = {x: training.writable(x) for x, mean in averages.items() if mean is not None}
    buffers = [] if model is None else list(model.buffers())
    kept = [(x, x.clone()) for x in (*leaves.values(), *(x.detach() for x in buffers))]
    try:
        for name, leaf in leaves.items():
            leaf.copy_(averages.pop(name))
        yield
    finally:
        for x, value in kept:
            x.copy_(value)


class ScheduleFreeMode:
    """Switches a schedule-free run's parameters between their training and evaluation values.

    Training takes its gradients at `b1 * x + (1 - b1) * z`, and evaluation uses x.

    The state keeps the `b1` that the parameters were made with. It is 1 while they hold x, so a
    checkpoint that is saved then is consistent.
    """

    def __init__(self) -> None:
        self.evaluating = False
        # Each parameter's training value and `_mark`, so that `train` can restore it exactly.
        self._kept: dict[Tensor, tuple[Tensor, Any]] = {}

    def loaded(self, state: State) -> None:
        """Work out from a loaded state whether it was saved in evaluation mode."""
        self._kept = {}
        self.evaluating = any(
            state._read(f"{name}/b1") == 1 != current(state, "b1")[name]
            for name in _stages(state)
            if not state._read(f"{name}/b1").is_meta and state._read(f"{name}/step_count") > 1
        )

    def eval(self, training: Training) -> None:
        if training.fresh:
            return
        params = training.parameters.trained.values()
        kept = {p: p.detach().clone() for p in params}
        _move(training)
        for name in _stages(training.state):
            training.state._read(f"{name}/b1").fill_(1)
        self.evaluating, self._kept = True, {p: (kept[p], _mark(p)) for p in params}

    def train(self, training: Training) -> None:
        state = training.filled()
        slots = [(state._read(f"{x}/b1"), current(state, "b1", True)[x]) for x in _stages(state)]
        # A weight that has been written to since `eval`, as by a load, is not restored.
        kept = {p: value for p, (value, mark) in self._kept.items() if _mark(p) == mark}
        for slot, b1 in slots:
            slot.copy_(1 / b1)  # With 1 / b1, `_move` inverts the move that `eval` made.
        _move(training)
        for slot, b1 in slots:
            slot.copy_(b1)
        for p, value in kept.items():
            p.detach().copy_(value)
        self.evaluating, self._kept = False, {}


def _mark(param: Tensor) -> tuple[int | None, int]:
    """A value that changes whenever the parameter is written to.

    It includes a fingerprint, as a write through `.data` leaves the version unchanged.
    """
    return version_of(param), int(fingerprint([local(param).detach().reshape(-1)]))


def has_two_modes(state: State) -> bool:
    return bool(_stages(state))


def _stages(state: State) -> list[str]:
    pairs = zip(state._plan.names, state._stages, strict=True)
    return [name for name, stage in pairs if isinstance(stage, ScheduleFree)]


@torch.no_grad()
def _move(training: Training) -> None:
    leaves = {name: training.writable(name) for name in training.parameters.trained}
    for name, value in schedule_free_eval_params(training.filled(), leaves).items():
        leaves[name].copy_(value)
