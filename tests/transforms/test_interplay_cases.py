"""Faults where stages meet each other, huge values, or weights that were set from outside."""

import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t


def test_a_masked_clip_does_not_change_the_reported_norm():
    tx = gx.chain(gx.masked(gx.clip_by_global_norm(1.0), "a"), gx.clip_by_global_norm(1.0))
    (updates,), state = feed(tx, [{"a": t(300), "b": t(4)}])
    assert gx.report(state).grad_norm == pytest.approx(math.hypot(300, 4))
    assert_close(updates, {"a": t(1 / 17**0.5), "b": t(4 / 17**0.5)})


def test_a_later_clips_order_does_not_reach_skip_spikes():
    grads = [torch.ones(100), torch.ones(100), 50 * torch.eye(100)[0]]
    tx = gx.chain(gx.skip_spikes(warmup=2), gx.clip_by_global_norm(1.0, ord=math.inf))
    report = gx.report(feed(tx, grads)[1])
    assert (report.applied, report.grad_norm) == (True, 50)


@pytest.mark.parametrize("huge", [1e20, 3e38])
@pytest.mark.parametrize(
    "optimizer",
    [
        gx.adam(0.1),
        gx.rmsprop(0.1),
        gx.rmsprop(0.1, centered=True),
        gx.adagrad(0.1),
        gx.adafactor(0.1, 2),
        gx.lamb(0.1),
        gx.chain(gx.trace(0.9), gx.clip_by_global_norm(1.0), gx.sgd(0.1)),
    ],
    ids=lambda tx: tx._stages[0].factory,
)
def test_a_huge_gradient_leaves_the_state_finite(optimizer, huge, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx, w = gx.chain(gx.check_finite(), optimizer), torch.ones(2, 2)
    state = tx.init(w)
    for size in (huge, huge, 1, 1, 1):
        w, state = tx.step(torch.full((2, 2), float(size)), state, w)
    moments = [v for k, v in gx.state_dict(state).items() if not k.startswith("report/")]
    assert all(moment.isfinite().all() for moment in moments)
    assert gx.report(state).step == 5 and ((w < 0.99) & (w > -9)).all()


def test_adam_after_a_huge_gradient_follows_float64(backend):
    tx, ends = gx.chain(gx.check_finite(), gx.adam(0.1)), []
    for dtype in (torch.float32, torch.float64):
        grads = [t(size, dtype=dtype) for size in (1e20, 1, 1, 1, 1, 1)]
        ends.append(torch.cat(feed(tx, grads)[0]))
    assert_close(*ends, rtol=1e-5)


def test_without_a_check_an_inf_is_not_hidden():
    assert feed(gx.adam(0.1), [t(math.inf)])[0][0].isnan()


@pytest.mark.parametrize("tail", [gx.clip_by_global_norm(1.0), gx.identity()])
def test_a_window_that_overflows_after_its_check_is_skipped(backend, tail):
    tx, w = gx.chain(gx.check_finite(), gx.accumulate(2), tail, gx.sgd(0.1)), t(1)
    state = tx.init(w)
    for _ in range(2):
        w, state = tx.step(t(3e38), state, w)
    assert (w.item(), gx.report(state).reason) == (1, "nonfinite")
    for _ in range(2):
        w, state = tx.step(t(1), state, w)
    assert_close(w, t(0.9))


def test_the_average_starts_at_weights_that_were_loaded_after_init():
    tx = gx.chain(gx.sgd(1.0), gx.track_ema(0.99))
    w, state = tx.step(t(1), tx.init(t(0)), t(5))
    assert_close((w, gx.ema_params(state)), (t(4), t(4.99)))


def test_update_notices_a_new_value_behind_master_weights():
    tx, one = gx.chain(gx.sgd(0.5), gx.master_weights()), t(1, dtype=torch.bfloat16)
    assert gx.apply_updates(5 * one, tx.update(one, tx.init(one), 5 * one)[0]).item() == 4.5


TREE = {"a": t(1), "b": t(1)}


@pytest.mark.parametrize(
    ("made", "called"),
    [
        ("a", "b"),
        ({"a": True, "b": False}, {"a": True, "b": True}),
        (lambda p: {"a": True, "b": False}, lambda p: {k: k == "b" for k in p}),
    ],
)
def test_a_state_is_refused_under_another_mask(made, called):
    state = gx.masked(gx.scale(10.0), made).init(TREE)
    with pytest.raises(ValueError, match="another mask for scale"):
        gx.masked(gx.scale(10.0), called).update(TREE, state)
    assert_close(gx.masked(gx.scale(2.0), ["a"]).update(TREE, state)[0], {"a": t(2), "b": t(1)})


def test_a_state_is_refused_under_a_reordered_partition():
    parts, labels = {"fast": gx.sgd(1.0), "slow": gx.sgd(0.1)}, {"a": "fast", "b": "slow"}
    state = gx.partition(parts, labels).init(TREE)
    with pytest.raises(ValueError, match="another mask"):
        gx.partition(dict(reversed(parts.items())), labels).update(TREE, state)


def test_a_donated_step_that_fails_has_written_nothing(monkeypatch):
    def failing(step, rate):
        raise ZeroDivisionError

    def no_compiler(*args):
        raise ZeroDivisionError

    backend = pytest.importorskip("gradtx_kernels.numba_backend")
    monkeypatch.setenv("GRADTX_BACKEND", "numba")
    broken = gx.chain(gx.adam(0.1), gx.scale_by_factored_rms(decay_rate_fn=failing))
    for tx in (broken, gx.chain(gx.adam(0.1), gx.scale(0.123))):
        w = torch.ones(77)
        state = tx.init(w)
        before = copy_of((w, state))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            if tx is not broken:
                patch.setattr(backend, "elementwise", no_compiler)
            tx.step(torch.ones(77), state, w, donate=True)
        assert_same_bits((w, state), before)
        assert gx.report(state).step == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused_by_name(layout):
    nested, tx = torch.nested.nested_tensor([t(1), t(1, 2)], layout=layout), gx.sgd(0.1)
    state = tx.step(TREE, tx.init(TREE), TREE)[1]
    for call in (
        lambda: tx.init(TREE | {"b": nested}),
        lambda: tx.step(TREE | {"b": nested}, state, TREE),
        lambda: tx.step(TREE, state, TREE | {"b": nested}),
        lambda: gx.global_norm({"b": nested}),
    ):
        with pytest.raises(TypeError, match="'b' is a nested tensor"):
            call()


def test_a_frozen_float8_leaf_passes_through():
    params, tx = {"w": t(1), "q": t(1.5, -2).to(torch.float8_e4m3fn)}, gx.sgd(1.0)
    updates = tx.update({"w": t(1), "q": None}, tx.init(params, frozen="q"), params)[0]
    assert_same_bits(gx.apply_updates(params, updates), params | {"w": t(0)})


@pytest.mark.parametrize("axis", [None, 1, (1, 2, 3), (0, 2)])
def test_units_are_clipped_in_any_memory_order(backend, axis):
    w, g = torch.randn(3, 5, 2, 4), torch.randn(3, 5, 2, 4)
    dims = (0, 1, 2) if axis is None else axis
    size, limit = (
        torch.linalg.vector_norm(x.double(), dim=dims, keepdim=True) for x in (g, 0.9 * w)
    )
    tx = gx.adaptive_grad_clip(0.9, axis=axis)
    for order in (torch.contiguous_format, torch.channels_last):
        param = w.to(memory_format=order)
        assert_close(tx.update(g, tx.init(param), param)[0], g * (limit / size).clamp(max=1), 1e-5)


def test_units_of_a_complex_leaf_are_clipped():
    w, tx = torch.tensor([3 + 4j]), gx.adaptive_grad_clip(0.1)
    assert_close(tx.update(2j * w, tx.init(w), w)[0], 0.1j * w)
