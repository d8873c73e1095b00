"""Users' rules that report: `leafwise(reports=)`."""

import pickle

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, t
from tests.reporting.watchers import NAMES, health, watcher

CHAINS = {
    "adamw": gx.chain(gx.check_finite(), gx.adamw(0.1)),
    "lamb": gx.lamb(0.1),
    "adafactor": gx.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": gx.muon(0.1),
    "nothing": gx.identity(),
    "zero": gx.set_to_zero(),
}


def tree(dtype=torch.float64):
    return {"w": torch.randn(40, 33, dtype=dtype), "b": torch.randn(5, dtype=dtype)}


def expected(updates, params, grads):
    rows = {k: health(updates[k], param=params[k], grad=grads[k]) for k in params}
    return {name: {k: float(x[i]) for k, x in rows.items()} for i, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    "name", [x if x == "adamw" else pytest.param(x, marks=pytest.mark.sweep) for x in CHAINS]
)
@pytest.mark.many_steps
def test_it_reports_what_plain_torch_finds_of_what_was_written(backend, name):
    plain, params = CHAINS[name], tree()
    tx = pickle.loads(pickle.dumps(gx.chain(watcher(), plain, gx.track_norms())))
    state, other = tx.init(params), plain.init(params)
    assert gx.report(state).tracked == {} and gx.metrics(state, leaves=True)["total/w"].isnan()
    for donate in False, True:
        grads = tree()
        updates = plain.update(grads, other, params)[0]
        new, other = plain.step(grads, other, params)
        params, state = tx.step(grads, state, params, donate=donate)
        assert_same_bits(params, new)
        found = gx.report(state).tracked
        assert_close({x: found[x] for x in NAMES}, expected(updates, new, grads), 1e-10, 1e-12)
    logged, on_device = gx.report(state).scalars(leaves=True), gx.metrics(state, leaves=True)
    assert "total/b" in logged
    assert_close(logged, {key: float(on_device[key]) for key in logged})
    assert gx.state_dict(state).keys() == gx.state_dict(other).keys()


def test_a_skipped_step_shows_zeros_and_the_old_weights():
    tx, params = gx.chain(CHAINS["adamw"], watcher()), tree()
    zeros, before = gx.tree.zeros_like(params), copy_of(params)
    grads = tree() | {"b": torch.full((5,), torch.nan, dtype=torch.float64)}
    state = tx.step(grads, tx.init(params), params, donate=True)[1]
    assert_close(gx.report(state).tracked, expected(zeros, before, zeros), 1e-10)
    assert gx.report(state).update_norm is None


def test_an_optimizer_that_steps_during_backward():
    model = torch.nn.Linear(300, 300).double()
    tx, x = gx.chain(gx.accumulate(2), gx.sgd(0.1), watcher()), torch.randn(3, 300).double()
    optimizer, before = gx.Optimizer(model, tx, own_loop=True), copy_of(gx.params(model))
    for _ in range(2):
        optimizer.backward(model(x).square().mean())
        optimizer.step()
    updates = gx.tree.sub(gx.params(model), before)
    found = expected(updates, gx.params(model), gx.tree.scale(-10, updates))
    assert_close(gx.report(optimizer).tracked, found, 1e-6, 1e-9)


def test_members_of_a_vmap_have_their_own():
    tx = gx.chain(gx.sgd(1.0), gx.leafwise(lambda u: u.sum(), reports="total"))

    def total(g):
        return gx.metrics(tx.step({"w": g}, tx.init({"w": g}), {"w": g})[1], leaves=True)["total/w"]

    assert torch.vmap(total)(torch.tensor([[1.0, 2.0], [3.0, -7.0]])).tolist() == [-3, 4]


@pytest.mark.parametrize(
    "rule",
    [
        lambda u: torch.norm(u, p=1),
        lambda u: torch.linalg.vector_norm(u, ord=torch.inf),
        lambda u: torch.linalg.vector_norm(u, 1),
        lambda u: torch.linalg.norm(u),
        lambda u: torch.sum(u > 0),
        lambda u: torch.mean(u),
        lambda u: (u - u.mean()).square().mean().sqrt(),
        lambda u: 3.0,
    ],
)
def test_torchs_spellings(rule):
    tx, g = gx.leafwise(rule, reports="x"), {"w": torch.randn(4, 3).double()}
    found = gx.report(tx.update(g, tx.init(g))[1]).tracked
    assert_close(found, {"x": {"w": float(rule(g["w"]))}}, 1e-12)


def test_it_follows_a_number_that_the_rule_closes_over():
    g, bounds = {"w": t(1, 2, 3), "none": t()}, []
    tx = gx.leafwise(lambda u: (u > bounds[-1]).sum(), reports="over")
    for bound in 0.5, 1.5, 2.5:
        bounds.append(bound)
        found = gx.report(tx.update(g, tx.init(g))[1]).tracked["over"]
        assert found == {"w": 3.5 - bound, "none": 0}


def test_complex_leaves_have_norms_and_no_order():
    g = {"z": torch.tensor([3 + 4j])}
    tx = gx.chain(gx.sgd(1.0), gx.track_norms())
    assert gx.report(tx.step(g, tx.init(g), g)[1]).update_norms == {"z": 5}
    with pytest.raises(TypeError, match="'z' is complex"):
        gx.leafwise(lambda u: u.sum(), reports="x").init(g)


@pytest.mark.parametrize(
    "rule, words",
    [
        (lambda u: u, "one number for each"),
        (lambda u: (u.norm(), u.norm()), "one number for each"),
        (lambda u: u.sum(0), "whole leaf"),
        (lambda u: u.norm(3), "order 3"),
        (lambda u: u.amax(), "amax"),
        (lambda u: u.erf().norm(), "no kernel has erf"),
        (lambda u: u.norm() / u.shape[0], "no shapes"),
        (lambda u: torch.linalg.norm(u, 2), "with options"),
        (lambda u: torch.ones_like(u).sum(), "reduces a constant"),
        (lambda u: torch.ones_like(u).mean(), "reduces a constant"),
        (lambda u: u.norm() if isinstance(u, torch.Tensor) else 0, "tests the type"),
        (lambda u, *, count: u.norm() / count, "count"),
    ],
)
def test_what_cannot_be_reported_is_refused_at_init(rule, words):
    with pytest.raises(TypeError, match=words):
        gx.leafwise(rule, reports="x").init(torch.ones(2, 2))


def test_names_and_moments_are_checked():
    def norm(u):
        return u.norm()

    for more in {"moments": ["m"]}, {"eps": 1.0}:
        with pytest.raises(ValueError, match="no moments or hyperparameters"):
            gx.leafwise(norm, reports="x", **more)
    with pytest.raises(ValueError, match="identifier"):
        gx.leafwise(norm, reports="a/b")
    for name in "grad_norm", "update_norm":
        with pytest.raises(ValueError, match=f"reports '{name}', which the report has"):
            gx.chain(gx.track_norms(), gx.leafwise(norm, reports=name)).init(t(1))
