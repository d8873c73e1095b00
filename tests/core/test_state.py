"""Donation, immutability, hyperparameters and users' transforms."""

import copy
import gc
import math
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.runtime.executors.torch_pass import TorchPass
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t
from tests.transforms.catalogue import running_sum

TX = gx.chain(gx.accumulate(2), gx.check_finite(), gx.adamw(0.1))


def addresses(state):
    return [leaf.data_ptr() for leaf in pytree.tree_leaves(state) if leaf.shape == (64,)]


@pytest.mark.parametrize(
    "tx", [TX, gx.chain(TX, gx.GradientTransformation(lambda p: (), lambda u, s, p: (u, s)))]
)
def test_donation_writes_in_place_and_bumps_versions(backend, tx):
    model = torch.nn.Linear(8, 8, bias=False)
    params, grads = gx.params(model), {"weight": torch.ones(8, 8)}
    state, before = tx.init(params), model.weight.detach().clone()
    places, loss = addresses(state), model(torch.ones(8, requires_grad=True)).sum()
    for _ in range(2):
        params, state = tx.step(grads, state, params, donate=True)
    assert addresses(state) == places and len(places) == 3
    assert (model.weight < before).all() and (grads["weight"] == 1).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("tx", [TX, gx.sgd(0.1)])
def test_a_donated_state_and_its_sharers_are_refused(tx):
    first = tx.init(t(1))
    sharers = [
        first,
        gx.set_hyperparams(first, learning_rate=0.2),
        pytree.tree_map(lambda x: x, first),
    ]
    if tx is TX:
        sharers.append(tx.step(t(1), first, t(1))[1])  # A held call passes the moments on.
    strangers = [copy.deepcopy(first), tx.step(t(1), first, t(1), flush=True)[1]]
    saved, numbers = gx.state_dict(first), gx.metrics(first)
    tx.step(t(1), first, t(1), donate=True, flush=True)
    for state in sharers:
        for use in (gx.report, gx.state_dict, lambda s: tx.step(t(1), s, t(1))):
            with pytest.raises(RuntimeError, match="donate=True"):
                use(state)
    assert_same_bits(saved, gx.state_dict(strangers[0]))
    assert (numbers["step"], gx.report(strangers[1]).step) == (0, 1)


def test_a_state_that_an_interrupt_left_half_donated_is_refused(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    params, real, calls = {"a": t(1), "b": t(1).double()}, TorchPass.__call__, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*args)

    tx = gx.adam(0.1)
    state = tx.init(params)
    monkeypatch.setattr(TorchPass, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tx.step(copy_of(params), state, params, donate=True)
    assert params["a"] < 1 == params["b"]
    with pytest.raises(RuntimeError, match="used up"):
        tx.step(copy_of(params), state, params)
    with pytest.raises(RuntimeError, match="in the middle of its writes"):
        gx.latest(state)


def test_a_failing_user_transform_loses_nothing():
    tx = gx.chain(
        gx.accumulate(1),
        gx.adam(0.1),
        gx.GradientTransformation(lambda p: (), lambda u, s, p: (u[:1], s)),
    )
    state = tx.init(t(1, 2))
    before = copy_of(state)
    with pytest.raises(ValueError, match="update '' has the shape"):
        tx.step(t(1, 2), state, t(1, 2), donate=True)
    assert_same_bits(state, before)
    assert gx.report(state).step == 0


def test_unsafe_donations_are_refused():
    tx, a, b = gx.sgd(0.1), t(1, 2), t(3, 4)
    state = tx.init([a, b])
    for grads, params, message in [
        ([b, t(1, 1)], [a, b], "shares memory with the gradient"),
        ([t(1, 1), t(1, 1)], [a, a], "shares memory with the parameter"),
        ([t(1, 1), t(1, 1)], [a, t(1).expand(2)], "expanded"),
        ([t(1, 1).requires_grad_(), t(1, 1)], [a, b], "differentiating"),
    ]:
        with pytest.raises(ValueError, match=message):
            tx.step(grads, state, params, donate=True)
    assert (a.tolist(), b.tolist()) == ([1, 2], [3, 4])


def test_donation_under_inference_mode():
    with torch.inference_mode():
        param = t(1)
        state = TX.init(param)
        TX.step(t(1), state, param, donate=True, flush=True)
        assert param < 1
        with pytest.raises(RuntimeError, match="donate"):
            gx.report(state)


def test_a_state_is_immutable_and_keeps_no_graph():
    param = torch.nn.Parameter(t(1))
    new, state = TX.step(t(1), TX.init(param), param, flush=True)
    applied = gx.apply_updates(param, t(1))
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves((new, applied, state)))
    with pytest.raises(AttributeError):
        state._position = 1


def test_ten_thousand_steps_leave_memory_flat():
    psutil = pytest.importorskip("psutil")
    tx, param = (
        gx.chain(gx.scale_loss(), gx.accumulate(2), gx.unscale(), gx.check_finite(), gx.adamw(0.1)),
        torch.ones(999),
    )
    state, marks = tx.init(param), []
    for steps in (2_000, 10_000):
        for _ in range(steps):
            param, state = tx.step(torch.randn(999), state, param, donate=True)
        gc.collect()
        marks.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    assert marks[1][0] - marks[0][0] < 1000  # One object a step would be ten times that.
    assert marks[1][1] - marks[0][1] < 8 << 20  # One gradient a step would be 40 MB.


def test_set_hyperparams():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1))
    old = tx.init(t(0))
    new = gx.set_hyperparams(old, learning_rate=0.5, max_norm=torch.tensor(2.0))
    loaded = gx.load_state_dict(old, gx.state_dict(new))
    assert [tx.update(t(9), s)[0].item() for s in (old, new, loaded)] == pytest.approx(
        [-0.1, -1, -1]
    )
    assert gx.report(loaded).learning_rate == 0.5
    both = gx.chain(gx.sgd(0.1), gx.sgd(0.2), gx.scale(gx.constant_schedule(1.0))).init(t(0))
    for values, message in [
        ({"learning_rate": 1.0}, "ambiguous"),
        ({"step_size": 1.0}, "schedule"),
        ({"lr": 1.0}, "no hyperparameter 'lr'"),
        ({"scale_by_learning_rate_1.learning_rate": math.nan}, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            gx.set_hyperparams(both, **values)


def test_the_calling_chains_values_hold_unless_the_state_overrides_them():
    rate = torch.tensor(0.5)
    tx, state = gx.sgd(rate), gx.sgd(0.1).init(t(0))
    rate.fill_(0.25)
    assert tx.update(t(1), state)[0].item() == -0.25


def test_a_users_transform_sees_whole_trees_and_its_keywords():
    seen = {}

    def probe():
        def update(updates, state, params, *, note, weight=None):
            seen.update(updates=updates, params=params, note=note, weight=weight)
            return updates, state

        return gx.GradientTransformation(lambda params: seen.update(init=params), update)

    weight = t(1, dtype=torch.float16)
    params = {"a": weight, "b": weight, "frozen": t(1), "unused": t(1)}
    tx = gx.chain(gx.unscale(2.0), probe(), probe())
    state = tx.init(params, frozen="frozen")
    tx.step(
        {"a": weight, "b": 2 * weight, "frozen": t(1), "unused": None},
        state,
        params,
        note="x",
        weight=2,
    )
    assert_same_bits(seen["updates"], {"a": t(1.5), "b": None, "frozen": None, "unused": t(0)})
    assert_same_bits(seen["params"], seen["init"])
    assert (seen["note"], seen["weight"]) == ("x", 2)
    assert "probe_1" in repr(state)


def test_a_users_state_is_discarded_on_a_skip_even_before_the_check():
    updates, _ = feed(gx.chain(running_sum(), gx.check_finite()), [t(1), t(math.nan), t(2)])
    assert [update.item() for update in updates] == [1, 0, 3]


def test_a_users_transform_can_wrap_a_built_in_one():
    inner = gx.adam(0.1)
    wrapped, grads = gx.GradientTransformation(inner.init, inner.update), list(torch.randn(3, 4))
    assert_same_bits(feed(wrapped, grads)[0], feed(inner, grads)[0])
    with pytest.raises(ValueError, match="outer chain"):
        gx.GradientTransformation(TX.init, TX.update).init(t(1))


def test_a_users_state_must_be_tensors_of_fixed_structure():
    with pytest.raises(TypeError, match="holds a int at 'count'"):
        gx.GradientTransformation(lambda p: {"count": 0}, lambda u, s, p: (u, s)).init(t(1))
    with pytest.raises(ValueError, match="changed its structure or shape at 'x'"):
        feed(gx.GradientTransformation(lambda p: {}, lambda u, s, p: (u, {"x": u})), [t(1)])


@pytest.mark.many_steps
def test_master_weights_follow_float32_and_notice_a_new_value(backend):
    tx, wide, half = gx.adamw(1e-4), torch.ones(4), torch.ones(4, dtype=torch.bfloat16)
    mastered = gx.chain(tx, gx.master_weights())
    states = [tx.init(wide), mastered.init(half)]
    for grad in torch.rand(40, 4):
        wide, states[0] = tx.step(grad, states[0], wide)
        half, states[1] = mastered.step(grad, states[1], half)
    assert_same_bits(gx.state_dict(states[1])["master_weights/params/"], wide)
    assert_same_bits(half, wide.bfloat16())
    assert_close(
        mastered.step(grad, states[1], 5 * torch.ones_like(half))[0], torch.full((4,), 5.0)
    )


def test_the_average_follows_applied_steps_only():
    tx = gx.chain(gx.track_ema(0.5), gx.accumulate(2), gx.check_finite(), gx.sgd(1.0))
    params = {"w": t(8, dtype=torch.bfloat16), "n": torch.tensor(1)}
    state = tx.init(params)
    for grad in (4, 4, math.nan, 1, 2, 2, 9):
        params, state = tx.step({"w": t(grad)}, state, params)
    assert_same_bits(gx.ema_params(state), {"w": t(((8 + 4) / 2 + 2) / 2), "n": None})


def test_spikes_are_skipped_but_cannot_lock_training_out():
    tx = gx.chain(
        gx.scale_loss(1.0), gx.unscale(), gx.check_finite(), gx.skip_spikes(warmup=3, patience=2)
    )
    sizes = [1, 1, 1, 50, 1, 50, 50, 50, 50, 1000]
    updates, state = feed(tx, [t(size) for size in sizes])
    assert [update.item() for update in updates] == [1, 1, 1, 0, 1, 0, 0, 50, 50, 0]
    report = gx.report(state)
    assert (report.reason, report.skipped, report.loss_scale, report.offenders) == (
        "spike",
        4,
        1,
        (),
    )


@pytest.mark.parametrize("donate", [False, True])
def test_a_users_results_may_be_the_parameters(donate):
    def swap(updates, state, params):
        return {"a": params["b"], "b": params["a"]}, {"previous": params["a"]}

    tx = gx.GradientTransformation(lambda p: {"previous": t(0)}, swap)
    params = {"a": t(1), "b": t(10)}
    params, state = tx.step(copy_of(params), tx.init(params), params, donate=donate)
    assert_close(params, {"a": t(11), "b": t(11)})
    assert [v.item() for k, v in gx.state_dict(state).items() if k.endswith("previous")] == [1]


def test_a_users_state_is_never_narrowed():
    def adding(init):
        return gx.GradientTransformation(init, lambda u, s, p: (s + u * u, s + u * u))

    assert feed(adding(torch.zeros_like), [t(2**-14, dtype=torch.float16)] * 2)[0][1] == 2**-27
    with pytest.raises(ValueError, match="dtypes"):
        feed(adding(lambda p: torch.tensor([0])), [t(0.5)])


def test_whole_leaf_rules_notice_a_new_value_behind_master_weights():
    tx, one = gx.chain(gx.lamb(0.1), gx.master_weights()), t(1, dtype=torch.bfloat16)
    assert tx.step(one, tx.init(one), 100 * one)[0].item() == 90


def test_a_held_call_reports_its_norm_without_a_given_scale():
    tx = gx.chain(gx.check_finite(), gx.accumulate(2), gx.unscale(8.0))
    assert gx.report(feed(tx, [t(8)])[1]).grad_norm == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_init_leaves_the_garbage_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        gx.sgd(0.1).init(t(1))
        with pytest.raises(TypeError, match=r"gx\.params"):
            gx.sgd(0.1).init(torch.nn.Linear(1, 1).parameters())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
