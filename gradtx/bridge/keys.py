"""The keys of torch's param groups that a chain may not support."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradtx.bridge.targets import keys_of
from gradtx.bridge.torch_optim.table import torch_names
from gradtx.core.stage import Stage

_TORCHS_OWN = "take torch's optimizer over with gx.from_torch"
# For each key, the advice to give when it is set and no stage responds to it.
CURES = {
    "lr": "add gx.scale_by_learning_rate, or use a constant scheduler",
    "learning_rate": "call it lr",
    **dict.fromkeys(("b1", "b2"), "give both as betas"),
    "betas": "add gx.scale_by_adam",
    "eps": "add gx.scale_by_adam",
    "weight_decay": "add gx.add_decayed_weights before the learning rate",
    "momentum": "add gx.trace",
    "alpha": "add gx.scale_by_rms",
    "maximize": "start the chain with gx.scale(-1.0)",
    "lr_decay": "give the chain a schedule as its learning_rate",
    **dict.fromkeys(("amsgrad", "dampening", "etas", "step_sizes", "lambd"), _TORCHS_OWN),
    **dict.fromkeys(("momentum_decay", "beta2_decay"), _TORCHS_OWN),
    **dict.fromkeys(("ns_steps", "ns_coefficients", "adjust_lr_fn"), _TORCHS_OWN),
}
# Keys that choose an algorithm, with advice. In a chain the stages make that choice.
OPTIONS = {
    "nesterov": "say so with gx.trace(nesterov=)",
    "centered": "choose between gx.scale_by_stddev and gx.scale_by_rms",
    "decoupled_weight_decay": "move gx.add_decayed_weights: after the moments it is decoupled",
}


class CannotHonour(RuntimeError, ValueError):
    """A param group asks for something that the chain does not do.

    It is of both types, as it can be raised by a step or by a load.
    """


def unanswered(key: str, value: Any, group: int) -> CannotHonour:
    return CannotHonour(
        f"{key} of group {group} was set to {value}, but no stage for these parameters answers to "
        f"that key; leave it alone, see that a mask selects them, or {CURES.get(key, _TORCHS_OWN)}"
    )


def check_option(key: str, group: Mapping[str, Any], stages: Sequence[Stage]) -> None:
    """Refuse one of `OPTIONS`, unless the stages that reach the group do as it says."""
    answers = [{key.name for key in keys_of(stage).values()} for stage in stages]
    if key == "nesterov":
        pairs = zip(stages, answers, strict=True)
        actual = any(stage.settings.get(key) for stage, own in pairs if "momentum" in own)
    elif key == "centered":
        actual = any("grad_avg" in torch_names(stage) for stage in stages)
    elif group.get("weight_decay") and (
        decays := [i for i, own in enumerate(answers) if "weight_decay" in own]
    ):
        actual = any(stage.has_moments for stage in stages[: decays[0]])
    else:
        return
    if bool(group[key]) != actual:
        raise CannotHonour(f"the chain cannot honour {key}={group[key]}; {OPTIONS[key]}")
