"""The stages that one param group's leaves pass, and which of its keys they would ignore."""

from collections.abc import Collection, Mapping
from typing import Any

from gradtx.bridge.keys import OPTIONS, CannotHonour, check_option, unanswered
from gradtx.bridge.targets import is_rate, keys_of
from gradtx.core.chain import Chain
from gradtx.core.hyperparams import NUMBER, follows_schedule


class GroupStages:
    """What the stages make of a group's keys, whatever the hyperparameters' values are."""

    def __init__(self, chain: Chain, group: int, passed: Collection[Collection[int]]) -> None:
        """`passed` has, for each kind of leaf in the group, the places of its stages."""
        self.group = group
        self.stages = [chain.stages[i] for i in sorted(set().union(*passed))]
        factors = [(x, x.hyperparams.get(x.rate_factor or "", (1, NUMBER))) for x in self.stages]
        # The stages that scale the update by a schedule, each with the key that shows it, if any.
        self._scheduled = [(x, limit.key) for x, (by, limit) in factors if follows_schedule(by)]
        self._unrated = any(_moves_without_rate(chain, places) for places in passed)

    @property
    def follow_lr_alone(self) -> bool:
        """Whether `lr` sets the pace of every leaf, and no schedule does."""
        return not (self._scheduled or self._unrated)

    def check(self, key: str, values: Mapping[str, Any], answered: bool) -> None:
        """Refuse a changed key that would have no effect, or a scheduler on top of a schedule.

        `answered` says that the key sets some hyperparameter.
        """
        if not self.stages:
            return
        if key in OPTIONS and not answered:
            return check_option(key, values, self.stages)
        changes_rate = key == "lr" and not is_idle(key, values)
        ignored = (changes_rate and self._unrated) if key == "lr" else values[key] and not answered
        if ignored:
            raise unanswered(key, values[key], self.group)
        hidden = changes_rate and [stage for stage, shown in self._scheduled if not shown]
        if hidden and "initial_lr" in values:
            raise CannotHonour(
                f"a scheduler has changed lr of group {self.group}, and {hidden[0].factory} scales "
                "it by a schedule too; drop one of the two, or make the scheduler a constant one"
            )


def is_idle(key: str, values: Mapping[str, Any]) -> bool:
    """A scheduler sets `initial_lr`, and one that leaves the rate at that value does nothing."""
    return key == "lr" and values[key] == values.get("initial_lr")


def _moves_without_rate(chain: Chain, places: Collection[int]) -> bool:
    """Whether a leaf that passes these stages trains at a pace that no `lr` sets.

    A part of a `partition` that only zeroes or passes on its updates needs no rate.
    """
    stages = [chain.stages[place] for place in places]
    if any(is_rate(key) for stage in stages for key in keys_of(stage).values()):
        return False
    rated = any(limit.key and is_rate(limit.key) for _, limit in chain.declared.values())
    return not rated or any(x.masks and (x.has_moments or x.rate_factor) for x in stages)
