"""`Optimizer`: a chain as a `torch.optim.Optimizer`."""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge import state_dicts
from gradtx.bridge.entries import Loan
from gradtx.bridge.training import Training
from gradtx.checkpoint.averages import ema_params
from gradtx.core.stage import Role
from gradtx.core.state import State
from gradtx.distributed.drift import Replicas
from gradtx.internals import optimizer_hooks, step_is_watched
from gradtx.layout.build import Options
from gradtx.layout.paths import listed
from gradtx.runtime.request import Request
from gradtx.transformation.autograd import scaled
from gradtx.transformation.chain import GradientTransformation, stages_of
from gradtx.transformation.grad_step import with_loss

_HOSTS_OWN = (Role.SCALE, Role.UNSCALE, Role.WINDOW, Role.REDUCE)
_OPTIONS = inspect.getfullargspec(GradientTransformation.init).kwonlydefaults or {}


def _hooked_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def either(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = torch.compiler.is_compiling() or step_is_watched(self)
        # torch wraps the `step` of a subclass by itself.
        return (hooked if watched and type(self).step is either else step)(self, *args, **kwargs)

    either.hooked = True  # type: ignore[attr-defined]  # Or torch would wrap it again.
    return either


class Optimizer(torch.optim.Optimizer):
    """A chain as a torch optimizer, for `.backward()` loops, Hugging Face Trainer and Lightning.

    It trains in place, with one norm, one clip and one verdict over all its groups. Groups show
    the chain's hyperparameters under torch's keys, which are read on every step. A parameter
    without a gradient is left alone. Skipped steps are logged to the logger `gradtx`, and
    `gx.report(optimizer)` explains the last step.

    Args:
        model: A module, or what `torch.optim` takes: parameters, named parameters or param
            groups. A module gets one group for each learning rate in the chain.
        tx: The chain.
        own_loop: Allow `scale_loss`, `unscale`, `accumulate` and `shard_reduce`. Trainers do
            that work themselves, and it must not be done twice.
        **options: The keywords of `tx.init`.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = gx.Optimizer(model, gx.chain(gx.check_finite(), gx.adamw(1e-3)))
    >>> model(torch.ones(2)).sum().backward()
    >>> optimizer.step()
    >>> gx.report(optimizer).applied
    True
    """

    # After `backward`: its keywords, and the rest of the step if the chain has the gradients.
    _begun: tuple[dict[str, Any], Request | None] | None = None

    def __init__(
        self,
        model: torch.nn.Module | Iterable[Any],
        tx: GradientTransformation,
        *,
        own_loop: bool = False,
        **options: Any,
    ) -> None:
        own = [stage.factory for stage in stages_of(tx, "Optimizer") if stage.role in _HOSTS_OWN]
        if own and not own_loop:
            raise ValueError(
                f"trainers scale, accumulate and reduce by themselves, so {', '.join(own)} would "
                "do it twice; take them out, or pass own_loop=True if the loop is yours"
            )
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(
                f"Optimizer takes the keywords of init, not {listed(unknown)}; give "
                "hyperparameters to the chain, or to a param group"
            )
        module = model if isinstance(model, torch.nn.Module) else None
        if module is not None and not any(p.requires_grad for p in module.parameters()):
            raise ValueError("the model has no parameter that requires grad")
        self._training = Training(tx._chain, module, Options(**_OPTIONS | options))
        self._loss_scaled = self._averaging = False
        self._ddp = Replicas()
        self._loan: Loan | None = None
        # A module's parameters join their groups once the chain's masks have been read.
        groups: Any = [{"params": []} for _ in range(len(self._training.rates) or 1)]
        super().__init__(groups if isinstance(model, torch.nn.Module) else model, {})
        bound = self._follow().groups
        self.defaults = {key: bound.own(0, key) for key in bound.keys}
        if "betas" not in self.defaults:  # OneCycleLR then gets to hear which stage is missing.
            self.defaults.setdefault("momentum", 0.0)

    @property
    def _ready(self) -> bool:
        """Not so within torch's `__init__`."""
        return bool(self.defaults)

    def _follow(self) -> Training:
        """The training, once it has followed all that a host may have changed."""
        if self._begun and self._begun[1]:
            raise RuntimeError("optimizer.backward() has begun a step; call optimizer.step() first")
        self._training.follow(self.param_groups)
        if self._loan is not None:
            loan, self._loan = self._loan, None
            loan.take_back(self._training)
        return self._training

    def _as_state(self, saving: bool = False) -> State:
        return self._follow().as_state(saving)

    def _set_hyperparams(self, values: Mapping[str, Any]) -> None:
        self._follow().set_hyperparams(values)

    def _load(self, entries: Any, strict: bool) -> None:
        self._follow().load(entries, strict=strict)

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss times the current scale. With `scale_loss`, call `.backward()` on this."""
        self._loss_scaled = True
        return scaled(loss, self._training.state)

    def backward(self, loss: Tensor, **extra: Any) -> None:
        """Scale the loss and differentiate it. Call `step()` next, on every micro-batch.

        As in `tx.grad_step`, each gradient goes to the window or to the other ranks as soon as it
        exists, and is freed. So do not count on `.grad`, which is `None` after the step. `extra` is
        as for `tx.step`.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.backward)(loss, **extra)
        if self._begun or self._averaging:
            raise RuntimeError(
                "call optimizer.step() after each optimizer.backward(), and both outside "
                "`averaged()`; to add up several losses, put gx.accumulate in the chain"
            )
        training, rest = self._follow(), None
        extra, loss = with_loss(training.chain, loss, extra), self.scaled(loss)
        if self._ddp.may_average(
            training.parameters.trained.values(), training.state._plan.layout.topology
        ):
            loss.backward()
        else:
            rest = training.stream(loss, extra)
        self._begun = extra, rest

    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Run the closure, if any, and then the chain on `.grad`. `extra` is as for `tx.step`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            extra = extra if loss is None else with_loss(self._training.chain, loss, extra)
        step = self._step_after_backward if self._begun else self._step
        (torch.compiler.disable(step) if torch.compiler.is_compiling() else step)(extra)
        return loss

    @torch.no_grad()
    def _step_after_backward(self, extra: dict[str, Any]) -> None:
        assert self._begun
        (given, rest), params = self._begun, self._training.parameters.trained
        if late := extra.keys() - {"value"}:
            raise TypeError(f"pass {listed(late)} to optimizer.backward(), and not to step()")
        if rest and (stray := [name for name, p in params.items() if p.grad is not None]):
            raise RuntimeError(
                f"{listed(stray)} got a .grad after optimizer.backward() had taken the gradients; "
                "add the losses up first. Set those to None to go on without them"
            )
        self._begun = None
        if rest:
            self._training.finish(rest, self.param_groups)
        else:
            self._step(extra | given)
        self._loss_scaled = False
        for param in params.values():
            param.grad = None

    def _step(self, extra: dict[str, Any]) -> None:
        if self._averaging:
            raise RuntimeError("the model holds its averaged weights; step after `averaged()` ends")
        training = self._follow()
        plan, params = training.state._plan, training.parameters.trained.values()
        grads = [p.grad for p in params]
        if plan.scale and not self._loss_scaled and any(grad is not None for grad in grads):
            raise RuntimeError(
                "the chain unscales the gradients, but the loss was not scaled; call "
                "optimizer.scaled(loss).backward()"
            )
        if plan.windowed and not plan.layout.topology.data and self._ddp.unsynchronised(params):
            warnings.warn(
                "DDP did not average this gradient (no_sync), and accumulate takes each call's as "
                "it is, so the replicas will drift apart; drop no_sync, or DDP for gx.shard_reduce",
                stacklevel=4,
            )
        with torch.set_grad_enabled(False):  # Cheaper than no_grad, and a small step notices.
            training.step(grads, extra)
        self._loss_scaled = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, and also for a module's new or unfrozen parameters."""
        parameters = self._training.parameters
        if self._begun or (parameters.model is not None and parameters.changed(self.param_groups)):
            self._follow()
        self._begun = None
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. The others keep their state. On several ranks it is collective."""
        # torch checks it alone, or it would fill in the first group's values, where the chain's
        # for these leaves are meant, and would want names in all groups or in none.
        groups, defaults = self.param_groups, self.defaults
        self.param_groups, self.defaults = [], {}
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups, self.defaults = groups, defaults
        before = [(group, list(group["params"])) for group in groups]
        self._training.parameters.release(groups, param_group["params"])
        groups.append(param_group)
        try:
            if self._ready:
                self._follow()
        except Exception:
            groups[:] = [group for group, _ in before]
            for group, params in before:
                group["params"][:] = params
            raise

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """By parameter, views of its moments. Entries that are removed or replaced are followed."""
        self._loan = self._loan or Loan(self._follow())
        return self._loan.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self._ready:
            self._loan = self._loan or Loan(self._follow())
            self._loan.state = state

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, in torch's form, with any names of the parameters.

        It never communicates, unless `torch.distributed.checkpoint` is the caller.
        """
        for hook in optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        saved = state_dicts.save(self._follow())
        for hook in optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], *, strict: bool = True) -> None:
        """Load its own `state_dict`, or that of torch's AdamW, Adam, SGD, RMSprop, Adagrad or Muon.

        Parameters are matched by name where both sides have names, and otherwise by their order. A
        mismatch names the keys and changes nothing. With `strict=False`, new parameters and stages
        keep fresh state, the rest is dropped, and the logger `gradtx` says which.
        """
        for hook in optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        state_dicts.load(self._follow(), state_dict, strict)
        for hook in optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def copy_to(self, optimizer: torch.optim.Optimizer) -> None:
        """Give the moments, counts and groups' values to the matching optimizer of `torch.optim`.

        It is over the same parameters, or over as many in the same order. On several ranks this
        is collective.
        """
        state_dicts.copy_to(self._follow(), optimizer)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the parameters hold the average that `track_ema` keeps."""
        training = self._follow()
        averages, params = ema_params(training.state), training.parameters.trained
        # Before the first step the average is the weights, whatever was loaded into them.
        names = [n for n in params if averages.get(n) is not None] if training.steps() else []
        kept = {name: params[name].detach().clone() for name in names}
        before, self._averaging = self._averaging, True
        try:
            for name in names:
                params[name].detach().copy_(averages.pop(name))
            yield
        finally:
            for name, value in kept.items():
                params[name].detach().copy_(value)
            self._averaging = before

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        mine = (
            "defaults",
            "param_groups",
            "_training",
            "_loss_scaled",
            "_averaging",
            "_loan",
            "_ddp",
        )
        return {name: getattr(self, name) for name in mine}
