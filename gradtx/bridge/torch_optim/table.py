"""What each of torch's optimizers is as a chain, and what it calls its state."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import optim

from gradtx.bridge.torch_optim import rules
from gradtx.core.hyperparams import NUMBER, Key
from gradtx.core.stage import PerLeaf, Role, Stage
from gradtx.optimizers.adadelta import scale_by_adadelta
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.adamax import scale_by_adamax
from gradtx.optimizers.muon import checked_rms, muon_momentum, orthogonalize, scale_by_muon
from gradtx.optimizers.newton_schulz import iteration
from gradtx.optimizers.rmsprop import scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.transformation.chain import chain
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.leafwise import Leafwise
from gradtx.transforms.matrixwise import Matrixwise
from gradtx.transforms.momentum import trace
from gradtx.transforms.rules import Rule
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate

Group = Mapping[str, Any]
# torch keeps these moments only for a group in which the key is on.
OPTIONAL = {"max_exp_avg_sq": "amsgrad", "grad_avg": "centered", "momentum_buffer": "momentum"}
_KEYS = {
    "learning_rate": Key("lr"),
    **{name: Key("betas", i) for i, name in enumerate(("b1", "b2"))},
    **{name: Key("etas", i) for i, name in enumerate(("eta_minus", "eta_plus"))},
    **{name: Key("step_sizes", i) for i, name in enumerate(("least", "most"))},
    **{name: Key("ns_coefficients", i) for i, name in enumerate("abc")},
    "eps1": Key("eps", 0, words=(None,)),
    "eps2": Key("eps", 1),
    "adjust_lr_fn": Key("adjust_lr_fn", words=rules.ADJUSTMENTS),
}


def needs_of(groups: Iterable[Group]) -> frozenset[Any]:
    """The options in these groups that change how the chain is built, such as `amsgrad`."""
    found: set[Any] = set()
    for group in groups:
        found.update(key for key in (*OPTIONAL.values(), "weight_decay") if group.get(key))
        if "ns_steps" in group:
            found.add((*group["ns_coefficients"], group["ns_steps"]))
    return frozenset(found)


class Build(NamedTuple):
    """Makes stages whose hyperparameters start at an optimizer's `defaults`."""

    defaults: Group
    needs: Collection[Any]

    def hyperparams(self, names: str) -> dict[str, Any]:
        found = {}
        for name in names.split():
            key = _KEYS.get(name, Key(name))
            value = (
                self.defaults[key.name] if key.part is None else self.defaults[key.name][key.part]
            )
            found[name] = float(key.number(value)), NUMBER._replace(key=key)
        return found

    def optional(self, *names: str) -> list[str]:
        return [name for name in names if OPTIONAL[name] in self.needs]

    def rule(
        self, rule: Callable[..., Any], names: str, moments: Any = (), /, **options: Any
    ) -> Stage:
        """The stage that makes the step, with `names` and the keys that all optimizers have."""
        common = [
            x for x in ("weight_decay", "maximize", "decoupled_weight_decay") if x in self.defaults
        ]
        return rules.TorchRule(
            f"torch_{rule.__name__}",
            Role.OPTIMIZER,
            rule,
            self.hyperparams(" ".join(["learning_rate", names, *common])),
            options,
            moments if isinstance(moments, dict) else dict.fromkeys(moments, 0.0),
            rate_factor="learning_rate",
            decays="weight_decay" in self.needs,
            decoupled=rule in (rules.adafactor, rules.muon),
        )


def _scalars() -> torch.dtype:
    """The dtype of the scalars that torch keeps for each parameter."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


_ADAMS = ["exp_avg", "exp_avg_sq"]


def _sgd(build: Build) -> list[Stage]:
    moments = {"momentum_buffer": 0.0, "started": PerLeaf()} if "momentum" in build.needs else {}
    return [build.rule(rules.sgd, "momentum dampening nesterov", moments)]


def _adam(build: Build) -> list[Stage]:
    return [build.rule(rules.adam, "b1 b2 eps amsgrad", _ADAMS + build.optional("max_exp_avg_sq"))]


def _nadam(build: Build) -> list[Stage]:
    moments = {**dict.fromkeys(_ADAMS, 0.0), "mu_product": PerLeaf(1.0)}
    return [build.rule(rules.nadam, "b1 b2 eps momentum_decay", moments, scalars=_scalars())]


def _adagrad(build: Build) -> list[Stage]:
    start = float(build.defaults["initial_accumulator_value"])
    return [build.rule(rules.adagrad, "lr_decay eps", {"sum": start})]


def _rmsprop(build: Build) -> list[Stage]:
    extras = build.optional("grad_avg", "momentum_buffer")
    names = "alpha eps momentum centered"
    return [build.rule(rules.rmsprop, names, ["square_avg", *extras], extras=tuple(extras))]


def _rprop(build: Build) -> list[Stage]:
    moments = {"prev": 0.0, "step_size": float(build.defaults["lr"])}
    return [build.rule(rules.rprop, "eta_minus eta_plus least most", moments)]


def _asgd(build: Build) -> list[Stage]:
    moments = {"ax": 0.0, "eta": PerLeaf(float(build.defaults["lr"])), "mu": PerLeaf(1.0)}
    return [build.rule(rules.asgd, "lambd alpha t0", moments, scalars=_scalars())]


def _adafactor(build: Build) -> list[Stage]:
    given = build.hyperparams("beta2_decay eps1")
    variance = Leafwise(
        "torch_factored",
        Role.OPTIMIZER,
        rules.factored,
        given,
        {},
        describe=rules.factored_moments,
        reading=rules.least_of,
    )
    return [variance, build.rule(rules.adafactor, "eps2 d")]


def _muon(build: Build) -> list[Stage]:
    iterations = [need for need in build.needs if isinstance(need, tuple)]
    common = {"common": iterations[0] if len(iterations) == 1 else None}
    momentum, steps = (
        build.hyperparams("momentum nesterov"),
        build.hyperparams("eps a b c ns_steps"),
    )
    return [
        Rule(
            "torch_momentum",
            Role.OPTIMIZER,
            rules.muon_momentum,
            momentum,
            {},
            {"momentum_buffer": 0.0},
        ),
        # Under vmap, bfloat16 would be rounded in other places than torch rounds it.
        Matrixwise(
            "torch_newton_schulz",
            Role.OPTIMIZER,
            rules.newton_schulz,
            steps,
            common,
            layout="torch",
            calling="loop",
        ),
        build.rule(rules.muon, "adjust_lr_fn"),
    ]


# Each `_like_*` gives the chains of optax's transforms that match torch's optimizer for one group.
# Only their stages are compared, so their numbers are arbitrary.
_DECAY, _RATE = add_decayed_weights(), scale_by_learning_rate(1.0)


def _coupled(*stages: GradientTransformation) -> list[GradientTransformation]:
    return [chain(_DECAY, *stages, _RATE)]


def _like_sgd(group: Group) -> list[GradientTransformation]:
    with_momentum = _coupled(trace(0.0, bool(group["nesterov"])))
    # Without momentum there is nothing for a decay to come before or after.
    return [] if group["dampening"] else with_momentum + ([] if group["momentum"] else _coupled())


def _like_adam(group: Group) -> list[GradientTransformation]:
    by_decoupling = {
        False: _coupled(scale_by_adam())[0],
        True: chain(scale_by_adam(), _DECAY, _RATE),
    }
    said = group.get("decoupled_weight_decay")  # Before torch 2.6, only the class said it.
    return (
        [] if group["amsgrad"] else [x for key, x in by_decoupling.items() if said in (key, None)]
    )


def _like_rmsprop(group: Group) -> list[GradientTransformation]:
    root = (scale_by_stddev if group["centered"] else scale_by_rms)(eps_in_sqrt=False)
    with_momentum = [*_coupled(root, trace(0.0)), chain(_DECAY, root, _RATE, trace(0.0))]
    return with_momentum + ([] if group["momentum"] else _coupled(root))


def _like_muon(group: Group) -> list[GradientTransformation]:
    rms = 0.2 if group.get("adjust_lr_fn") == "match_rms_adamw" else None
    steps = iteration(list(group["ns_coefficients"]), group["ns_steps"], "frobenius", None)
    momentum = muon_momentum(0.0, None, bool(group["nesterov"]), True)
    return [chain(momentum, orthogonalize(steps, 0.0, checked_rms(rms), False), _DECAY, _RATE)]


class Kind(NamedTuple):
    """One of torch's optimizers: its exact stages, and the optax-style chains that equal it."""

    classes: tuple[type[optim.Optimizer], ...]
    marks: str  # Keys that tell its groups from those of the kinds after it.
    exact: Callable[[Build], list[Stage]]
    equals: Callable[[Group], list[GradientTransformation]] = lambda _: []
    counts: bool = True  # Whether torch keeps a `step` in its state.


TABLE = (
    Kind((optim.SGD,), "dampening", _sgd, _like_sgd, counts=False),
    Kind((optim.Adam, optim.AdamW), "amsgrad", _adam, _like_adam),
    Kind((optim.NAdam,), "momentum_decay", _nadam),
    Kind(
        (optim.RAdam,),
        "betas decoupled_weight_decay",
        lambda build: [build.rule(rules.radam, "b1 b2 eps", _ADAMS)],
    ),
    Kind(
        (optim.Adamax,),
        "betas eps weight_decay differentiable",
        lambda build: [build.rule(rules.adamax, "b1 b2 eps", ["exp_avg", "exp_inf"])],
        lambda _: _coupled(scale_by_adamax()),
    ),
    Kind(
        (optim.Adadelta,),
        "rho eps",
        lambda build: [build.rule(rules.adadelta, "rho eps", ["square_avg", "acc_delta"])],
        lambda _: _coupled(scale_by_adadelta()),
    ),
    Kind(
        (optim.Adagrad,),
        "lr_decay",
        _adagrad,
        lambda group: [] if group["lr_decay"] else _coupled(scale_by_rss()),
    ),
    Kind((optim.RMSprop,), "centered", _rmsprop, _like_rmsprop),
    Kind((optim.Rprop,), "etas", _rprop),
    Kind((optim.ASGD,), "lambd", _asgd),
    Kind((optim.Adafactor,), "beta2_decay", _adafactor),
    Kind((optim.Muon,), "ns_steps", _muon, _like_muon, counts=False),
)


def kind_of(group: Group) -> Kind:
    """The kind of optimizer that this param group belongs to, judged by its keys."""
    for kind in TABLE:
        if all(key in group for key in kind.marks.split()):
            return kind
    raise ValueError(
        f"no optimizer of torch.optim that gradtx knows has groups with just {sorted(group)}; "
        "load a state_dict of one that gx.from_torch takes"
    )


def rule_of(stage: Stage) -> Any:
    """What tells one kind of stage from another."""
    return getattr(stage, "rule", type(stage))


def is_torchs(stage: Stage) -> bool:
    return getattr(rule_of(stage), "__module__", None) == rules.__name__


@cache
def _optaxs_names() -> dict[Any, dict[str, str]]:
    step = {"step": "count"}
    pairs: Sequence[tuple[GradientTransformation, dict[str, str]]] = (
        (scale_by_adam(), step | {"exp_avg": "mu", "exp_avg_sq": "nu"}),
        (scale_by_adamax(), step | {"exp_avg": "mu", "exp_inf": "nu"}),
        (scale_by_adadelta(), {"square_avg": "e_g", "acc_delta": "e_x"}),
        (scale_by_rms(), step | {"square_avg": "nu"}),
        (scale_by_stddev(), step | {"square_avg": "nu", "grad_avg": "mu"}),
        (scale_by_rss(), {"sum": "sum_of_squares"}),
        (trace(0.0), {"momentum_buffer": "trace"}),
        (scale_by_muon(), {"momentum_buffer": "mu"}),
    )
    return {rule_of(transform._stages[0]): names for transform, names in pairs}


def torch_names(stage: Any) -> dict[str, str]:
    """By torch's name, each of the stage's slots that torch has too."""
    if not is_torchs(stage):
        return _optaxs_names().get(rule_of(stage), {})
    slots = ("variance", "row_var", "col_var") if stage.rule is rules.factored else stage.moments
    step = {"step": "count"} if "count" in stage.wants else {}
    return step | {name: name for name in slots if name != "started"}
