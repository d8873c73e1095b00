"""What the long tail of optimizers and transforms must do beyond giving optax's numbers."""

import math

import pytest
import torch

import gradtx as gx
from benchmarks.optimizers import OPTIMIZERS
from tests.checks import assert_close, assert_same_bits, feed, t
from tests.transforms.catalogue import LONG_TAIL

ADAPTIVE = [*OPTIMIZERS, "novograd", "prodigy", "sm3", "lars", "fromage", "polyak_sgd", "normalize"]


def named(name):
    return OPTIMIZERS.get(name) or LONG_TAIL[name]


@pytest.fixture(autouse=True)
def _on_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_pass(name):
    assert str(gx.explain(OPTIMIZERS[name].init(t(1)))).startswith("A step: 1 pass, ")


@pytest.mark.parametrize("name", ADAPTIVE)
def test_zero_and_huge_gradients_leave_the_state_finite(name):
    grads = [t(0, 0), t(3e38, -3e38), t(-3e38, 0), t(1, 1)]
    updates, state = feed(named(name), grads, extras=[{"value": 1.0}] * 4)
    assert all(update.isfinite().all() for update in (updates[0], updates[3]))
    assert all(x.isfinite().all() for k, x in gx.state_dict(state).items() if "report/" not in k)


@pytest.mark.parametrize("name", ADAPTIVE)
def test_derivatives_through_steps(name):
    def last(g):
        return feed(named(name), [g, g.flip(0), g * 0.7], w, [{"value": 1.0}] * 3)[0][-1].sum()

    w, g = t(1, -2, dtype=torch.float64), t(0.3, -0.8, dtype=torch.float64)
    slopes = [(last(g + h) - last(g - h)) / 2e-6 for h in 1e-6 * torch.eye(2).double()]
    assert_close(torch.func.grad(last)(g), torch.stack(slopes), 1e-4, 1e-8)
    assert torch.func.grad(last)(g * 0).isfinite().all()


@pytest.mark.parametrize(
    ("tx", "twin"),
    [
        (
            gx.adadelta(0.5, weight_decay=0.1),
            lambda p: torch.optim.Adadelta(p, 0.5, weight_decay=0.1),
        ),
        (gx.adamax(0.1), lambda p: torch.optim.Adamax(p, 0.1)),
        (gx.radam(0.1, eps=0.0), lambda p: torch.optim.RAdam(p, 0.1, eps=0.0)),
    ],
)
def test_against_torch_with_missing_gradients(tx, twin):
    ours, theirs = ([t(1, 2).double().requires_grad_() for _ in range(2)] for _ in range(2))
    optimizers = gx.Optimizer(ours, tx), twin(theirs)
    for step in range(12):
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if i and step % 3 == 0 else torch.randn(2).double()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs, 1e-9)


@pytest.mark.parametrize(
    "name",
    ["novograd", "adan", "optimistic_adam_v2", "scale_by_distance_over_gradients", "apply_every"],
)
def test_a_leaf_that_joins_late_or_is_reset_starts_afresh(name):
    a, b = (t(1, 2).requires_grad_() for _ in range(2))
    optimizer, grads = gx.Optimizer([a, b], LONG_TAIL[name]), [t(1, -1), t(2, 3), t(0, 1)]
    for p in (a, b):
        for p.grad in grads:
            optimizer.step()
        p.grad = None
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(a, b)
    first = a.detach().clone()
    del optimizer.state[b]
    b.detach().copy_(t(1, 2))
    for b.grad in grads:
        optimizer.step()
    assert_same_bits([a, b], [first, first])


def test_numbers_for_each_leaf_are_saved_by_path():
    tx = gx.scale_by_novograd()
    saved = gx.state_dict(feed(tx, [{"b": t(3, 4), "c": t(2)}])[1])
    assert saved["scale_by_novograd/nu/b"] == 25
    grown = gx.load_state_dict(tx.init({"a": t(0), "b": t(0, 0)}), saved, strict=False)
    assert gx.tree.get(grown, "nu") == {"a": 0, "b": 25}


@pytest.mark.parametrize(
    "name", ["schedule_free_adamw", "prodigy", "scale_by_distance_over_gradients"]
)
def test_weights_may_be_loaded_after_init(name):
    def run(state, w=t(5, -3)):  # noqa: B008
        for _ in range(4):
            w, state = LONG_TAIL[name].step(w, state, w)
        return w

    assert_same_bits(*(run(LONG_TAIL[name].init(w)) for w in (t(0, 0), t(5, -3))))


def test_schedule_free_evaluates_at_the_mean_of_its_iterates():
    w, frozen = t(1, 2).double(), t(7)
    params = {"w": w, "tied": w, "frozen": frozen}
    tx = gx.contrib.schedule_free_sgd(0.5, b1=gx.linear_schedule(0.5, 0.9, 4))
    state, iterates = tx.init(params, frozen="frozen"), [w]
    assert_same_bits(gx.contrib.schedule_free_eval_params(state, params), params)
    for g in torch.randn(6, 2).double():
        params, state = tx.step({"w": g}, state, params)
        iterates.append(iterates[-1] - 0.5 * g)
    found = gx.contrib.schedule_free_eval_params(state, params)
    assert_close(found["w"], torch.stack(iterates[1:]).mean(0), 1e-12)
    assert found["tied"] is found["w"] and found["frozen"] is frozen
    with pytest.raises(ValueError, match="no schedule_free"):
        gx.contrib.schedule_free_eval_params(gx.sgd(0.1).init(w), w)


def test_zero_nans_on_every_back_end(backend):
    tx = gx.chain(gx.zero_nans(), gx.masked(gx.zero_nans(), "b"))
    (update,), state = feed(tx, [{"a": t(math.nan, 1), "b": t(math.inf)}])
    assert_same_bits(update, {"a": t(0, 1), "b": t(math.inf)})
    found = {key: x.item() for key, x in gx.state_dict(state).items() if "found_nan" in key}
    assert found == {
        "zero_nans/found_nan/a": 1,
        "zero_nans/found_nan/b": 0,
        "zero_nans_1/found_nan/b": 0,
    }


def test_monitored_values():
    watch = gx.monitor({"top": gx.measure_with_ema(gx.tree.max, 0.5), "mean": gx.ema(0.5, False)})
    updates, state = feed(gx.chain(gx.check_finite(), watch), [t(1, 2), t(math.nan, 9), t(5, 3)])
    assert_same_bits(updates[2], t(5, 3))
    assert_close([gx.tree.get(state, key) for key in ("top", "mean")], [t(4)[0], t(2.75, 2)])


@pytest.mark.parametrize("name", ["prodigy", "sm3", "yogi", "adamax"])
def test_complex_leaves_are_refused_by_name(name):
    with pytest.raises(TypeError, match="'z' is complex"):
        LONG_TAIL[name].init({"z": torch.ones(2, dtype=torch.complex64)})


def test_a_target_is_a_copy():
    new, old = {"w": t(1)}, {"w": t(0)}
    target = gx.periodic_update(new, old, 4, 2)
    new["w"].add_(1)
    assert target["w"] == 1 and gx.periodic_update(new, old, torch.tensor(5), 2)["w"] == 0


def test_small_functions_under_transforms():
    def slope(x, scale):
        return torch.func.grad(lambda x: gx.scale_gradient({"x": x}, scale)["x"].sqrt())(x)

    assert_close(torch.func.vmap(slope)(t(4, 0), t(-2, 0)), t(-0.5, 0))
    assert_same_bits(torch.func.grad(gx.safe_root_mean_squares)(t(0, 0), 0.0), t(0, 0))
    assert gx.safe_increment(t(126, 127, dtype=torch.int8)).tolist() == [127, 127]
