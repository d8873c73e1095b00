"""The loss scale and skipping."""

import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, feed, t

pytestmark = pytest.mark.usefixtures("backend")
NAN, INF = math.nan, math.inf


def scaling(*args, **options):
    return gx.chain(gx.scale_loss(*args, **options), gx.unscale(), gx.check_finite())


def scales(tx, grads):
    state, seen = tx.init(t(0)), []
    for grad in grads:
        _, state = tx.update(t(grad), state)
        seen.append(gx.report(state).loss_scale)
    return seen


@pytest.mark.many_steps
def test_the_scale_stops_at_its_floor_and_recovers():
    tx = scaling()
    _, state = feed(tx, [t(NAN)] * 200)
    report = gx.report(state)
    assert (report.loss_scale, report.stuck, report.skipped_in_a_row) == (2**-14, True, 200)
    assert "stuck" in str(report)
    update, state = tx.update(gx.scaled(t(1), state), state)
    assert update.tolist() == [1]
    assert not gx.report(state).stuck


@pytest.mark.many_steps
def test_the_scale_stops_at_its_ceiling():
    assert gx.report(feed(scaling(growth_interval=1), [t(0)] * 200)[1]).loss_scale == 2**24


def test_hysteresis_counts_overflows_in_a_row():
    tx = scaling(64.0, hysteresis=2, growth_interval=2)
    assert scales(tx, [INF, 1, INF, INF, INF, 1, 1]) == [64, 64, 64, 32, 16, 16, 32]


def test_a_static_scale_stays():
    assert scales(scaling(8.0, dynamic=False, growth_interval=1), [INF, 1]) == [8, 8]


def test_a_scale_above_the_ceiling_only_falls():
    assert scales(scaling(2.0**30, growth_interval=1), [1, INF]) == [2**30, 2**29]


def test_unscaling_does_not_underflow_float16():
    (update,), _ = feed(scaling(), [t(2**-10, dtype=torch.float16)])
    assert_same_bits(update, t(2**-26))


def test_the_step_on_which_the_scale_grows_uses_the_old_one():
    updates, _ = feed(scaling(4.0, growth_interval=1), [t(4), t(8)])
    assert [update.item() for update in updates] == [1, 1]


def test_a_check_before_unscale_reports_the_true_norm():
    tx = gx.chain(gx.scale_loss(8.0), gx.check_finite(), gx.unscale(), gx.clip_by_global_norm(1.0))
    (update,), state = feed(tx, [t(24, 32)])
    assert gx.report(state).grad_norm == 5
    assert_close(update, t(0.6, 0.8))


def test_schedules_count_applied_updates():
    rates = t(0.1, 0.2, 0.3)
    updates, _ = feed(gx.chain(gx.check_finite(), gx.sgd(lambda n: rates[n])), [t(INF), t(1), t(1)])
    assert_close(torch.cat(updates), t(0, -0.1, -0.2))


@pytest.mark.parametrize("donate", [False, True])
def test_a_skip_does_not_decay_weights(donate):
    tx, param = gx.chain(gx.check_finite(), gx.adamw(0.1, weight_decay=1.0)), t(1)
    state = tx.step(t(2), tx.init(param), param)[1]
    before = gx.state_dict(state)
    param, state = tx.step(t(NAN), state, param, donate=donate)
    assert param.tolist() == [1]
    for key in ("scale_by_adam/mu/", "scale_by_adam/nu/", "scale_by_adam/count"):
        assert_same_bits(gx.state_dict(state)[key], before[key])


def test_the_report_names_the_leaf_without_a_scale():
    grads = {"a": t(1, dtype=torch.bfloat16), "b": t(INF, NAN, dtype=torch.bfloat16)}
    report = gx.report(feed(gx.check_finite(), [grads] * 5)[1])
    assert [(o.path, o.nans, o.infs) for o in report.offenders] == [("b", 1, 1)]
    assert (report.skipped_in_a_row, report.loss_scale, report.stuck) == (5, None, False)


def test_adam_on_a_small_float16_gradient():
    (update,), _ = feed(gx.adam(1e-3), [t(0, 2**-13, dtype=torch.float16)])
    assert_close(update, t(0, -9.99918e-4))


def test_a_clip_before_the_check_does_not_spread_the_blame():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.check_finite())
    (updates,), state = feed(tx, [{"a": t(1), "b": t(NAN)}])
    assert [offender.path for offender in gx.report(state).offenders] == ["b"]
    assert_close(updates, {"a": t(0), "b": t(0)})


def test_a_multiplier_that_is_not_finite_is_caught():
    (update,), state = feed(gx.chain(gx.unscale(5e-324), gx.check_finite()), [t(1)])
    assert (update.item(), gx.report(state).reason) == (0, "nonfinite")


@pytest.mark.many_steps
def test_float16_autocast_follows_grad_scaler():
    def model():
        torch.manual_seed(1)
        return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))

    theirs, ours, device = model(), model(), torch.empty(0).device.type

    def loss_fn(params, x):
        with torch.autocast(device, torch.float16):
            out = theirs(x) if params is None else torch.func.functional_call(ours, params, x)
        return (out.float() - x.sum(1, keepdim=True)).square().mean()

    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-2, weight_decay=0.1)
    scaler = torch.amp.GradScaler(device, 2.0**19, growth_interval=3)
    tx = gx.chain(scaling(2.0**19, growth_interval=3), gx.clip_by_global_norm(1.0))
    tx, params = gx.chain(tx, gx.adamw(1e-2, weight_decay=0.1)), gx.params(ours)
    state = tx.init(params)
    for x in torch.randn(30, 8, 6):
        optimizer.zero_grad()
        scaler.scale(loss_fn(None, x)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        grads, _ = gx.grad_and_value(loss_fn, state)(params, x)
        params, state = tx.step(grads, state, params, donate=True)
        assert gx.report(state).loss_scale == scaler.get_scale()
    assert 5 < gx.report(state).skipped < 20
    assert_close(params, gx.params(theirs), rtol=1e-4, atol=1e-5)
