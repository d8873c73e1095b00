"""`Optimizer`: a chain as a `torch.optim.Optimizer`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge.modules import trainable
from gradtx.bridge.skip_log import Mailbox, SkipLog
from gradtx.checkpoint.local import load_local, save_local, views
from gradtx.core import outcomes
from gradtx.core.stage import Role
from gradtx.core.state import State, usable
from gradtx.reporting.metrics import metrics
from gradtx.reporting.report import report
from gradtx.transformation.chain import GradientTransformation, stages_of
from gradtx.transformation.tuning import current, set_hyperparams
from gradtx.transforms.loss_scale import scaled

_HOSTS_OWN = (Role.SCALE, Role.UNSCALE, Role.WINDOW, Role.REDUCE)
_FIXED = "the set of trained parameters is fixed; build a new gx.Optimizer after changing it"
_SHARED = "shared/"  # Marks the entries that ride along with the first parameter's.


class Optimizer(torch.optim.Optimizer):
    """A chain as a torch optimizer, for `.backward()` loops, Hugging Face Trainer and Lightning.

    It trains the parameters that require grad, in place. There is one param group for each
    learning rate, and torch's schedulers can move its `lr`. Skipped steps are logged to the
    logger `gradtx`, and `gx.report(optimizer)` explains the last step.

    Args:
        model: The module to train.
        tx: The chain.
        own_loop: Allow `scale_loss`, `unscale`, `accumulate` and `shard_reduce`. Trainers do
            that work themselves, and it must not be done twice.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = gx.Optimizer(model, gx.chain(gx.check_finite(), gx.adamw(1e-3)))
    >>> model(torch.ones(2)).sum().backward()
    >>> optimizer.step()
    >>> gx.report(optimizer).applied
    True
    """

    def __init__(
        self, model: torch.nn.Module, tx: GradientTransformation, *, own_loop: bool = False
    ) -> None:
        stages, params = stages_of(tx, "Optimizer"), trainable(model)
        own = [stage.factory for stage in stages if stage.role in _HOSTS_OWN]
        if own and not own_loop:
            raise ValueError(
                f"trainers scale, accumulate and reduce by themselves, so {', '.join(own)} would "
                "do it twice; take them out, or pass own_loop=True if the loop is yours"
            )
        if not params:
            raise ValueError("the model has no parameter that requires grad")
        self._tx, self._state = tx, tx.init(params)
        self._frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
        self._loss_scaled, self._mailbox, self._log = False, Mailbox(), SkipLog()
        self._zero_for_none = any(stage.role in (Role.WINDOW, Role.REDUCE) for stage in stages)

        # A parameter joins the first rate that reaches it, or else the first group.
        plan, rates = self._state._plan, current(self._state, "learning_rate")
        self._rates: list[str | None] = [*rates] or [None]
        places = [plan.names.index(name) for name in rates]
        homes: dict[str, int] = {}
        for group in plan.layout.groups:
            home = next((i for i, place in enumerate(places) if place in group.stages), 0)
            homes |= {name: home for leaf in group.leaves for name in leaf.names}
        self._names = [[n for n in params if homes[n] == i] for i in range(len(self._rates))]
        self._known: list[float | None] = [float(rate) for rate in rates.values()] or [0.0]
        groups = zip(self._names, self._known, strict=True)
        super().__init__(
            [{"params": [params[name] for name in names], "lr": lr} for names, lr in groups],
            {"lr": self._known[0]},
        )
        self._adopt(self._state)

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss times the current scale. With `scale_loss`, call `.backward()` on this."""
        self._loss_scaled = True
        return scaled(loss, self._state)

    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Run the closure, if any, and then the chain on `.grad`. `extra` is as for `tx.step`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step(extra)
        return loss

    @torch.compiler.disable
    def _step(self, extra: dict[str, Any]) -> None:
        params, state = self._params(), self._current_state()
        grads = {name: param.grad for name, param in params.items()}
        absent = {name for name, grad in grads.items() if grad is None}
        if len(absent) == len(grads) and not self._zero_for_none:
            state._read(outcomes.OUTCOME).fill_(outcomes.EMPTY)
            return
        if state._plan.scale and not self._loss_scaled and len(absent) < len(grads):
            raise RuntimeError(
                "the chain unscales the gradients, but the loss was not scaled; call "
                "optimizer.scaled(loss).backward()"
            )
        self._state = self._tx._call(
            grads, state, params, None, True, extra, not self._zero_for_none
        )[1]
        self._loss_scaled = False
        self._listen()

    def _params(self) -> dict[str, Tensor]:
        """Read anew each time: hosts replace and move parameters."""
        if [len(group["params"]) for group in self.param_groups] != list(map(len, self._names)):
            raise RuntimeError(f"param_groups has changed: {_FIXED}")
        pairs = zip(self._names, self.param_groups, strict=True)
        return {n: p for names, group in pairs for n, p in zip(names, group["params"], strict=True)}

    def _current_state(self) -> State:
        """The state, once it has followed the parameters' devices and the groups' rates."""
        params = self._params()
        flipped = [name for name, p in params.items() if not p.requires_grad]
        if flipped := flipped or [name for name, p in self._frozen.items() if p.requires_grad]:
            raise RuntimeError(f"requires_grad of {flipped[0]!r} has changed: {_FIXED}")
        groups = usable(self._state)._plan.layout.groups
        if any(
            (params[leaf.names[0]].device, params[leaf.names[0]].dtype)
            != (group.device, group.dtype)
            for group in groups
            for leaf in group.leaves
        ):
            fresh, untouched = self._tx.init(params), self._state._read(outcomes.OUTCOME)
            if untouched.is_meta or untouched == outcomes.NEW:
                self._known = [
                    known if self._scheduled(i) else None for i, known in enumerate(self._known)
                ]
            else:
                fresh = load_local(fresh, *save_local(self._state))
            self._adopt(fresh)
        for i, (group, name) in enumerate(zip(self.param_groups, self._rates, strict=True)):
            if (lr := float(group["lr"])) != self._known[i]:
                if self._scheduled(i):
                    has = "its own schedule" if name else "no learning rate"
                    raise RuntimeError(
                        f"lr was set to {lr}, but the chain has {has}; "
                        "drop the host's scheduler, or give the chain a number as its learning_rate"
                    )
                self._state = set_hyperparams(self._state, **{f"{name}.learning_rate": lr})
                self._known[i] = lr
        return self._state

    def _scheduled(self, group: int) -> bool:
        """Whether the group's `lr` is the chain's to set."""
        name = self._rates[group]
        return name is None or callable(self._tx._chain.declared[f"{name}.learning_rate"][0])

    def _adopt(self, state: State) -> None:
        by_name = views(state, state._tensors)
        self._state = state
        self.state = defaultdict(
            dict, {p: dict(by_name.get(n, {})) for n, p in self._params().items()}
        )

    def _listen(self) -> None:
        numbers, rates = metrics(self._state), current(self._state, "learning_rate")
        heard = self._mailbox.exchange(
            [numbers["skipped"], numbers["stuck"], *rates.values(), numbers["grad_norm"]]
        )
        if heard is not None:
            self._log.hear(heard[0], bool(heard[1]), lambda: report(self._state))
            for i, rate in enumerate(heard[2:-1]):
                if self._scheduled(i):
                    self.param_groups[i]["lr"] = self._known[i] = rate

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused, like any change to the set of trained parameters."""
        if len(self.param_groups) == len(self._names):
            raise RuntimeError(_FIXED)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, in torch's form. It never communicates."""
        shared, by_name = save_local(self._state)
        entries = {param: by_name.get(name, {}) for name, param in self._params().items()}
        next(iter(entries.values())).update({_SHARED + key: value for key, value in shared.items()})
        live, self.state = self.state, defaultdict(dict, entries)
        try:
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave. A mismatch names the keys and changes nothing."""
        saved = state_dict.get("param_groups", [])
        if [len(group["params"]) for group in saved] != list(map(len, self._names)):
            raise ValueError(
                "the saved param_groups are not this optimizer's; use the same model and chain"
            )
        indices = [index for group in saved for index in group["params"]]
        pairs = zip(self._params(), indices, strict=True)
        by_name = {name: dict(state_dict["state"].get(index, {})) for name, index in pairs}
        first = next(iter(by_name.values()))
        shared = {
            k.removeprefix(_SHARED): first.pop(k) for k in list(first) if k.startswith(_SHARED)
        }
        state = load_local(self._state, shared, by_name)
        # torch would cast the moments to the parameters' dtype, so it gets the groups alone.
        super().load_state_dict({"state": {}, "param_groups": saved})
        self._adopt(state)
        self._mailbox = Mailbox()
        self._log.restart(float(state._read(outcomes.SKIPPED)))
        rates = [float(rate) for rate in current(state, "learning_rate").values()]
        self._known = [*rates] or [0.0]
        for i, group in enumerate(self.param_groups):
            if self._scheduled(i):
                group["lr"] = self._known[i]

    def __getstate__(self) -> dict[str, Any]:
        mine = ["_tx", "_state", "_frozen", "_loss_scaled", "_mailbox", "_log", "_zero_for_none"]
        mine += ["_rates", "_names", "_known"]
        return super().__getstate__() | {name: getattr(self, name) for name in mine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(self._state)
