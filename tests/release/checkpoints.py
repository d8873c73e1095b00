"""The runs that the release saved halfway, and how each goes on. They must never change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import gradtx as gx
from tests.release.chains import CATALOGUE, RATE, belief, guarded, running_sum, three_rates
from tests.release.records import Dice, each_once, entries_of, report_of, shaken


def plain():
    return {"w": torch.empty(3, 4), "b": torch.empty(3), "h": torch.empty(2, dtype=torch.float64)}


def strided():
    conv = torch.empty(2, 3, 2, 2, memory_format=torch.channels_last)
    return {"conv": conv, "turned": torch.empty(4, 3).T, "b": torch.empty(3)}


def tied():
    weight = torch.empty(3, 4)
    return {"head": weight, "b": torch.empty(3), "embed": weight}


def halves():
    w, h = torch.empty(2, 3, dtype=torch.bfloat16), torch.empty(3, dtype=torch.float16)
    return {"w": w, "b": torch.empty(2), "h": h}


def odd():
    """Paths that sort differently as numbers and as text, a scalar, and an empty leaf."""
    layers = {f"layers.{i}": torch.empty(2) for i in (10, 2, 1)}
    return layers | {"scalar": torch.empty(()), "empty": torch.empty(0), "still": torch.empty(2)}


def many():
    """With buckets of 32 bytes, more than 8 of them, and slices that need padding."""
    sizes = [9, 11, 1, 13, 8, 7, 10, 17, 3, 9, 12, 2]
    layers = {f"layer{i}": torch.empty(size) for i, size in enumerate(sizes)}
    return layers | strided() | {"scalar": torch.empty(())}


def mixed():
    return strided() | halves() | tied()


@dataclass(frozen=True)
class Case:
    """A run that is saved after `calls` calls, and then takes `more`."""

    tx: gx.GradientTransformation
    tree: Callable = plain
    calls: int = 3
    more: int = 4
    bad: tuple[int, ...] = ()  # The calls with an inf, on the last rank.
    hyperparams: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    norms: bool = True  # False where the release reports a masked clip's norm as the whole one.

    def params(self, seed):
        return each_once(Dice("params", seed).like, self.tree())

    def inputs(self, params, seed, call, ranks):
        """One call's gradients on this rank, and its weight."""
        rank = dist.get_rank() if ranks > 1 else 0
        dice = Dice("grads", seed, call, rank)
        grads = {name: dice.like(params[name].detach()) for name in sorted(params)}
        if call in self.bad and rank == ranks - 1:
            grads["b"][1] = math.inf
        return grads, 1 + (call + rank) % 3


class Functional:
    """A case through `tx.step`, `gx.state_dict` and `gx.load_state_dict`."""

    def __init__(self, case, seed, ranks=1):
        self.case, self.seed, self.ranks, self.params = case, seed, ranks, case.params(seed)
        self.state = case.tx.init(self.params, **case.options)

    def start(self):
        self.state = gx.set_hyperparams(self.state, **self.case.hyperparams)
        self.train(range(self.case.calls))
        return self

    def train(self, calls, shake=0, donate=False):
        for call in calls:
            grads, weight = self.case.inputs(self.params, self.seed, call, self.ranks)
            if scale := gx.report(self.state).loss_scale:
                grads = {name: grad * scale for name, grad in grads.items()}
            self.params, self.state = self.case.tx.step(
                shaken(grads, shake), self.state, self.params, weight=weight, donate=donate
            )

    def save(self):
        params, saved = each_once(torch.clone, self.params), gx.state_dict(self.state)
        return {"params": params, "state": saved, "report": report_of(self.state)}

    def load(self, saved):
        self.params = each_once(torch.clone, saved["params"])
        fresh = self.case.tx.init(self.params, **self.case.options)
        self.state = gx.load_state_dict(fresh, saved["state"])
        return self

    def finish(self, **options):
        self.train(range(self.case.calls, self.case.calls + self.case.more), **options)
        entries, report = entries_of(self.state, full=True), report_of(self.state)
        if not self.case.norms:
            del entries["report/norms"], report["grad_norm"], report["leaf_norms"]
        return {"params": self.params, "state": entries, "report": report}


class Bridged:
    """A case through `gx.Optimizer`. Every parameter has a gradient on every call."""

    def __init__(self, case, seed, ranks=1):
        self.case, self.seed, self.ranks, self.model = case, seed, ranks, torch.nn.Module()
        for name, param in each_once(torch.nn.Parameter, case.params(seed)).items():
            self.model.register_parameter(name, param)
        self.optimizer = gx.Optimizer(self.model, case.tx, **case.options)

    def start(self):
        for group, rate in self.case.hyperparams.items():
            self.optimizer.param_groups[group]["lr"] = rate
        self.train(range(self.case.calls))
        return self

    def train(self, calls, shake=0):
        params = dict(self.model.named_parameters())
        for call in calls:
            grads, weight = self.case.inputs(params, self.seed, call, self.ranks)
            grads = shaken(grads, shake)
            loss = sum((params[name].double() * grads[name]).sum() for name in params)
            scales = gx.report(self.optimizer).loss_scale is not None
            (self.optimizer.scaled(loss) if scales else loss).backward()
            self.optimizer.step(weight=weight)
            self.optimizer.zero_grad()

    def save(self):
        return self.seen() | {"state": self.optimizer.state_dict()}

    def load(self, saved):
        self.model.load_state_dict(saved["params"])
        self.optimizer.load_state_dict(saved["state"])
        return self

    def seen(self):
        """What a user sees. The form of `optimizer.state_dict()` is free to change."""
        params = {name: leaf.clone() for name, leaf in self.model.state_dict().items()}
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        return {"params": params, "report": report_of(self.optimizer), "rates": rates}

    def finish(self, **options):
        self.train(range(self.case.calls, self.case.calls + self.case.more), **options)
        return self.seen()


def _adamw():
    return gx.adamw(RATE, weight_decay=0.1)


def _copies():
    return gx.chain(_adamw(), gx.master_weights(), gx.track_ema(0.9))


def _micro_batches():
    return gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.accumulate(3), _adamw())


STATES = {name: Case(tx, norms=name != "masked") for name, tx in CATALOGUE.items()} | {
    "fresh": Case(guarded(_adamw()), calls=0),
    "window_closed": Case(guarded(_adamw()), calls=6),
    "window_one_in": Case(guarded(_adamw()), calls=4, more=5),
    "window_two_in": Case(guarded(_adamw()), calls=5),
    "window_holds_an_inf": Case(guarded(_adamw()), calls=5, bad=(4,)),
    "window_after_a_skip": Case(guarded(_adamw()), calls=7, more=5, bad=(4, 8)),
    "window_left_a_batch_out": Case(_micro_batches(), calls=5, bad=(3,)),
    "window_after_moments": Case(gx.chain(_adamw(), gx.accumulate(2))),
    "spikes": Case(gx.chain(gx.skip_spikes(1.01, warmup=2), _adamw()), calls=6, more=6),
    "set_hyperparams": Case(
        guarded(gx.adamw(0.1), every=2),
        hyperparams={"learning_rate": 0.03, "max_norm": 0.3, "b1": 0.7, "weight_decay": 0.2},
    ),
    "set_one_of_three_rates": Case(
        three_rates(), strided, hyperparams={"scale_by_learning_rate_2.learning_rate": 0.3}
    ),
    "users_state": Case(guarded(running_sum(), belief(), gx.sgd(0.1), every=2), tied),
    "ties": Case(guarded(gx.adamw(0.1, mask=["embed", "head"]), every=2), tied),
    "frozen_and_odd": Case(guarded(_adamw(), every=2), odd, options={"frozen": "still"}),
    "small_buckets": Case(guarded(_adamw(), every=2, bucket_bytes=32), many),
    "halves": Case(gx.adam(0.1), halves),
    "halves_with_masters": Case(guarded(_copies(), every=2), halves),
    "halves_with_masked_masters": Case(
        gx.chain(gx.masked(gx.master_weights(), "w"), gx.sgd(0.03, 0.9)), halves
    ),
    "strided_adamw": Case(guarded(_copies(), every=2), strided),
    "strided_lamb": Case(gx.lamb(0.1, weight_decay=0.1), strided),
    "strided_adafactor": Case(gx.adafactor(0.1, 2, momentum=0.9), strided),
    "strided_muon": Case(gx.muon(0.1, weight_decay=0.1), strided),
    "strided_users_state": Case(gx.chain(running_sum(), gx.sgd(0.1)), strided),
    "unfactored_adafactor": Case(gx.adafactor(0.1)),
    "centered_rmsprop": Case(gx.rmsprop(0.1, centered=True, momentum=0.5, bias_correction=True)),
}

_OWN = {"options": {"own_loop": True}}
OPTIMIZERS = {
    "adamw": Case(gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), _adamw()), bad=(2,)),
    "groups": Case(three_rates(), strided, hyperparams={0: 0.03, 2: 0.2}),
    "no_rate": Case(gx.chain(gx.trace(0.9), gx.scale(-0.1)), tied),
    "masters": Case(_copies(), mixed),
    "lamb": Case(gx.lamb(0.1), strided),
    "adafactor": Case(gx.adafactor(0.1, 2, momentum=0.9), strided),
    "muon": Case(gx.muon(0.1, layout="optax"), strided),
    "users_state": Case(gx.chain(running_sum(), belief(), gx.sgd(0.1)), strided),
    "window_closed": Case(guarded(_adamw()), strided, calls=6, **_OWN),
    "mid_window": Case(guarded(_copies()), mixed, calls=8, bad=(4,), **_OWN),
    "mid_window_groups": Case(
        guarded(three_rates(), bucket_bytes=32), many, calls=4, hyperparams={0: 0.03}, **_OWN
    ),
}


def _zero(*rest, tree=many, calls=5, bad=(), **reduce):
    return Case(guarded(*rest, **{"bucket_bytes": 32} | reduce), tree, calls, bad=bad, **_OWN)


# On two ranks, each with a file of its own.
RANK_OPTIMIZERS = {
    "small_buckets": _zero(_adamw(), calls=6),
    "small_buckets_mid_window": _zero(_adamw(), calls=8, bad=(4,)),
    "shared_buckets": _zero(_adamw(), bucket_bytes=100),
    "one_bucket": _zero(_adamw(), bucket_bytes=2**25),
    "groups": _zero(three_rates()),
    "masters": _zero(_copies(), tree=mixed),
    "lamb": _zero(gx.lamb(0.1), tree=strided),
    "adafactor": _zero(gx.adafactor(0.1, 2, momentum=0.9), tree=strided),
    "muon": _zero(gx.muon(0.1, layout="optax"), tree=strided),
    "all_reduce": _zero(_adamw(), tree=strided, scatter=False),
    "window_of_slices": Case(
        gx.chain(gx.shard_reduce(bucket_bytes=32), gx.accumulate(3), _adamw()), many, 5, **_OWN
    ),
}


def distributed_case(bucket_bytes=32, scatter=True):
    """On two ranks, in one folder of torch.distributed.checkpoint."""
    tx = guarded(gx.adamw(0.1), bucket_bytes=bucket_bytes, scatter=scatter)
    return Case(tx, strided, calls=8, bad=(4,), hyperparams={"learning_rate": 0.03})
