"""Random valid chains and calls. What a seed gives must never change.

Left out are the inputs whose results in the release are faults:

- `skip_spikes` with a clip whose `ord` is not 2;
- a masked clip before the first global norm;
- `update` where the state holds a copy of half-precision weights;
- values near overflow, and weights that are edited between calls.
"""

import math

import torch

import gradtx as gx
from tests.checks import HALVES
from tests.release.chains import belief, running_sum
from tests.release.records import ROUNDING, Dice, each_once, entries_of, report_of, shaken

CALLS = 9
MASKS = ("w*", ["b", "conv"], ["w*", "conv"], lambda tree: {k: v.ndim > 1 for k, v in tree.items()})


def _rate(dice):
    return dice.pick(
        0.03,
        0.1,
        torch.tensor(0.07, dtype=torch.float64),
        gx.constant_schedule(0.03),
        gx.linear_schedule(0.1, 0.01, 4, 1),
        gx.cosine_decay_schedule(0.1, 6, alpha=0.1, exponent=2.0),
        gx.warmup_cosine_decay_schedule(0.01, 0.1, 2, 7, 0.003),
        gx.exponential_decay(0.1, 2, 0.7, staircase=dice.chance(0.5), end_value=0.04),
        gx.join_schedules([gx.linear_schedule(0.01, 0.1, 2), gx.constant_schedule(0.03)], [3]),
        lambda step: 0.1 / (1 + step.double()),
    )


def _squash(g, m, *, beta, param):
    m = torch.lerp(m, g, 1 - beta)
    return m.tanh() + 0.1 * (-param.square()).exp() * g.sigmoid(), m


def _optimizer(dice, outermost=True):
    rate, flag, mask = _rate(dice), dice.chance(0.5), dice.pick(None, *MASKS)
    mask = mask if outermost else None

    def descend(*stages):
        return gx.chain(*stages, gx.scale_by_learning_rate(rate))

    def partition():
        rules = {label: _optimizer(dice, False) for label in "ab"} | {"c": gx.set_to_zero()}
        labels = {"w": "a", "w_tied": "a", "still": "c", "scalar": "c"}
        return gx.partition(rules, lambda tree: {name: labels.get(name, "b") for name in tree})

    makers = [
        lambda: gx.sgd(rate),
        lambda: gx.sgd(rate, 0.9, nesterov=flag),
        lambda: gx.adam(rate, eps=1e-3, eps_root=1e-6, nesterov=flag),
        lambda: gx.adamw(rate, weight_decay=0.1, mask=mask),
        lambda: gx.adamw(rate, b1=gx.linear_schedule(0.5, 0.9, 4), b2=0.9, weight_decay=0.1),
        lambda: gx.lion(rate, weight_decay=0.1, mask=mask),
        lambda: gx.rmsprop(rate, eps=1e-3, centered=flag, momentum=dice.pick(None, 0.5)),
        lambda: gx.rmsprop(rate, eps=1e-3, eps_in_sqrt=False, bias_correction=flag),
        lambda: gx.adagrad(rate),
        lambda: gx.lamb(rate, weight_decay=0.1, mask=mask),
        lambda: gx.adafactor(rate, 2, momentum=dice.pick(None, 0.9), factored=flag),
        lambda: gx.adafactor(rate, 3, weight_decay_rate=0.01, weight_decay_mask=mask),
        lambda: descend(gx.scale_by_lion(mode="smooth")),
        lambda: descend(gx.scale_by_trust_ratio(0.1, 0.3), gx.trace(0.8)),
        lambda: descend(gx.scale_by_stddev(eps=1e-2), gx.scale_by_param_block_rms()),
        lambda: descend(gx.ema(0.8, debias=flag)),
        lambda: descend(belief()),
        lambda: descend(gx.elementwise(_squash, {"m": 0.1}, beta=0.7)),
        lambda: descend(running_sum()),
    ]
    if outermost:
        makers += [partition] * 3
        makers += [lambda: gx.muon(rate, weight_decay=0.1, nesterov=flag)] * 2
        makers += [lambda: descend(gx.masked(gx.scale_by_adam(), dice.pick(*MASKS)))]
    return dice.pick(*makers)()


def _stateless(dice):
    tx = dice.pick(
        gx.clip(0.6),
        gx.scale(0.7),
        gx.scale_by_schedule(gx.linear_schedule(0.9, 0.3, 5)),
        gx.adaptive_grad_clip(0.7),
        gx.add_decayed_weights(0.1),
        gx.identity(),
    )
    return gx.masked(tx, dice.pick(*MASKS)) if dice.chance(0.4) else tx


class Run:
    def __init__(self, seed):
        self.seed, dice = seed, Dice("chain", seed)
        self._choose_leaves(dice)
        self._choose_chain(dice)

    def _choose_leaves(self, dice):
        dtypes = dice.pick(
            [torch.float32],
            [torch.float64],
            [torch.float32, torch.float64],
            [torch.float32, *HALVES],
        )
        self.precision = torch.float64 if dtypes == [torch.float64] else torch.float32
        self.tolerance, self.halves = ROUNDING[self.precision], HALVES[0] in dtypes

        def leaf(*shape, **options):
            return torch.empty(shape, dtype=dice.pick(*dtypes), **options)

        order = dice.pick(torch.contiguous_format, torch.channels_last)
        self.tree = {
            "w": leaf(3, 2) if dice.chance(0.5) else leaf(2, 3).T,
            "conv": leaf(2, 2, 1, 2, memory_format=order),
            "b": leaf(3),
        }
        optional = {"w_tied": self.tree["w"], "scalar": leaf(), "still": leaf(2)}
        self.tree |= {name: value for name, value in optional.items() if dice.chance(0.3)}
        self.frozen = "still" if "still" in self.tree else None

    def _choose_chain(self, dice):
        scales, spikes, clips = dice.chance(0.4), dice.chance(0.25), dice.chance(0.65)
        self.checks, self.windowed = scales or dice.chance(0.6), dice.chance(0.55)
        window = [gx.accumulate(dice.pick(2, 2, 3, None))] * self.windowed
        reduce = gx.shard_reduce(bucket_bytes=dice.pick(16, 2**25), scatter=dice.chance(0.5))
        reduce = [reduce] * dice.chance(0.4)
        scale = gx.scale_loss(
            dice.pick(16.0, 24.0),
            dynamic=dice.chance(0.85),
            growth_interval=dice.pick(1, 2),
            hysteresis=dice.pick(1, 2),
            min_scale=8.0,
            max_scale=64.0,
        )
        unscale = [gx.unscale()] if scales else [gx.unscale(3.0)] * dice.chance(0.15)
        check = [gx.check_finite()] * self.checks
        guards = unscale + check if dice.chance(0.7) else check + unscale
        spike = [gx.skip_spikes(3.0, warmup=1, patience=dice.pick(1, 3))] * spikes
        ord = 2 if spikes else dice.pick(2, 2, 1, 3, math.inf)
        clip = [gx.clip_by_global_norm(dice.pick(0.7, 2.3, 30.0), ord=ord)] * clips
        if clips and dice.chance(0.25):
            clip.append(gx.masked(gx.clip_by_global_norm(0.3, ord=ord), dice.pick(*MASKS)))
        extra = [_stateless(dice) for _ in range(dice.pick(0, 0, 1, 2))]
        rule = [_optimizer(dice)]
        if dice.chance(0.2):
            rule.append(gx.clip_by_global_norm(0.13, ord=ord))
        stages = dice.pick(
            window + reduce + guards + spike + clip + extra + rule,
            window + reduce + guards + spike + clip + extra + rule,
            reduce + window + guards + spike + extra + clip + rule,
            guards + clip + extra + window + reduce + spike + rule,
            guards + window + reduce + check + spike + clip + extra + rule,
            reduce + guards + spike + clip + extra + rule + window,
        )
        copies = [gx.master_weights()] * dice.chance(0.6 if self.halves else 0.1)
        copies += [gx.track_ema(0.8)] * dice.chance(0.25)
        for stage in [scale] * scales + copies:
            stages.insert(dice.pick(*range(len(stages) + 1)), stage)
        self.tx, self.may_update = gx.chain(*stages), not (copies and self.halves)

    def _inputs(self, dice, call, scale):
        size = scale * (11 if call > 2 and dice.chance(0.15) else 1)
        grads = {name: dice.like(leaf, size) for name, leaf in self.tree.items()}
        extra = dice.pick({}, {}, {"weight": 3}, {"weight": torch.tensor(0.5)}, {"count": 5})
        if empty := dice.chance(0.08):
            extra = {dice.pick("weight", "count"): 0}
        if (self.checks or empty) and dice.chance(0.15):
            grads[dice.pick("b", "w")][1] = dice.pick(math.nan, math.inf, -math.inf)
        if dice.chance(0.2):
            grads[dice.pick(*grads)] = None
        if self.windowed and dice.chance(0.2):
            extra["flush"] = True
        return grads, extra

    def play(self, shake=0):
        """The report after each call, and the last parameters and state."""
        dice, reports = Dice("calls", self.seed), []
        params = each_once(dice.like, self.tree)
        state = self.tx.init(params, frozen=self.frozen)
        for call in range(CALLS):
            grads, extra = self._inputs(dice, call, gx.report(state).loss_scale or 1)
            grads, donate = shaken(grads, shake, self.precision), dice.chance(0.5)
            if dice.chance(0.35) and self.may_update:
                updates, state = self.tx.update(grads, state, params, donate=donate, **extra)
                params = gx.apply_updates(params, updates)
            else:
                params, state = self.tx.step(grads, state, params, donate=donate, **extra)
            reports.append(report_of(state))
        return {"reports": reports, "params": params, "state": entries_of(state)}
