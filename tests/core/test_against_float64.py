"""Random valid chains, trees and calls against the plain model."""

import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import gradtx as gx
from tests.checks import DTYPES, assert_close
from tests.core.model import Model, is_valid
from tests.properties import quick

STAGES = ("scale", "accumulate", "reduce", "unscale", "check", "clip", "adam")
ORDERS = [order for n in range(1, 8) for order in itertools.permutations(STAGES, n)]
VALID = [order for order in ORDERS if is_valid(order)]
SHAPES = st.sampled_from([(), (0,), (1,), (9,), (3, 5), (2, 3, 2, 2), (1030,)])


def build(order, every=2, max_norm=1.0, ord=2, bucket_bytes=64):
    stages = {
        "scale": lambda: gx.scale_loss(16.0, growth_interval=2, min_scale=1.0, max_scale=64.0),
        "accumulate": lambda: gx.accumulate(every),
        "reduce": lambda: gx.shard_reduce(bucket_bytes=bucket_bytes),
        "unscale": gx.unscale,
        "check": gx.check_finite,
        "clip": lambda: gx.clip_by_global_norm(max_norm, ord=ord),
        "adam": lambda: gx.adamw(0.1, eps=1e-2, weight_decay=0.5),
    }
    return gx.chain(*(stages[name]() for name in order))


def test_exactly_the_valid_orders_are_accepted():
    from gradtx.core.order import check_order

    stages = {name: build([name])._stages for name in STAGES}
    for order in ORDERS:
        chain = [stage for name in order for stage in stages[name]]
        if is_valid(order):
            check_order(chain)
        else:
            with pytest.raises(ValueError, match="A right order is"):
                check_order(chain)


def flat(leaves):
    return torch.cat([leaf.double().flatten() for leaf in leaves])


class Training(RuleBasedStateMachine):
    @initialize(
        order=st.sampled_from([o for o in VALID if len(o) > 5]) | st.sampled_from(VALID),
        leaves=st.lists(st.tuples(SHAPES, st.sampled_from(DTYPES), st.booleans()), max_size=3),
        every=st.sampled_from([2, 1, 3, None]),
        max_norm=st.sampled_from([1.0, 30.0, math.inf]),
        ord=st.sampled_from([2, 1, 3, math.inf]),
        bucket_bytes=st.sampled_from([4, 100, 10**6]),
    )
    def start(self, order, leaves, bucket_bytes, **settings):
        torch.manual_seed(0)
        self.order, self.settings, self.params, self.names = order, settings, {}, []
        for i, (shape, dtype, tied) in enumerate([((4,), torch.float32, False), *leaves]):
            self.names.append([f"w{i}", f"w{i}_tied"][: 1 + tied])
            self.params |= dict.fromkeys(self.names[-1], torch.randn(shape).to(dtype))
        self.tx = build(order, bucket_bytes=bucket_bytes, **settings)
        self.state = self.tx.init(self.params)
        self.model = Model(order, flat(self.weights()), **settings)

    def weights(self):
        return [self.params[names[0]] for names in self.names]

    @rule(
        fault=st.sampled_from([None, None, None, math.nan, math.inf]),
        n=st.sampled_from([None, 0, 1, 4]),
        keyword=st.sampled_from(["weight", "count"]),
        flush=st.sampled_from([False, False, True]),
        donate=st.booleans(),
        missing=st.booleans(),
    )
    def call(self, fault, n, keyword, flush, donate, missing):
        model = self.model
        grads = {
            k: (torch.randn(p.shape) * model.scale).to(p.dtype) for k, p in self.params.items()
        }
        # Without a check, a fault would only fill both sides with NaN.
        if fault is not None and ("check" in self.order or n == 0):
            grads["w0"][2] = fault
        last = self.names[-1][-1]
        grads[last] = grads[last] * 0 if missing and last != "w0" else grads[last]
        g = flat(sum(grads[name].double() for name in names) for names in self.names)
        if missing and last != "w0":
            grads[last] = None
        extra = {} if n is None else {keyword: n}
        self.params, self.state = self.tx.step(
            grads, self.state, self.params, donate=donate, flush=flush, **extra
        )
        reason = model.call(g / (extra.get("count") or 1), 1 if n is None else n, flush)

        report = gx.report(self.state)
        found = report.reason, report.step, report.skipped, report.skipped_in_a_row
        assert found == (reason, model.step, model.skipped, model.streak)
        assert report.loss_scale == (model.scale if "scale" in self.order else None)
        assert report.grad_norm == (model.norm and pytest.approx(model.norm, rel=2e-5, nan_ok=True))
        expected = model.params.split([weight.numel() for weight in self.weights()])
        for names, weight, values in zip(self.names, self.weights(), expected, strict=True):
            assert all(self.params[name] is weight for name in names) or not weight.numel()
            assert_close(weight.flatten().double(), values, torch.finfo(weight.dtype).eps, 2e-5)
        model.params = flat(self.weights())  # Both go on from the rounded parameters.

    @rule(bucket_bytes=st.sampled_from([4, 10**6]))
    def save_and_load(self, bucket_bytes):
        self.tx = build(self.order, bucket_bytes=bucket_bytes, **self.settings)
        self.state = gx.load_state_dict(self.tx.init(self.params), gx.state_dict(self.state))


def test_random_runs(backend):
    examples = {"torch": 60, "numba": 12, "triton": 8}[backend]
    run_state_machine_as_test(Training, settings=quick(examples, stateful_step_count=12))
