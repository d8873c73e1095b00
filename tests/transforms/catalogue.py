"""Every transform, for the contract suite. A new one needs one line here."""

import optree
import pytest
import torch

import gradtx as gx


def running_sum():
    def init(params):
        return {"sum": optree.tree_map(lambda p: torch.zeros_like(p, dtype=torch.float32), params)}

    def update(updates, state, params):
        total = optree.tree_map(torch.add, state["sum"], updates)
        return total, {"sum": total}

    return gx.GradientTransformation(init, update)


def _signum(g, m, *, beta, count, param):
    m = beta * m + (1 - beta) * g
    return m.sign() / count + 0.1 * param, m


def rows(g, m, v, *, beta):
    m = beta * m + (1 - beta) * g
    v = beta * v + (1 - beta) * m.square().mean(-1, keepdim=True)
    u = m / (v.sqrt() + 1e-8)
    return u * m.norm() / (u.norm() + 1e-12), m, v


def _whiten(g, m, left, *, beta):
    m, left = beta * m + g, beta * left + g @ g.mT
    return left @ m / (1 + left.norm()), m, left


def _by_row(p):
    return p.new_zeros(*p.shape[:-1], 1)


def _square(p):
    return p.new_zeros(len(p), len(p))


ROWS, _LEFT = {"m": torch.zeros_like, "v": _by_row}, {"m": torch.zeros_like, "left": _square}


def _is_even(step):
    return step % 2 == 0


def _doubled(rate):
    return gx.adam(2 * rate)


def _first(updates, params):
    return updates


def _scaled(*middle):
    return gx.chain(gx.scale_loss(4.0, growth_interval=2), *middle, gx.unscale(), gx.check_finite())


RATE = gx.cosine_decay_schedule(0.1, 10)
MAIN = {
    "scale_loss": _scaled(),
    "unscale": gx.unscale(4.0),
    "check_finite": gx.check_finite(),
    "skip_spikes": gx.skip_spikes(1.01, warmup=1),
    "clip_by_global_norm": gx.clip_by_global_norm(1.0),
    "accumulate": gx.accumulate(2),
    "shard_reduce": gx.shard_reduce(bucket_bytes=32),
    "chain": gx.chain(_scaled(gx.accumulate(2)), gx.clip_by_global_norm(1.0), gx.adamw(RATE)),
    "GradientTransformation": gx.chain(gx.trace(0.5), running_sum()),
    "elementwise": gx.elementwise(_signum, {"m": 0.5}, beta=0.9),
    "leafwise": gx.leafwise(rows, ROWS, beta=0.9),
    "matrixwise": gx.masked(gx.matrixwise(_whiten, _LEFT, layout="torch", beta=0.9), "w"),
    "identity": gx.identity(),
    "set_to_zero": gx.set_to_zero(),
    "scale": gx.scale(-2.0),
    "scale_by_schedule": gx.scale_by_schedule(RATE),
    "scale_by_learning_rate": gx.scale_by_learning_rate(torch.tensor(0.25)),
    "add_decayed_weights": gx.add_decayed_weights(0.1, "w"),
    "trace": gx.trace(0.9, nesterov=True),
    "ema": gx.ema(0.9),
    "clip": gx.clip(0.5),
    "adaptive_grad_clip": gx.adaptive_grad_clip(0.1),
    "masked": gx.masked(gx.chain(gx.clip_by_global_norm(0.5), gx.adam(0.1)), ["w", "h"]),
    "partition": gx.partition({0: gx.adam(0.1), 1: gx.sgd(0.2, 0.5)}, {"w": 0, "b": 1, "h": 1}),
    "master_weights": gx.chain(gx.master_weights(), gx.adamw(0.01)),
    "track_ema": gx.chain(gx.sgd(0.1), gx.track_ema(0.9)),
    "scale_by_adam": gx.scale_by_adam(nesterov=True),
    "scale_by_lion": gx.scale_by_lion(mode="smooth"),
    "scale_by_rms": gx.scale_by_rms(initial_scale=0.1),
    "scale_by_stddev": gx.scale_by_stddev(),
    "scale_by_rss": gx.scale_by_rss(),
    "scale_by_trust_ratio": gx.scale_by_trust_ratio(trust_coefficient=0.1),
    "scale_by_factored_rms": gx.scale_by_factored_rms(min_dim_size_to_factor=2),
    "scale_by_param_block_rms": gx.scale_by_param_block_rms(),
    "scale_by_muon": gx.masked(gx.scale_by_muon(), "w"),
    "sgd": gx.sgd(0.1, momentum=0.9),
    "adam": gx.adam(0.1),
    "adamw": gx.adamw(RATE, mask="w"),
    "lion": gx.lion(0.1),
    "rmsprop": gx.rmsprop(0.1, momentum=0.5),
    "adagrad": gx.adagrad(0.1),
    "lamb": gx.lamb(0.1),
    "adafactor": gx.adafactor(0.1, 2, momentum=0.9, weight_decay_rate=0.01),
    "muon": gx.muon(0.1),
    "normuon": gx.normuon(0.1, "polar_express", layout="torch"),
    "soap": gx.soap(0.1, precondition_frequency=2, layout="torch"),
    "cautious": gx.chain(gx.trace(0.9), gx.cautious(), gx.scale_by_learning_rate(0.1)),
    "track_norms": gx.chain(gx.track_norms(), gx.adam(0.1)),
}
# The tests over these are sweeps, which `make test` leaves out.
LONG_TAIL = {
    "MultiSteps": gx.MultiSteps(gx.adamw(RATE), 2, should_skip_update_fn=gx.skip_not_finite),
    "apply_if_finite": gx.apply_if_finite(gx.adam(RATE), 1),
    "conditionally_mask": gx.conditionally_mask(gx.adam(0.1), _is_even),
    "conditionally_transform": gx.masked(gx.conditionally_transform(gx.trace(0.5), _is_even), "w"),
    "flatten": gx.flatten(gx.lamb(0.1)),
    "freeze": gx.freeze("b"),
    "selective_transform": gx.selective_transform(gx.adam(0.1), freeze_mask="b"),
    "multi_transform": gx.multi_transform({0: gx.sgd(0.1), 1: gx.lion(0.1)}, {"w": 0, "*": 1}),
    "named_chain": gx.named_chain(("clip", gx.clip(0.5)), ("adam", gx.adam(0.1))),
    "inject_hyperparams": gx.inject_hyperparams(gx.adamw)(RATE),
    "inject_hyperparams, rebuilt": gx.inject_hyperparams(_doubled)(RATE),
    "stateless": gx.stateless(_first),
    "stateless_with_tree_map": gx.stateless_with_tree_map(torch.sub),
    "with_extra_args_support": gx.with_extra_args_support(gx.sgd(0.1)),
    "add_noise": gx.add_noise(0.1, 0.5, key=1),
    "noisy_sgd": gx.noisy_sgd(0.1),
    "scale_by_lbfgs": gx.masked(gx.scale_by_lbfgs(2, False), ["w", "b"]),
    "muon_aol": gx.muon(0.1, "dion", preconditioning="aol", layout="torch", matrices="w"),
    "muon_spectral": gx.muon(0.1, preconditioning="spectral", adaptive=True),
    "declare": gx.declare(gx.leafwise(rows, ROWS, beta=0.9), {"beta": "[0, 1)"}, power=2),
    "partition_matrices": gx.partition_matrices(
        gx.matrixwise(_whiten, _LEFT, layout="torch", beta=0.9), gx.trace(0.5)
    ),
    "cautious decay": gx.add_decayed_weights(0.1, cautious=True),
    "loss spikes": gx.skip_spikes(loss_factor=1.3, warmup=1),
    "lbfgs": gx.lbfgs(1.0, 2, linesearch=None),
    "adabelief": gx.adabelief(0.1),
    "adadelta": gx.adadelta(0.1),
    "adamax": gx.adamax(0.1),
    "adamaxw": gx.adamaxw(0.1),
    "adan": gx.adan(0.1),
    "amsgrad": gx.amsgrad(0.1),
    "fromage": gx.fromage(0.1),
    "lars": gx.lars(0.1),
    "nadam": gx.nadam(0.1),
    "nadamw": gx.nadamw(0.1),
    "novograd": gx.novograd(0.1),
    "optimistic_adam": gx.optimistic_adam(0.1),
    "optimistic_adam_v2": gx.optimistic_adam_v2(0.1),
    "optimistic_gradient_descent": gx.optimistic_gradient_descent(0.1),
    "radam": gx.radam(0.1),
    "rprop": gx.rprop(0.1),
    "sign_sgd": gx.sign_sgd(0.1),
    "signum": gx.signum(0.1),
    "sm3": gx.sm3(0.1),
    "yogi": gx.yogi(0.1),
    "clip_by_block_rms": gx.clip_by_block_rms(0.1),
    "ademamix": gx.contrib.ademamix(0.1),
    "adopt": gx.contrib.adopt(0.1),
    "normalize": gx.contrib.normalize(),
    "prodigy": gx.contrib.prodigy(estim_lr0=0.1),
    "schedule_free": gx.contrib.schedule_free(gx.sgd(RATE), RATE),
    "schedule_free_adamw": gx.contrib.schedule_free_adamw(0.1, 2),
    "schedule_free_sgd": gx.contrib.schedule_free_sgd(0.1),
    "sam": gx.contrib.sam(gx.adam(0.1), gx.sgd(0.1, 0.5)),
    "polyak_sgd": gx.polyak_sgd(),
    "apply_every": gx.apply_every(3),
    "centralize": gx.centralize(),
    "keep_params_nonnegative": gx.keep_params_nonnegative(),
    "normalize_by_update_norm": gx.normalize_by_update_norm(),
    "scale_by_distance_over_gradients": gx.scale_by_distance_over_gradients(0.1),
    "scale_by_param_block_norm": gx.scale_by_param_block_norm(),
    "zero_nans": gx.zero_nans(),
    "snapshot": gx.snapshot("size", gx.tree.norm),
    "monitor": gx.monitor({"size": gx.measure_with_ema(gx.tree.norm, 0.5)}),
    "reduce_on_plateau": gx.contrib.reduce_on_plateau(0.5, 1),
}
# Each is a stage of one of those.
PARTS = {"measure_with_ema"} | {
    f"scale_by_{name}"
    for name in (
        *("adadelta", "adamax", "adan", "ademamix", "adopt", "amsgrad", "belief", "novograd"),
        *("optimistic_gradient", "polyak", "radam", "rprop", "sign", "sm3", "yogi"),
    )
}
# It rounds at random, and so not to float32. test_storage.py holds it to the contract.
NARROW = {"store_moments"}
# They need a loss, and refuse vmap, ranks and one graph. test_lbfgs.py holds them to the rest.
LINE_SEARCHES = {"scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"}
# Their trees have another form. test_wrappers.py holds them to the contract.
ADAPTERS = {"lookahead", "differentially_private_aggregate", "dpsgd"}
CATALOGUE = MAIN | LONG_TAIL


def case(name, *more):
    return pytest.param(name, *more, marks=[pytest.mark.sweep] * (name in LONG_TAIL))
