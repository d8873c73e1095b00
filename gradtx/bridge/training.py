"""An optimizer's state, kept in step with its parameters and its groups."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradtx.bridge import stand_ins
from gradtx.bridge.entries import renamed, unclear_leaves
from gradtx.bridge.groups import Groups
from gradtx.bridge.parameters import Parameters, ParamGroups
from gradtx.bridge.skip_log import SkipLog
from gradtx.bridge.source import Source
from gradtx.bridge.targets import find_targets, is_rate, keys_of, reached
from gradtx.checkpoint.loading import load
from gradtx.checkpoint.local import leaf_views, local_entries
from gradtx.checkpoint.portable import state_dict
from gradtx.compiler.trace import reads_params
from gradtx.core import outcomes
from gradtx.core.hyperparams import is_tree
from gradtx.core.plan import NUMBERS, OVERRIDES
from gradtx.core.state import Lineage, State, successor, usable
from gradtx.distributed.dtensors import form_of, local
from gradtx.layout.build import Options
from gradtx.layout.holders import Holder, holders_in
from gradtx.layout.match import Given, match_paths
from gradtx.layout.paths import listed
from gradtx.layout.selectors import reads_names
from gradtx.reporting.metrics import STUCK_AFTER
from gradtx.reporting.report import report
from gradtx.runtime.inputs import variants_of
from gradtx.transformation.chunks import first_chunks, hollow_chunks
from gradtx.transformation.initialise import initialise
from gradtx.transformation.tuning import set_hyperparams, settable, with_injected
from gradtx_kernels import dispatch
from gradtx_kernels.mailbox import Mailbox

# A state that was made under inference_mode could not be written to outside it.
_as_ordinary_tensors = torch.inference_mode(False)


class Training:
    """The state behind a `gx.Optimizer`, which is rebuilt as its parameters and groups change.

    Call `follow` before anything else, whenever a caller may have changed something.
    """

    param_groups: ParamGroups
    state: State
    groups: Groups
    weights: Given  # The trained parameters.
    has_stand_ins: bool  # Whether the chain sees other tensors in place of some of them.
    unclear: Mapping[str, str]  # By parameter, an entry of the state that might be its own.

    def __init__(self, source: Source, parameters: Parameters, options: Options) -> None:
        self.source, self.parameters, self.chain = source, parameters, source.chain
        self.options = replace(options, ties=list(options.ties))
        self.mailbox, self.log = Mailbox(), SkipLog()
        self.hollow = True  # The moments have no memory yet.
        self.fresh = True  # It has neither stepped nor loaded.
        # The keys of weight copies, such as master weights, that no step or load has set. They are
        # copied anew until the next step, as the caller may still load weights.
        self._unset: set[str] = set()
        # Whether the chain reads the weights. Opaque parameters may not allow that.
        self._reads_weights = True
        self._outline: Any = None  # Describes the chain and parameters that the state was made for.

    @property
    def rates(self) -> list[int]:
        """For an optimizer made from a module, the places of the rates that each get a group."""
        keys = enumerate(keys_of(stage).values() for stage in self.chain.stages)
        return [place for place, own in keys if self.parameters.owned and any(map(is_rate, own))]

    def follow(self, param_groups: ParamGroups, stepping: bool = False) -> None:
        """Catch up with changes to the parameters and groups, rebuilding the state if needed.

        With `stepping`, learning rates on the device are not copied to the host.
        """
        if self._outline and self.state._spent():  # If backward failed, only its window is lost.
            self.state = successor(self.state) or self.state
        if stepping and dispatch.capturing(self.state._plan.layout.home):
            self.groups.check_capturable(param_groups)
        if self.parameters.changed(param_groups) or (
            self.groups.read(param_groups, not stepping)
            and self.source.for_groups(param_groups) != self.source
        ):
            self._rebuild(param_groups)

    def steps(self) -> int:
        step = self.state._read(outcomes.STEP)
        return 0 if step.is_meta else int(step)

    def writable(self, name: str) -> Tensor:
        """A trained parameter's memory, as the state knows it."""
        leaf = self.parameters.trained[name].detach()
        return stand_ins.as_real(leaf) if self.source.real else leaf

    def leaf(self, name: str, values: bool = True) -> Tensor:
        """As `writable`, but with a plain tensor in place of an opaque parameter."""
        if not stand_ins.is_opaque(leaf := self.writable(name)):
            return leaf
        reads = values and self._reads_weights
        return stand_ins.values_of(name, leaf) if reads else stand_ins.zeros_for(leaf)

    @_as_ordinary_tensors
    @torch.no_grad()
    def filled(self) -> State:
        """The state, with its moments allocated and its unset weight copies brought up to date."""
        state = usable(self.state)
        plan, layout = state._plan, state._plan.layout
        if self.hollow:
            pieces = [local(self.leaf(leaf.names[0])) for leaf in layout.leaves]
            self.state = state._with(first_chunks(plan.chunks, layout, pieces))
            views = leaf_views(plan, self.state._tensors) if self.fresh else {}
            self.hollow, self._unset = (
                False,
                {k for k, x in views.items() if x.chunks.start is None},
            )
        elif self._unset:
            views = leaf_views(plan, state._tensors)
            for view in map(views.__getitem__, self._unset):
                view.write(view.cut(local(self.leaf(view.leaf.names[0]))))
        return self.state

    def hollow_out(self) -> None:
        """Free the moments, of which a framework has taken a copy."""
        plan = self.state._plan
        tensors = self.state._tensors | hollow_chunks(plan.chunks, plan.layout)
        self.state = State(self.chain, plan, tensors, self.state._position, Lineage())
        self.hollow = True

    def begin(self) -> None:
        """Make ready for a step."""
        if self.hollow or self._unset or self.fresh:
            self.filled()
            self._unset, self.fresh = set(), False
        self.source.retire()

    def advance(self, state: State) -> None:
        """Take the state that a step has made."""
        bound, self.state = self.groups, state
        # The state's first three numbers are the report's counts.
        if heard := self.mailbox.exchange(state._tensors[NUMBERS], 3):
            step, skipped, in_a_row = heard
            self.log.hear(skipped, in_a_row >= STUCK_AFTER, lambda: report(self.as_state()))
            if bound.scheduled:
                bound.advance(self.param_groups, int(step))

    def wake(self, names: Collection[str]) -> None:
        """Give state to the parameters with these names, even if frozen. Ignores unknown names."""
        if self.parameters.by_name.keys() & names - self.parameters.trained.keys():
            self._rebuild(self.param_groups, names)

    def replace(self, source: Source) -> None:
        with self.all_or_nothing():
            self.source = source
            self._rebuild(self.param_groups)

    def restart(self) -> None:
        """Go back to a fresh state."""
        if not self.fresh:
            self._outline, self.fresh = None, True
            self._rebuild(self.param_groups)
            self.groups.advance(self.param_groups, 0)
            self.log.restart(0)

    @_as_ordinary_tensors
    def _rebuild(self, param_groups: ParamGroups, waking: Collection[str] = ()) -> None:
        parameters, self.param_groups = self.parameters, param_groups
        parameters.forget()  # So that the next call starts again, should this one fail.
        renames, source = parameters.follow(param_groups), self.source.for_groups(param_groups)
        parameters.train([*parameters.trained, *waking])
        trained = parameters.trained
        outline = [
            (x, p.shape, p.stride(), p.dtype, p.device, form_of(p)) for x, p in trained.items()
        ]
        moved = any(old != new for old, new in renames.items())
        if moved or (source, outline, parameters.by_name.keys()) != self._outline:
            self._carry_over(source, renames)
            self._outline = source, outline, set(parameters.by_name)
        plan, rates = self.state._plan, self.rates[: len(param_groups)]
        reach = reached(self.chain, plan.layout, parameters.by_name)
        # A module's parameter joins the first rate that reaches it.
        homes = {name: i for i, place in reversed(list(enumerate(rates))) for name in reach[place]}
        parameters.settle(param_groups, homes)
        targets = find_targets(self.chain, plan, parameters.names, reach, rates, source.places)
        groups = Groups(self.chain, plan, parameters.names, targets)
        groups.show(param_groups, self.steps(), vars(self).get("groups"))
        groups.read(param_groups)
        groups.fixed, self.groups = set(_overrides(self.state)), groups
        match = match_paths(plan.layout, list(trained))
        self.weights = Given(match, list(trained.values()), tuple(trained))
        self.has_stand_ins = any(
            stand_ins.is_opaque(p) or (source.real and p.is_complex()) for p in trained.values()
        )
        self.unclear = unclear_leaves(self.state)
        parameters.remember(param_groups)

    def _carry_over(self, source: Source, renames: Mapping[str, str]) -> None:
        """Make a state for the current parameters, keeping all of the old state that fits."""
        parameters, new = self.parameters, copy.copy(self)
        self._refuse_repeated_names(source)
        new.source, new.chain, new.hollow, new.fresh = source, source.chain, True, True
        known = {} if parameters.model is None else holders_in(parameters.model)
        new.state = initialise(
            new.chain,
            {name: new.leaf(name, values=False) for name in parameters.trained},
            self.options,
            dormant=[name for name in parameters.by_name if name not in parameters.trained],
            holders={x: known.get(id(p), Holder.UNKNOWN) for x, p in parameters.by_name.items()},
            skips_missing=True,
        )
        old = self._outline and usable(self.state)
        if any(map(stand_ins.is_opaque, parameters.trained.values())):
            plan = new.state._plan
            new._reads_weights = reads_params(new.chain, plan, variants_of(new.chain, plan)[0])
        if old and not (old._tensors[NUMBERS].is_meta or new.state._tensors[NUMBERS].is_meta):
            if self.fresh:
                new.state = set_hyperparams(new.state, **_overrides(old))
            else:
                new._take(self, renames)
        vars(self).update(vars(new))

    def _take(self, old: "Training", renames: Mapping[str, str]) -> None:
        state, fresh = old.state, self.filled()
        ranks = state._plan.layout.topology.process_group
        entries = state_dict(state) if ranks else local_entries(state)
        entries = {key: value for key, value in entries.items() if key not in old._unset}
        entries = renamed(entries, state._plan, fresh._plan, renames)
        options: Any = {"unset": self._unset, "optional": self.source.optional}
        self.state = load(fresh, entries, strict=False, in_place=True, quiet=True, **options)
        self.fresh = False

    def _refuse_repeated_names(self, source: Source) -> None:
        chain, options = source.chain, self.options
        if self.parameters.repeated and (
            any(reads_names(mask) for stage in chain.stages for mask in stage.masks)
            or any(is_tree(value) for value, _ in chain.declared.values())
            or options.frozen is not None
            or options.ties
            or options.placements
        ):
            raise ValueError(
                f"several parameters are called {listed(self.parameters.repeated)}, so a mask or a "
                "dict cannot select them by name; give them names that differ, as "
                "named_parameters(prefix=...) or one nn.ModuleList of the models does"
            )

    def as_state(self, saving: bool = False) -> State:
        """The state, with the values of the groups' keys as if `set_hyperparams` had set them."""
        return set_hyperparams(self.state, **self.groups.hyperparams(uniform=saving))

    @_as_ordinary_tensors
    def set_hyperparams(self, values: Mapping[str, Any]) -> None:
        if self.state._tensors[OVERRIDES].is_meta:
            raise RuntimeError("a state on the meta device holds no values; load the weights first")
        state, values = with_injected(self.state, dict(values))
        values = {settable(self.chain, name, value): value for name, value in values.items()}
        with self.all_or_nothing():
            self.state = set_hyperparams(state, **values)
            self._hand_over()

    def _hand_over(self, then: Callable[[], Any] = lambda: None) -> None:
        """Move overrides from the state into the groups' keys, where a caller can change them.

        Overrides that no key can express stay in the state.
        """
        values = _overrides(self.state)
        written = self.groups.write(self.param_groups, values)
        rest = {name: value for name, value in values.items() if name not in written}
        cleared = self.state._with({OVERRIDES: torch.zeros_like(self.state._tensors[OVERRIDES])})
        self.state, self.groups.fixed = set_hyperparams(cleared, **rest), ()
        then()
        self.follow(self.param_groups)
        self.groups.fixed = set(rest)

    def set_keys(self, values: ParamGroups) -> None:
        """Give the groups these values, except that a scheduled key keeps the chain's value."""
        for group, new in zip(self.param_groups, values, strict=True):
            group.update(new)
        self.groups.advance(self.param_groups, self.steps())
        fixed, self.groups.fixed = self.groups.fixed, ()
        self.follow(self.param_groups)
        self.groups.fixed = fixed

    @_as_ordinary_tensors
    def load(self, entries: Any, then: Callable[[], Any] = lambda: None, **options: Any) -> None:
        """Load entries in place. `then` sets keys that override the entries' hyperparameters."""
        unset = set(self._unset) if self.state._spent() else self._unset_once_filled()
        options |= {"unset": unset, "optional": self.source.optional}
        self.state = load(self.state, entries, in_place=True, **options)
        self._unset, self.fresh, self.mailbox = unset, False, Mailbox()
        self.groups.advance(self.param_groups, self.steps())
        self._hand_over(then)
        self.log.restart(float(self.state._read(outcomes.SKIPPED)))

    def _unset_once_filled(self) -> set[str]:
        self.filled()
        return set(self._unset)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's changes if it raises. A load checks everything before it writes."""
        parts = self, self.parameters, self.groups
        before = [dict(vars(part)) for part in parts]
        groups = [(group, dict(group), list(group["params"])) for group in self.param_groups]
        try:
            yield
        except Exception:
            for part, attributes in zip(parts, before, strict=True):
                vars(part).update(attributes)
            for group, values, params in groups:
                group.clear()
                group.update(values)
                group["params"][:] = params
            self.parameters.forget()
            raise


def _overrides(state: State) -> dict[str, float]:
    """The hyperparameters that `set_hyperparams` has set."""
    if (overrides := state._tensors[OVERRIDES]).is_meta:
        return {}
    pairs = zip(state._chain.declared, overrides.view(-1, 2).tolist(), strict=True)
    return {name: value for name, (is_set, value) in pairs if is_set}
