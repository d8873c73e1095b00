"""What the keys of torch's param groups mean in a chain."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradtx.core.stage import Role, Stage

# Each key, with the hyperparameters that it stands for and the stage that would honour it.
KEYS: dict[str, tuple[tuple[str, ...], str]] = {
    "lr": (("learning_rate",), "scale_by_learning_rate"),
    "betas": (("b1", "b2"), "scale_by_adam"),
    "eps": (("eps",), "scale_by_adam"),
    "weight_decay": (("weight_decay",), "add_decayed_weights"),
    "momentum": (("momentum",), "trace"),
    "alpha": (("alpha",), "scale_by_rms"),
}
# Where a stage has another word for one, or means something else by it.
_OWN_WORDS: dict[str, dict[str, tuple[str, ...]]] = {
    "trace": {"momentum": ("decay",)},
    "scale_by_muon": {"momentum": ("beta",)},
    "scale_by_rms": {"alpha": ("decay",)},
    "scale_by_stddev": {"alpha": ("decay",)},
    "scale_by_trust_ratio": {"eps": ()},
}
_NO_STAGE_DOES = {
    "amsgrad": "use gx.amsgrad, which debiases before it takes the maximum",
    "maximize": "start the chain with gx.scale(-1.0)",
    "dampening": "use gx.ema in place of gx.trace",
    "lr_decay": "give the chain a schedule as its learning_rate",
}
# Keys that choose an algorithm, which a chain does by its stages.
OPTIONS = ("nesterov", "centered", "decoupled_weight_decay", *_NO_STAGE_DOES)


class CannotHonour(RuntimeError, ValueError):
    """A group asks for what the chain does not do. A step can find that, and so can a load."""


def keys_of(stage: Stage) -> dict[str, tuple[str, ...]]:
    """The keys that the stage honours, each with its hyperparameters."""
    words = {key: names for key, (names, _) in KEYS.items()} | _OWN_WORDS.get(stage.factory, {})
    own = stage.hyperparams if stage.role is Role.OPTIMIZER else {}
    return {key: names for key, names in words.items() if names and own.keys() >= set(names)}


def no_stage_for(key: str, value: Any, group: int) -> CannotHonour:
    what = "learning rate" if key == "lr" else key
    return CannotHonour(
        f"{key} was set to {value}, but the chain has no {what} for group {group}; add "
        f"gx.{KEYS[key][1]} to it, or see that its mask selects these parameters"
    )


def check_options(group: Mapping[str, Any], stages: Sequence[Stage]) -> None:
    """Refuse what the stages that reach a group would not do."""

    def require(key: str, actual: bool, cure: str) -> None:
        if group.get(key) is not None and bool(group[key]) != actual:
            raise CannotHonour(f"the chain cannot honour {key}={group[key]}; {cure}")

    for key, cure in _NO_STAGE_DOES.items():
        require(key, False, f"unset it, and {cure}")
    factories = [stage.factory for stage in stages]
    centered = "scale_by_stddev" in factories
    require("centered", centered, f"use gx.scale_by_{'rms' if centered else 'stddev'}")
    nesterov = any(s.settings.get("nesterov") for s in stages if "momentum" in keys_of(s))
    require("nesterov", nesterov, f"use gx.trace(nesterov={not nesterov})")
    if group.get("weight_decay") and "add_decayed_weights" in factories:
        after = any(s.has_moments for s in stages[: factories.index("add_decayed_weights")])
        cure = f"put gx.add_decayed_weights {'before' if after else 'after'} the moments"
        require("decoupled_weight_decay", after, cure)
