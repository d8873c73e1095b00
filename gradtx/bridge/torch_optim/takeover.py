"""One of torch's optimizers as the source of a chain."""

import weakref
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from gradtx.bridge.parameters import ParamGroups
from gradtx.bridge.source import Source, after_guards
from gradtx.bridge.torch_optim.table import OPTIONAL, TABLE, Build, kind_of, needs_of, rule_of
from gradtx.core.chain import Chain
from gradtx.core.stage import Stage
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate

_REFUSED = {
    torch.optim.LBFGS: "use gx.Optimizer(model, gx.lbfgs()), whose step takes the same closure",
    torch.optim.SparseAdam: "it moves only the rows that have a gradient, and gradtx moves all",
}
_DESCENT, _DECAY = (
    rule_of(tx._stages[0]) for tx in (scale_by_learning_rate(1.0), add_decayed_weights())
)
_TAKEN_OVER = (
    "gx.from_torch has taken this optimizer over; use the one that it returned, or go back with "
    "that one's copy_to(optimizer)"
)
# For each optimizer that was taken over, the hooks that keep it from being used by mistake.
_guards: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Takeover(Source):
    """The source of a chain that computes what one of torch's optimizers does.

    The chain has moments only for the options in use, and is rebuilt when more are turned on.
    """

    defaults: Mapping[str, Any]
    needs: frozenset[Any]
    before: tuple[Stage, ...]
    after: tuple[Stage, ...]
    old: "_Old" = field(compare=False)
    real, optional = True, tuple(OPTIONAL)

    @staticmethod
    def of(optimizer: Any, before: tuple[Stage, ...], after: tuple[Stage, ...]) -> "Takeover":
        kind, known = type(optimizer), [x for row in TABLE for x in row.classes]
        if kind not in known:
            names = ", ".join(sorted(x.__name__ for x in known))
            why = _REFUSED.get(
                kind,
                f"it is {kind.__module__}'s, and gradtx knows only the formulas of torch.optim's "
                f"{names}; use one of those, or give gx.Optimizer a chain",
            )
            raise TypeError(f"gx.from_torch cannot take over {kind.__name__}: {why}")
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise ValueError(
                "gx.Optimizer steps in place, so it cannot be differentiable=True; differentiate "
                "through tx.step instead"
            )
        return _built(optimizer.defaults, needs_of(optimizer.param_groups), before, after, _Old())

    @property
    def places(self) -> Container[int]:
        return range(len(self.before), len(self.chain.stages) - len(self.after))

    def for_groups(self, groups: ParamGroups) -> Source:
        if (needs := needs_of(groups)) <= self.needs:
            return self
        return _built(self.defaults, needs | self.needs, self.before, self.after, self.old)

    def around(
        self, before: tuple[Stage, ...], clip: tuple[Stage, ...], after: tuple[Stage, ...]
    ) -> Source:
        before = (*before, *after_guards(self.before, clip))
        return _built(self.defaults, self.needs, before, (*self.after, *after), self.old)

    def retire(self) -> None:
        self.old.free()


def _built(
    defaults: Mapping[str, Any],
    needs: frozenset[Any],
    before: tuple[Stage, ...],
    after: tuple[Stage, ...],
    old: "_Old",
) -> Takeover:
    _refuse_climbing(before, after)
    stages = kind_of(defaults).exact(Build(defaults, needs))
    return Takeover(Chain([*before, *stages, *after]), dict(defaults), needs, before, after, old)


def _refuse_climbing(before: tuple[Stage, ...], after: tuple[Stage, ...]) -> None:
    """Refuse stages that would reverse the step or the decay: torch's rule already negates."""
    if any(rule_of(stage) is _DESCENT for stage in (*before, *after)):
        raise ValueError(
            "before= or after= has a learning rate, which would turn the step round a second "
            "time; leave it out, as in scale_by_adam for adam, or scale with scale_by_schedule"
        )
    if any(rule_of(stage) is _DECAY for stage in after):
        raise ValueError(
            "add_decayed_weights in after= would make the weights grow, as the step's sign has "
            "been turned by then; set the weight_decay of torch's optimizer"
        )


class _Old:
    """The optimizer that was taken over. A scheduler may keep it alive."""

    def __init__(self) -> None:
        self._optimizer: Any = lambda: None

    def __reduce__(self) -> Any:
        return _Old, ()

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        _guards[optimizer] = [
            optimizer.register_step_pre_hook(_refuse),
            optimizer.register_load_state_dict_pre_hook(_refuse),
        ]

    def free(self) -> None:
        """Free the old optimizer's moments, which are out of date from the first step on."""
        if (optimizer := self._optimizer()) is not None and optimizer in _guards:
            optimizer.state.clear()
            _guards[optimizer].append(optimizer.register_state_dict_pre_hook(_refuse))
        self._optimizer = lambda: None


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(_TAKEN_OVER)


def give_back(optimizer: torch.optim.Optimizer) -> None:
    for hook in _guards.pop(optimizer, ()):
        hook.remove()
