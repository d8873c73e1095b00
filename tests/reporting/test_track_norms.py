"""`track_norms`, spikes of the loss, and several averages."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t

GUARDED = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1))
CHAINS = {
    "guarded": GUARDED,
    "bare": gx.adamw(0.1),
    "window": gx.chain(gx.accumulate(2), GUARDED),
    "8 bits": gx.store_moments(gx.adam(0.1), 8),
    "muon": gx.muon(0.1),
}


def tree(size=1.0):
    return {"w": size * torch.randn(40, 33), "h": size * torch.randn(5).bfloat16()}


def norms(tree):
    return {key: x.double().norm().item() for key, x in tree.items()}


@pytest.mark.sweep
@pytest.mark.many_steps
@pytest.mark.parametrize("name", CHAINS)
def test_the_norms_are_those_of_what_was_written(backend, name):
    plain, tx, params = CHAINS[name], gx.chain(CHAINS[name], gx.track_norms()), tree()
    state, other = tx.init(params), plain.init(params)
    assert gx.report(state).update_norms == {} and gx.metrics(state)["param_norm"].isnan()
    for donate in False, True:
        grads, options = tree(), {"flush": True} if name == "window" else {}
        updates = plain.update(grads, other, params, **options)[0]
        expected, other = plain.step(grads, other, params, **options)
        params, state = tx.step(grads, state, params, donate=donate, **options)
        report = gx.report(state)
        assert_same_bits(params, expected)
        assert_close(report.param_norms, norms(params))
        assert_close(report.leaf_norms, norms(grads))
        assert_close(report.update_norms["w"], norms(updates)["w"])
        assert report.clipped == (name in ("guarded", "window"))


def test_it_takes_no_pass_of_its_own():
    for tx in GUARDED, gx.adamw(0.1):
        pair = (gx.explain(x.init(t(1, 2))) for x in (tx, gx.chain(gx.track_norms(), tx)))
        assert len({str(x).splitlines()[0] for x in pair}) == 1


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_weights(backend, size):
    tx, w = gx.chain(gx.sgd(0.5), gx.track_norms()), t(3, 4) * size
    report = gx.report(tx.step(w.clone(), tx.init(w), w, donate=True)[1])
    assert_close(
        (report.update_norm, report.param_norm, report.update_ratio), (2.5 * size, 2.5 * size, 1.0)
    )


def test_a_skip_a_resume_and_the_logs(backend):
    tx, params = gx.chain(GUARDED, gx.track_norms()), tree()
    params, plain = GUARDED.step(tree(), GUARDED.init(params), params)
    state = gx.load_state_dict(tx.init(params), gx.state_dict(plain))
    before, history = copy_of(params), gx.History()
    params, state = tx.step(tree(torch.nan), state, params, donate=True)
    report = gx.report(state)
    assert report.update_norms == {"w": 0, "h": 0} and not report.clipped
    assert_close(report.param_norms, norms(before))
    for size in 1e-3, 1:
        params, state = tx.step(tree(size), state, params, donate=True)
        history.append(state)
    assert history["clipped"].tolist() == [0, 1]
    assert gx.state_dict(state).keys() == gx.state_dict(plain).keys()
    logged, on_device = gx.report(state).scalars(leaves=True), gx.metrics(state, leaves=True)
    assert_close(logged, {key: float(on_device[key]) for key in logged})
    assert_close(logged["update_ratio/w"], logged["update_norm/w"] / logged["param_norm/w"])
    figure = history.plot()
    assert len(figure.axes) == 8 and all(axes.lines for axes in figure.axes[4:])
    figure.close()


def test_an_optimizer_can_take_it_on_in_mid_run():
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (old := gx.Optimizer(model, GUARDED)).step()
    new = gx.Optimizer(model, gx.chain(GUARDED, gx.track_norms()))
    new.load_state_dict(old.state_dict())
    model.bias.grad = None
    new.step()
    report = gx.report(new)
    assert report.step == 2 and report.update_norms["bias"] == 0 < report.update_norms["weight"]


@pytest.mark.parametrize(
    "tx", [gx.masked(gx.track_norms(), "*"), gx.chain(gx.track_norms(), gx.track_norms())]
)
def test_it_stands_once_and_for_all_leaves(tx):
    with pytest.raises(ValueError, match="track_norms"):
        tx.init({"w": t(1)})


@pytest.mark.parametrize("sign", [1, -1])
def test_a_spike_of_the_loss_is_skipped_until_it_lasts(sign):
    tx = gx.skip_spikes(warmup=2, patience=2, loss_factor=1.5)
    losses = [sign + x for x in (0, 0, 0.4, 2, 0, torch.inf, 0, 3, 3, 3, 3)]
    found, state = feed(tx, [t(1)] * len(losses), extras=[{"value": x} for x in losses])
    assert [i for i, u in enumerate(found) if not u] == [3, 5, 7, 8]
    state = tx.update(t(1), state, value=50.0)[1]
    assert "loss of 50" in str(gx.report(state))


def test_one_of_several_averages_is_chosen():
    model = torch.nn.ParameterDict({"w": t(0)})
    optimizer = gx.Optimizer(model, gx.chain(gx.sgd(1.0), gx.track_ema(0.5), gx.track_ema(0.75)))
    model["w"].grad = t(1)
    optimizer.step()
    with optimizer.averaged(1):
        assert model["w"].item() == -0.25
    assert gx.ema_params(optimizer, 0)["w"].item() == -0.5
    for which, message in (None, "which=0 or 1"), (2, "must be a place"):
        with pytest.raises(ValueError, match=message):
            gx.ema_params(optimizer, which)


def test_it_follows_one_of_torchs_optimizers():
    w = torch.nn.Parameter(t(0, 0))
    optimizer, w.grad = gx.from_torch(torch.optim.SGD([w], 0.5), after=gx.track_norms()), t(3, 4)
    optimizer.step()
    assert gx.report(optimizer).update_norm == 2.5
