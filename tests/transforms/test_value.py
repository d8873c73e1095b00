"""`value=`, and optax's other optional keywords."""

import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, feed, t


@pytest.mark.parametrize("compiled", [False, True])
def test_optional_keywords_are_ignored_where_no_stage_takes_them(compiled, fresh_compiler):
    tx, w, g = gx.adam(0.1), t(1, 2), t(3, -4)
    expected = tx.step(g, tx.init(w), w)

    def step(state, w, loss):
        return tx.step(g, state, w, donate=True, value=loss, grad=g, value_fn=lambda w: w.sum())

    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    assert_same_bits(step(tx.init(w), w, torch.ones((), requires_grad=True)), expected)
    with pytest.raises(TypeError, match="no stage takes loss="):
        tx.step(g, tx.init(w), w, loss=1.0)


POLYAK = gx.polyak_sgd(100.0)


def polyak(g, value):
    return -value * g / g.square().sum()


@pytest.mark.parametrize("keyword", ["weight", "count"])
def test_a_window_takes_the_weighted_mean_of_what_it_accepts(keyword, backend):
    tx = gx.chain(gx.check_finite(), gx.accumulate(4), POLYAK)
    calls = [
        (t(1, 2), 5.0, 1),
        (t(math.nan, 0), 9.0, 2),
        (t(0, 0), math.nan, 0),
        (t(5, -2), 1.0, 3),
    ]
    times = [n if keyword == "count" else 1 for *_, n in calls]
    grads = [g * n for (g, *_), n in zip(calls, times, strict=True)]
    extras = [{keyword: c[2], "value": c[1] * n} for c, n in zip(calls, times, strict=True)]
    updates, _ = feed(tx, grads * 2, extras=extras * 2)
    assert_close([updates[3], updates[7]], [polyak(t(4, -1), 2.0)] * 2)


def test_a_window_resumes_with_its_losses_and_others_keep_their_entries():
    tx, w = gx.chain(gx.accumulate(2), POLYAK), t(0)
    saved = gx.state_dict(tx.update(t(1), tx.init(w), value=3.0)[1])
    assert_close(tx.update(t(3), gx.load_state_dict(tx.init(w), saved), value=5.0)[0], t(-2))
    assert "accumulate/value" not in gx.state_dict(gx.accumulate(2).init(w))


def test_a_loss_with_its_graph_can_go_into_a_donated_step():
    w = t(2).requires_grad_()
    loss = w.square().sum()
    POLYAK.step(torch.autograd.grad(loss, w)[0], POLYAK.init(w), w, donate=True, value=loss)
    assert w.item() == 1


def test_the_value_is_batched_and_differentiated():
    def update(value):
        return POLYAK.update(t(2), POLYAK.init(t(0)), value=value)[0].sum()

    assert_close(torch.func.vmap(update)(t(1, 4)), t(-0.5, -2))
    assert_close(torch.func.grad(update)(torch.tensor(3.0)), torch.tensor(-0.5))


def test_a_new_value_does_not_recompile(fresh_compiler):
    update, state = (
        torch.compile(POLYAK.update, fullgraph=True, backend="aot_eager"),
        POLYAK.init(t(0)),
    )
    for i, value in enumerate([1.0, 2.0, 3.0, 4.0]):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            assert_close(update(t(2), state, value=value)[0], t(-value / 2))


def test_a_missing_or_misshapen_value_is_refused():
    with pytest.raises(TypeError, match="scale_by_polyak needs the loss: pass value="):
        feed(POLYAK, [t(1)])
    with pytest.raises(TypeError, match="value must be a number or a 0-d tensor"):
        feed(POLYAK, [t(1)], extras=[{"value": t(1, 2)}])


def test_plateaus_as_torch_finds_them_and_the_reported_rate():
    w, twin = t(0).requires_grad_(), torch.optim.SGD([t(0).requires_grad_()], 0.5)
    # torch cuts once its patience has been exceeded, and optax once it has been reached.
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(twin, factor=0.5, patience=1, cooldown=2)
    ours = gx.Optimizer(
        [w], gx.chain(gx.sgd(0.5), gx.contrib.reduce_on_plateau(0.5, 2, cooldown=2))
    )
    for loss in (5, 4, 4, 4, 4, 4, 3, 3.5, 3, 3, 3, 3, 3):
        before, w.grad = w.item(), t(1)
        ours.step(lambda loss=loss: torch.tensor(loss))
        plateau.step(loss)
        assert before - w.item() == gx.report(ours).learning_rate == twin.param_groups[0]["lr"]
    assert gx.report(ours).learning_rate == 0.5 / 8


def test_the_reported_rate_leaves_out_the_factor_of_other_leaves():
    cut, tree = gx.chain(gx.sgd(1.0), gx.contrib.reduce_on_plateau(0.5, 1)), {"a": t(1), "b": t(1)}
    for parts, rate in (([cut, gx.sgd(1.0)], 0.5), ([gx.sgd(1.0), cut], 1.0)):
        tx = gx.partition(dict(enumerate(parts)), {"a": 0, "b": 1})
        assert gx.report(feed(tx, [tree] * 2, extras=[{"value": 1.0}] * 2)[1]).learning_rate == rate
