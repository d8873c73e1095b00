"""An optimizer's state, kept in step with its parameters and its groups."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from gradtx.bridge.groups import Groups
from gradtx.bridge.keys import keys_of
from gradtx.bridge.parameters import Parameters, ParamGroups, ids_in
from gradtx.bridge.skip_log import SkipLog
from gradtx.checkpoint.loading import load
from gradtx.checkpoint.local import leaf_views, local_entries
from gradtx.checkpoint.portable import state_dict
from gradtx.core import outcomes
from gradtx.core.chain import Chain
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.state import State, usable
from gradtx.distributed.dtensors import form_of, local
from gradtx.internals import called_by_grad_scaler
from gradtx.layout.build import Options
from gradtx.layout.holders import Holder, holders_in
from gradtx.layout.match import Given, match_paths
from gradtx.reporting.metrics import STUCK_AFTER
from gradtx.reporting.report import report
from gradtx.runtime.backward import obstacle, streamed, survey
from gradtx.runtime.call import call
from gradtx.runtime.repeat import repeated
from gradtx.runtime.request import Request
from gradtx.transformation.initialise import initialise
from gradtx.transformation.tuning import set_hyperparams, settable
from gradtx_kernels.mailbox import Mailbox


class Training:
    """Call `follow` before anything else, each time that a host may have changed something."""

    param_groups: ParamGroups
    state: State
    groups: Groups

    def __init__(self, chain: Chain, model: torch.nn.Module | None, options: Options) -> None:
        self.chain, self.parameters = chain, Parameters(model)
        self.options = replace(options, ties=list(options.ties))
        # A module has a group for each learning rate. These are their places in the chain.
        places = [place for place, stage in enumerate(chain.stages) if "lr" in keys_of(stage)]
        self.rates = [] if model is None else places
        self.mailbox, self.log = Mailbox(), SkipLog()
        self._outline: Any = None  # Of the parameters that the state was made for.
        self._loaded = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_match"}

    def follow(self, param_groups: ParamGroups) -> None:
        if self.parameters.changed(param_groups):
            self.param_groups, before = param_groups, ids_in(param_groups)
            self.parameters.follow(param_groups)
            self._rebuild()
            if called_by_grad_scaler():
                _drop_scaled(p for g in param_groups for p in g["params"] if id(p) not in before)
        self.groups.read(param_groups)

    def step(self, grads: list[Any], extra: dict[str, Any]) -> None:
        state, bound = usable(self.state), self.groups
        plan, topology = state._plan, state._plan.layout.topology
        alone = not (plan.windowed or topology.data or topology.pipeline)
        if alone and all(grad is None for grad in grads):
            state._read(outcomes.OUTCOME).fill_(outcomes.EMPTY)
            return
        held, _, position = state._next(extra.get("flush"))
        params, kind = list(self.parameters.trained.values()), (True, True, held)
        done = not extra and repeated(bound.chain, state, grads, params, kind, bound.numbers)
        self._advance((done or call(self._request(grads, extra), None))[1], position)

    def _request(self, grads: list[Any], extra: dict[str, Any]) -> Request:
        state, bound, params = usable(self.state), self.groups, self.parameters.trained.values()
        held, flushed, _ = state._next(extra.get("flush"))
        return Request(
            bound.chain, state._plan, state._tensors, bound.numbers, bound.tensors,
            Given(self._match, grads), Given(self._match, list(params)),
            True, True, held, flushed, extra,
        )  # fmt: skip

    def stream(self, loss: torch.Tensor, extra: dict[str, Any]) -> Request | None:
        """Run backward. Returns the rest of the step if the chain has taken the gradients."""
        layout, trained = self.state._plan.layout, self.parameters.trained
        leaves = [trained[leaf.names[0]] for leaf in layout.leaves]
        plain = all(getattr(p, "grad_dtype", p.dtype) == p.dtype for p in leaves if p.requires_grad)
        if obstacle(self.chain, self.state._plan) or len(leaves) < len(trained) or not plain:
            loss.backward()
            return None
        turns, hides = survey(loss, leaves)
        backward: Callable[[], None] = loss.backward
        if hides:  # Its gradients still go in this way, as other ranks' may.
            backward()
            turns, backward = [None] * len(leaves), lambda: None
        if not (rest := streamed(self._request([], extra), leaves, turns, backward)):
            backward()
        return rest

    def finish(self, rest: Request, param_groups: ParamGroups) -> None:
        bound = self.groups
        bound.read(param_groups)
        tensors = call(rest._replace(numbers=bound.numbers, tensors=bound.tensors), None)[1]
        self._advance(tensors, self.state._next(rest.extra.get("flush"))[2])

    def _advance(self, tensors: dict[str, torch.Tensor], position: int) -> None:
        bound, self.state = self.groups, State(self.chain, self.state._plan, tensors, position)
        # The report's counts open the state's numbers.
        if heard := self.mailbox.exchange(self.state._tensors[NUMBERS], 3):
            step, skipped, in_a_row = heard
            self.log.hear(skipped, in_a_row >= STUCK_AFTER, lambda: report(self.as_state()))
            if bound.scheduled:
                bound.show(self.param_groups, int(step), bound.scheduled)

    def steps(self) -> int:
        step = self.state._read(outcomes.STEP)
        return 0 if step.is_meta else int(step)

    def wake(self, names: Collection[str]) -> None:
        """Keep state for those of these parameters that there are, even if they are frozen."""
        if self.parameters.by_name.keys() & names - self.parameters.trained.keys():
            self.parameters.train(names)
            self._rebuild()

    def _rebuild(self) -> None:
        parameters, trained = self.parameters, self.parameters.trained
        parameters.forget()  # So that the next call starts again, should this one fail.
        outline = [
            (name, p.shape, p.stride(), p.dtype, p.device, form_of(p))
            for name, p in trained.items()
        ]
        if outline != self._outline:
            self.state, self._outline = self._carried_over(), outline
        layout, rates = self.state._plan.layout, self.rates[: len(self.param_groups)]
        homes = {  # A module's parameter joins the first rate that reaches it.
            name: i
            for i, place in reversed(list(enumerate(rates)))
            for leaf in layout.reaching(place)
            for name in leaf.names
        }
        parameters.join(self.param_groups, homes)
        self.groups = self._bound(self.param_groups)
        self.groups.fixed = set(_overrides(self.state))
        self._match = match_paths(layout, list(trained))
        parameters.remember(self.param_groups)

    def _carried_over(self) -> State:
        """A state for the parameters as they are now, with all of the last one's that fits."""
        params = {name: p.detach() for name, p in self.parameters.trained.items()}
        dormant = [name for name in self.parameters.by_name if name not in params]
        known = {} if self.parameters.model is None else holders_in(self.parameters.model)
        holders = {n: known.get(id(p), Holder.UNKNOWN) for n, p in self.parameters.trained.items()}
        fresh = initialise(
            self.chain, params, self.options, dormant=dormant, holders=holders, skips_missing=True
        )
        if self._outline is None:
            return fresh
        old = usable(self.state)
        if old._tensors[NUMBERS].is_meta or fresh._tensors[NUMBERS].is_meta:
            return fresh
        if old._read(outcomes.OUTCOME) == outcomes.NEW and not self._loaded:
            return set_hyperparams(fresh, **_overrides(old))
        entries = state_dict(old) if old._plan.layout.topology.process_group else local_entries(old)
        return load(fresh, entries, strict=False, in_place=True, quiet=True)

    def _bound(self, param_groups: ParamGroups) -> Groups:
        shown = self.groups.shown if hasattr(self, "groups") else []
        rates = self.rates[: len(param_groups)]
        groups = Groups(self.chain, self.state._plan, self.parameters.names, rates, shown)
        groups.show(param_groups, self.steps(), product(range(len(param_groups)), groups.keys))
        groups.read(param_groups)
        return groups

    def as_state(self, saving: bool = False) -> State:
        """The state, with the values of the groups' keys as if `set_hyperparams` had set them."""
        return set_hyperparams(self.state, **self.groups.hyperparams(uniform=saving))

    def set_hyperparams(self, values: Mapping[str, Any]) -> None:
        if self.state._tensors[OVERRIDES].is_meta:
            raise RuntimeError("a state on the meta device holds no values; load the weights first")
        values = {settable(self.chain, name, value): value for name, value in values.items()}
        self.state = set_hyperparams(self.state, **values)
        self._hand_over(self.param_groups)

    def _hand_over(self, param_groups: ParamGroups) -> None:
        """What the groups can say lives there and not in the state, so a host can change it."""
        values = _overrides(self.state)
        written = self.groups.write(param_groups, values)
        rest = {name: value for name, value in values.items() if name not in written}
        cleared = self.state._with({OVERRIDES: torch.zeros_like(self.state._tensors[OVERRIDES])})
        self.state, self.groups.fixed = set_hyperparams(cleared, **rest), ()
        self.groups.read(self.param_groups)
        self.groups.fixed = set(rest)

    def load(self, entries: Any, values: ParamGroups | None = None, **options: Any) -> None:
        """Load the entries and any `values` for the groups' keys, or fail and change nothing."""
        param_groups = [dict(group) for group in self.param_groups]
        for i, saved in enumerate(values or ()):
            # A schedule's key only ever shows the chain's value.
            param_groups[i] |= {k: saved[k] for k in saved if (i, k) not in self.groups.scheduled}
        groups = self._bound(param_groups)
        if not self.steps() and not self._loaded:
            self._refresh_copies()
        self.state = load(self.state, entries, in_place=True, **options)
        self.groups, self._loaded = groups, True
        for group, new in zip(self.param_groups, param_groups, strict=True):
            group.update(new)
        # Where both the saved groups and the entries have a value, the groups' holds.
        self._hand_over(self.param_groups if values is None else param_groups)
        groups.show(self.param_groups, self.steps(), groups.scheduled)
        self.mailbox = Mailbox()
        self.log.restart(float(self.state._read(outcomes.SKIPPED)))

    @torch.no_grad()
    def _refresh_copies(self) -> None:
        """The first step copies weights that were loaded after `init`. A resumed run has none."""
        for view in leaf_views(self.state._plan, self.state._tensors).values():
            if view.chunks.start is None:
                view.write(view.cut(local(self.parameters.trained[view.leaf.names[0]])))


def _drop_scaled(newcomers: Iterable[torch.Tensor]) -> None:
    """GradScaler has unscaled only what was in the groups before the step."""
    for p in newcomers:
        if p.grad is not None:
            p.grad = None
            warnings.warn(
                "GradScaler did not unscale the gradients of the module's new or unfrozen "
                "parameters, so they sit this step out; call zero_grad() after such a change",
                stacklevel=2,
            )


def _overrides(state: State) -> dict[str, float]:
    """The hyperparameters that `set_hyperparams` has set."""
    if (overrides := state._tensors[OVERRIDES]).is_meta:
        return {}
    pairs = zip(state._chain.declared, overrides.view(-1, 2).tolist(), strict=True)
    return {name: value for name, (is_set, value) in pairs if is_set}
