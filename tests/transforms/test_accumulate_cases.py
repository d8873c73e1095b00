"""Accumulation."""

import io
import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, feed, t

pytestmark = pytest.mark.usefixtures("backend")
NAN = math.nan


def values(tx, grads, extras=None):
    updates, state = feed(tx, [g if g is None else t(g) for g in grads], t(0), extras)
    return [update.item() for update in updates], gx.report(state)


def test_windows_with_clipping_equal_big_batches():
    micro, tail = torch.randn(3, 4, 50), gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.1))
    updates, state = feed(gx.chain(gx.accumulate(4), tail), list(micro.flatten(0, 1)))
    expected, big = feed(tail, list(micro.double().mean(1)))
    assert_close(updates[3::4], expected, rtol=1e-5, atol=1e-7)
    assert gx.report(state).grad_norm == pytest.approx(gx.report(big).grad_norm, rel=1e-6)


@pytest.mark.parametrize(("keyword", "mean"), [("weight", 7), ("count", 3)])
@pytest.mark.parametrize("number", [int, torch.tensor])
def test_weights_and_counts(keyword, mean, number):
    extras = [{keyword: number(1)}, {keyword: number(3)}]
    assert values(gx.accumulate(2), [4, 8], extras)[0] == [0, mean]


def test_count_divides_without_a_window():
    assert values(gx.identity(), [8], [{"count": 4}])[0] == [2]


def test_flush_closes_a_short_window_and_starts_a_new_one():
    extras = [{}] * 5 + [{"flush": True}] + [{}] * 4
    updates, _ = values(gx.accumulate(4), [1, 1, 1, 1, 2, 4, 5, 5, 5, 5], extras)
    assert updates == [0, 0, 0, 1, 0, 3, 0, 0, 0, 5]


def test_only_flush_closes_an_endless_window():
    extras = [{}, {}, {"flush": True, "weight": 0}]
    assert values(gx.accumulate(None), [2, 4, None], extras)[0] == [0, 0, 3]


def test_a_bad_window_is_one_skip_and_leaves_nothing_behind():
    tx = gx.chain(gx.scale_loss(8.0), gx.accumulate(2), gx.unscale(), gx.check_finite())
    updates, report = values(tx, [NAN, 8 * 1, 4 * 2, 4 * 4])
    assert (updates, report.skipped, report.loss_scale) == ([0, 0, 0, 3], 1, 4)


def test_a_check_before_the_window_drops_one_micro_batch():
    tx = gx.chain(gx.scale_loss(8.0), gx.unscale(), gx.check_finite(), gx.accumulate(3))
    updates, report = values(tx, [8 * 2, 8 * 4, NAN])
    assert (updates[-1], report.applied, report.skipped, report.loss_scale) == (3, True, 1, 4)
    assert values(tx, [NAN] * 3)[1].reason == "nonfinite"


def test_a_call_with_no_items_contributes_nothing():
    tx = gx.chain(
        gx.scale_loss(1.0, growth_interval=1), gx.accumulate(2), gx.unscale(), gx.check_finite()
    )
    assert values(tx, [NAN, 5], [{"count": 0}, {}])[0] == [0, 5]
    updates, report = values(gx.chain(tx, gx.adamw(1.0)), [NAN, NAN], [{"weight": 0}] * 2)
    assert (updates, report.reason, report.loss_scale) == ([0, 0], "empty", 1)
    assert (report.step, report.skipped, report.grad_norm) == (0, 0, None)


@pytest.mark.many_steps
def test_a_long_bfloat16_window_does_not_round():
    grads = [t(1, dtype=torch.bfloat16)] * 256 + [t(2, dtype=torch.bfloat16)] * 256
    assert feed(gx.accumulate(512), grads)[0][-1].item() == 1.5


def test_resuming_in_mid_window_is_exact():
    tx, grads = gx.chain(gx.accumulate(4), gx.adam(0.1)), list(torch.randn(8, 33))
    expected, _ = feed(tx, grads)
    file = io.BytesIO()
    torch.save(gx.state_dict(feed(tx, grads[:2])[1]), file)
    state = gx.load_state_dict(
        tx.init(grads[0]), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    )
    for grad, update in zip(grads[2:], expected[2:], strict=True):
        found, state = tx.update(grad, state)
        assert_same_bits(found, update)
