"""`attach`: gradtx inside a Hugging Face Trainer, which is known here only by its methods."""

import math
from typing import Any, TypeVar

from gradtx.bridge.from_torch import take_over
from gradtx.bridge.optimizer import Optimizer
from gradtx.core.state import optimizer_of
from gradtx.reporting.report import report
from gradtx.transformation.chain import chain
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of
from gradtx.transforms.clipping import clip_by_global_norm

Trainer = TypeVar("Trainer")


def attach(
    trainer: Trainer,
    *,
    before: GradientTransformation | None = None,
    after: GradientTransformation | None = None,
) -> Trainer:
    """Have a Hugging Face `Trainer`, or a subclass, step through gradtx. Returns the trainer.

    Its optimizer is taken over as by `from_torch`, so its rate, decay groups, scheduler and
    checkpoints hold. Its `max_grad_norm` becomes a stage after `before`, so that guards see the
    gradient as it was. Its logs get `grad_norm` and `skipped` from the chain.

    Args:
        trainer: One that has not begun to train. It may have been given a `gx.Optimizer`.
        before: Runs on the gradients first, as `check_finite` and `skip_spikes` do.
        after: Runs on the optimizer's updates, as `track_ema` does.

    >>> gx.attach(trainer, before=gx.chain(gx.check_finite(), gx.skip_spikes()))  # doctest: +SKIP
    >>> trainer.train()  # doctest: +SKIP
    """
    if not all(hasattr(trainer, name) for name in ("create_optimizer", "accelerator", "args")):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}")
    stages = (() if tx is None else stages_of(tx, "attach") for tx in (before, after))
    _Attachment(trainer, *(of_stages(*own) for own in stages)).install()
    return trainer


class _Attachment:
    """Replaces the trainer's methods that create the optimizer, clip, log and save."""

    def __init__(
        self, trainer: Any, before: GradientTransformation, after: GradientTransformation
    ) -> None:
        if isinstance(getattr(trainer.create_optimizer, "__self__", None), _Attachment):
            raise ValueError("gradtx is already attached to this trainer; make a new trainer")
        plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        if trainer.is_deepspeed_enabled or getattr(plugin, "fsdp_version", 2) != 2:
            raise ValueError(
                "DeepSpeed and FSDP1 hand an optimizer flat shards, whose norm would be this "
                "rank's alone; use DDP, or FSDP2 with fsdp_config={'version': 2}"
            )
        self.trainer, self.before, self.after = trainer, before, after
        self.optimizer: Optimizer | None = None
        self._create, self._log, self._save = (
            trainer.create_optimizer,
            trainer.log,
            trainer.save_model,
        )

    def install(self) -> None:
        trainer = self.trainer
        trainer.create_optimizer, trainer.log = self.create_optimizer, self.log
        trainer.save_model = self.save_model
        trainer._clip_grad_norm = trainer._get_grad_norm = self.leave_gradients

    def create_optimizer(self, *args: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        self._create(*args, **keywords)
        trainer.accelerator.clip_grad_norm_ = self.leave_gradients
        own = optimizer_of(trainer.optimizer)
        # A clip at infinity still measures the norm, for the logs.
        limit = trainer.args.max_grad_norm
        clip = clip_by_global_norm(limit if limit and limit > 0 else math.inf)
        if own is None:
            before = chain(self.before, clip)
            own = trainer.optimizer = take_over(
                trainer.optimizer, before, self.after, False, trainer.model
            )
        elif own is not self.optimizer:
            own._surround(self.before._stages, clip._stages, self.after._stages)
        self.optimizer = own
        return trainer.optimizer

    def leave_gradients(self, *_: Any, **__: Any) -> None:
        """Stands in for Trainer's clip and norm, which the chain computes instead."""
        if optimizer_of(self.trainer.optimizer) is not self.optimizer or self.optimizer is None:
            raise RuntimeError(
                "this trainer made its optimizer without calling create_optimizer, so gradtx could "
                "not take it over; wrap it in gx.from_torch yourself, and set max_grad_norm=0"
            )

    def log(self, logs: dict[str, float], *args: Any, **keywords: Any) -> Any:
        if "loss" in logs and self.optimizer is not None:
            found = report(self.optimizer)
            logs["skipped"] = found.skipped
            if found.grad_norm is not None:
                logs["grad_norm"] = found.grad_norm
            if self.optimizer._training.groups.scheduled and found.learning_rate is not None:
                logs["learning_rate"] = found.learning_rate
        return self._log(logs, *args, **keywords)

    def save_model(self, *args: Any, **keywords: Any) -> Any:
        """A schedule-free run is saved at its average. Trainer calls `train()` before each step."""
        if self.optimizer is not None:
            self.optimizer.eval()
        return self._save(*args, **keywords)
