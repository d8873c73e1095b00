"""`Optimizer`: a chain as a `torch.optim.Optimizer`."""

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge import flat, state_dicts, stepping
from gradtx.bridge.closures import Closure
from gradtx.bridge.evaluation import ScheduleFreeMode, averaged, has_two_modes
from gradtx.bridge.loan import Loan
from gradtx.bridge.parameters import Parameters
from gradtx.bridge.replicas import Replicas
from gradtx.bridge.source import Source
from gradtx.bridge.torch_optim.takeover import give_back
from gradtx.bridge.training import Training
from gradtx.core.stage import Role, Stage
from gradtx.core.state import State
from gradtx.distributed.process_group import has_peers
from gradtx.internals import called_by_dcp, optimizer_hooks, run_backward, step_is_watched
from gradtx.layout.build import Options
from gradtx.layout.paths import listed
from gradtx.runtime.request import Request
from gradtx.transformation.autograd import scaled
from gradtx.transformation.grad_step import with_loss
from gradtx.transformation.protocol import GradientTransformation, stages_of

_FRAMEWORKS_OWN = (Role.SCALE, Role.UNSCALE, Role.WINDOW, Role.REDUCE)
_grad_of = operator.attrgetter("grad")
_OPTIONS = inspect.getfullargspec(GradientTransformation.init).kwonlydefaults or {}


def _refuse_frameworks_work(stages: Iterable[Stage]) -> None:
    if own := [stage.factory for stage in stages if stage.role in _FRAMEWORKS_OWN]:
        raise ValueError(
            f"trainers scale, accumulate and reduce by themselves, so {', '.join(own)} would "
            "do it twice; take them out, or pass own_loop=True if the loop is yours"
        )


def _hooked_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    """Use torch's wrapper of `step`, which is slow, only for hooks, a profiler or compiling."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def either(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = torch.compiler.is_dynamo_compiling() or step_is_watched(self)
        # torch wraps the `step` of a subclass by itself.
        return (hooked if watched and type(self).step is either else step)(self, *args, **kwargs)

    either.hooked = True  # type: ignore[attr-defined]  # Keeps torch from wrapping `step` again.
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

    # Set between `backward` and `step`: the keywords of `backward`, and the rest of the step if the
    # chain has already taken the gradients.
    _begun: tuple[dict[str, Any], Request | None] | None = None
    # With this flag GradScaler leaves unscaling and skipping to `step`, and sets the next two.
    _step_supports_amp_scaling = True
    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(
        self,
        model: torch.nn.Module | Iterable[Any],
        tx: GradientTransformation,
        *,
        own_loop: bool = False,
        **options: Any,
    ) -> None:
        stages_of(tx, "Optimizer")
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(
                f"Optimizer takes the keywords of init, not {listed(unknown)}; give "
                "hyperparameters to the chain, or to a param group"
            )
        module = model if isinstance(model, torch.nn.Module) else None
        if module is not None and not any(p.requires_grad for p in module.parameters()):
            raise ValueError("the model has no parameter that requires grad")
        parameters = Parameters(module, owned=module is not None)
        self._start(Source(tx._chain), parameters, model, own_loop, options, {})

    def _start(
        self,
        source: Source,
        parameters: Parameters,
        groups: Any,
        own_loop: bool,
        options: dict[str, Any],
        defaults: dict[str, Any],
    ) -> None:
        if not own_loop:
            _refuse_frameworks_work(source.chain.stages)
        self._training = training = Training(source, parameters, Options(**_OPTIONS | options))
        self._ready = self._loss_scaled = self._averaging = False
        self._loan: Loan | None = None
        self._mode = ScheduleFreeMode()
        if parameters.owned:
            groups = [{"params": []} for _ in range(len(training.rates) or 1)]
        super().__init__(groups, {})
        self._ready = True
        shown = self._follow().groups.shown
        self.defaults = defaults or {key: x for own in reversed(shown) for key, x in own.items()}
        if not defaults and "betas" not in self.defaults:
            # OneCycleLR needs this key. Setting it then raises an error that names the missing
            # stage.
            self.defaults.setdefault("momentum", 0.0)
        self._replicas = Replicas(parameters, training.state._plan)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """torch's param groups. Reading them first adds any new parameters of the module."""
        groups = vars(self)["param_groups"]
        if self._ready and not torch.compiler.is_dynamo_compiling():
            self._training.parameters.gather(groups)
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        vars(self)["param_groups"] = groups
        self._training.parameters.forget()

    def _follow(self, stepping: bool = False) -> Training:
        """The `Training`, brought up to date with all that a framework may have changed."""
        if self._begun and self._begun[1]:
            raise RuntimeError("optimizer.backward() has begun a step; call optimizer.step() first")
        self._training.follow(vars(self)["param_groups"], stepping)
        if self._loan is not None:
            loan, self._loan = self._loan, None
            loan.take_back()
        return self._training

    def _as_state(self, moments: bool) -> State:
        training = self._follow()
        if moments:
            training.filled()
        return training.as_state()

    def _for_saving(self) -> tuple[State, dict[str, Tensor]]:
        return flat.save(self._follow())

    def _set_hyperparams(self, values: Mapping[str, Any]) -> None:
        self._follow().set_hyperparams(values)

    def _load(self, entries: Any, strict: bool) -> None:
        flat.load(self._follow(), entries, strict)
        self._mode.loaded(self._training.state)

    def _surround(
        self, before: tuple[Stage, ...], clip: tuple[Stage, ...], after: tuple[Stage, ...]
    ) -> None:
        _refuse_frameworks_work((*before, *after))
        self._follow().replace(self._training.source.around(before, clip, after))

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss times the current scale. With `scale_loss`, call `.backward()` on this.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> optimizer.scaled(torch.tensor(2.0))
        tensor(2.)
        """
        self._loss_scaled = True
        return scaled(loss, self._training.state)

    def backward(self, loss: Tensor, **extra: Any) -> None:
        """Scale the loss and differentiate it. Call `step()` next, on every micro-batch.

        As in `tx.grad_step`, each gradient goes to the window or to the other ranks as soon as it
        exists, and is freed. So do not count on `.grad`, which is `None` after the step. `extra` is
        as for `tx.step`.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> optimizer.backward(model(torch.ones(1)).sum())
        >>> optimizer.step()
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.backward)(loss, **extra)
        if self._begun:
            raise RuntimeError(
                "call optimizer.step() after each optimizer.backward(); to add up several losses, "
                "put gx.accumulate in the chain"
            )
        self._refuse_other_weights()
        training, rest = self._training, None
        # Catch up with the caller's changes only if backward depends on them. `step` always does.
        if streams := has_peers() or training.state._spent() or stepping.streams(training):
            streams = stepping.streams(self._follow(stepping=True))
        plan, extra = training.state._plan, with_loss(training.chain, loss, extra)
        loss, extra = self._replicas.before_backward(plan, loss, extra)
        loss = self.scaled(loss)
        if streams and not self._replicas.may_average(plan):
            rest = stepping.stream(training, loss, extra)
        else:
            run_backward(loss)
        self._begun = extra, rest

    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Run the closure, if any, and then the chain on `.grad`. `extra` is as for `tx.step`.

        A line search, and `sam` with `opaque_mode`, call the closure again at other points.

        Args:
            closure: Computes the loss, calls backward on it, and returns it.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.step()
        >>> gx.report(optimizer).step
        1
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if loss is not None and self._training.chain.searches:
                extra = self._search_with(closure, loss) | extra
            extra = extra if loss is None else with_loss(self._training.chain, loss, extra)
        step = self._step_after_backward if self._begun else self._step
        (torch.compiler.disable(step) if torch.compiler.is_dynamo_compiling() else step)(extra)
        return loss

    def _search_with(self, closure: Callable[[], Any], loss: Tensor) -> dict[str, Any]:
        training = self._follow()

        def mean_loss() -> Tensor:
            return self._replicas.mean(training.state._plan, closure())

        given = {"value": loss} | Closure(mean_loss, training.parameters.trained).keywords()
        return {k: x for k, x in given.items() if any(s.takes(k) for s in training.chain.stages)}

    def _refuse_other_weights(self) -> None:
        if self._averaging:
            raise RuntimeError("the model holds its averaged weights; step after `averaged()` ends")
        if self._mode.evaluating:
            raise RuntimeError("the model holds its averaged weights; call optimizer.train() first")

    def _step_after_backward(self, extra: dict[str, Any]) -> None:
        assert self._begun
        (given, rest), params = self._begun, self._training.parameters.trained
        if extra and (late := extra.keys() - {"value"}):
            raise TypeError(f"pass {listed(late)} to optimizer.backward(), and not to step()")
        if rest and (stray := [name for name, p in params.items() if p.grad is not None]):
            raise RuntimeError(
                f"{listed(stray)} got a .grad after optimizer.backward() had taken the gradients; "
                "add the losses up first. Set those to None to go on without them"
            )
        self._begun = None
        if rest:
            self._replicas.stop_looking()
            stepping.finish(self._training, rest, self.param_groups)
        else:
            self._step(extra | given)
        self._loss_scaled = False
        for param in params.values():
            param.grad = None

    def _step(self, extra: dict[str, Any]) -> None:
        if self._averaging or self._mode.evaluating:
            self._refuse_other_weights()
        training = self._follow(stepping=True)
        plan, params = training.state._plan, training.parameters.trained.values()
        grads = list(map(_grad_of, params))
        if plan.scale and not self._loss_scaled and any(grad is not None for grad in grads):
            raise RuntimeError(
                "the chain unscales the gradients, but the loss was not scaled; call "
                "optimizer.scaled(loss).backward()"
            )
        if has_peers():
            extra = self._replicas.before_step(plan, training.chain, extra)
        scaler = None
        if (found_inf := vars(self).get("found_inf")) is not None:
            scaler = 1.0 if self.grad_scale is None else self.grad_scale, found_inf
        stepping.step(training, grads, extra, scaler)
        self._loss_scaled = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's.

        Args:
            set_to_none: Drop the gradients, and do not fill them with zeros.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.zero_grad()
        >>> model.bias.grad is None
        True
        """
        if self._begun:
            self._follow()
        self._begun = None
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. The others keep their state. On several ranks it is collective.

        Args:
            param_group: A dict with `"params"`, and any keys of its own.

        >>> a, b = torch.nn.Linear(1, 1).parameters()
        >>> optimizer = gx.Optimizer([a], gx.adam(0.1))
        >>> optimizer.add_param_group({"params": [b], "lr": 0.5})
        """
        # Let torch check the new group in isolation. Otherwise it would fill in the first group's
        # values in place of the chain's, and would want names in all groups or in none.
        groups, defaults, ready = self.param_groups, self.defaults, self._ready
        own = defaults if self._training.source.real else {}
        self.param_groups, self.defaults, self._ready = [], own, False
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups, self.defaults, self._ready = groups, defaults, ready
        with self._follow().all_or_nothing() if ready else nullcontext():
            self._training.parameters.release(groups, param_group["params"])
            groups.append(param_group)
            try:
                if ready:
                    self._follow()
            except Exception:
                groups.pop()
                raise

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """By parameter, views of its moments, under torch's names where torch has such a moment.

        It is empty until the first step. A caller may change, remove or replace entries.
        """
        # torch.distributed.checkpoint expects the same keys here as in `state_dict()`.
        as_saved = called_by_dcp()
        if self._loan is None or self._loan.as_saved != as_saved:
            self._loan = Loan(self._follow(), as_saved)
        return self._loan.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self._ready:
            self._loan = self._loan or Loan(self._follow(), False)
            self._loan.state = state

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, in torch's form, with any names of the parameters.

        Its `state` is empty until the first step. It never communicates, unless
        `torch.distributed.checkpoint` is the caller.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> optimizer.state_dict()["param_groups"][0]["lr"]
        0.1
        """
        for hook in optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        saved = state_dicts.save(self._follow())
        for hook in optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], *, strict: bool = True) -> None:
        """Load its own `state_dict`, or that of one of torch's optimizers that means the same.

        Parameters are matched by name where both sides have names, and otherwise by their order. A
        mismatch names the keys and changes nothing. With `strict=False`, new parameters and stages
        keep fresh state, the rest is dropped, and the logger `gradtx` says which.

        Args:
            state_dict: What `state_dict()` has given.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> optimizer.load_state_dict(optimizer.state_dict())
        """
        for hook in optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        state_dicts.load(self._follow(), state_dict, strict)
        self._mode.loaded(self._training.state)
        for hook in optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def copy_to(self, optimizer: torch.optim.Optimizer) -> None:
        """Give the moments, counts and groups' values to the matching optimizer of `torch.optim`.

        It is over the same parameters, or over as many in the same order. On several ranks this
        is collective.

        Args:
            optimizer: The one to fill.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.adam(0.1))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.copy_to(adam := torch.optim.Adam(model.parameters()))
        >>> adam.state[model.bias]["step"]
        tensor(1.)
        """
        give_back(optimizer)
        state_dicts.copy_to(self._follow(), optimizer)

    def eval(self) -> None:
        """Give a schedule-free run's parameters their average, which is the one to evaluate.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.contrib.schedule_free_sgd(0.1))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.eval()
        """
        if not self._mode.evaluating and has_two_modes(self._training.state):
            self._mode.eval(self._follow())

    def train(self) -> None:
        """Undo `eval`.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.contrib.schedule_free_sgd(0.1))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.eval()
        >>> optimizer.train()
        """
        if self._mode.evaluating:
            self._mode.train(self._follow())

    @contextmanager
    def averaged(self, which: int | None = None) -> Iterator[None]:
        """Within the block the parameters hold the average that `track_ema` keeps.

        Afterwards they have their own values again, and so have the buffers of a module.
        `which` chooses among several, as in `ema_params`.

        Args:
            which: The place of one among the chain's `track_ema` stages, from 0.

        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = gx.Optimizer(model, gx.chain(gx.sgd(0.1), gx.track_ema(0.9)))
        >>> model(torch.ones(1)).sum().backward()
        >>> optimizer.step()
        >>> with optimizer.averaged():
        ...     prediction = model(torch.ones(1))
        """
        before = self._averaging
        with averaged(self._follow(), which):
            self._averaging = True
            try:
                yield
            finally:
                self._averaging = before

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        mine = "defaults param_groups _training _ready _loss_scaled _averaging _loan _mode"
        return {name: getattr(self, name) for name in mine.split()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._replicas = Replicas(self._training.parameters, self._training.state._plan)
