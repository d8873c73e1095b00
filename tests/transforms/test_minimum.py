"""At an exact minimum, and long after it, everything stays finite."""

import pytest
import torch
from torch.func import grad_and_value

import gradtx as gx
from tests.checks import t
from tests.transforms.catalogue import CATALOGUE, case
from tests.transforms.test_contract import told

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_finite(params, state):
    assert all(x.isfinite().all() for x in params.values())
    unbounded = ("best_value", "linesearch/")  # These start at inf.
    for key, entry in gx.state_dict(state).items():
        assert entry.isfinite().all() or any(word in key for word in unbounded), key


@pytest.mark.sweep
@pytest.mark.parametrize("name", [case(name) for name in CATALOGUE])
@pytest.mark.parametrize("nearing", [0, 50])
def test_every_transform(name, nearing, monkeypatch):
    """The weights and gradients fall through all of float32's range, and are then 0."""
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx, ones = CATALOGUE[name], {"w": t(1, -2, 3, 5).view(2, 2), "b": t(1)[0], "h": t(2, -1)}
    params = {key: x * bool(nearing) for key, x in ones.items()}
    state = tx.init(params)
    for i in range(nearing + 200):
        size = 10.0**-i if i < nearing else 0.0
        params = {key: x * size for key, x in ones.items()} if i <= nearing else params
        grads = {key: 3 * x * size for key, x in ones.items()}
        params, state = told(tx.step, tx, size**2)(grads, state, params)
    assert_finite(params, state)


SEARCHES = {
    "zoom": gx.lbfgs(),
    "backtracking": gx.lbfgs(linesearch=gx.scale_by_backtracking_linesearch(15, store_grad=True)),
    "none": gx.lbfgs(0.5, linesearch=None),
    "zoom alone": gx.chain(gx.sgd(1.0), gx.scale_by_zoom_linesearch(15)),
}


@DTYPES
@pytest.mark.parametrize("search", SEARCHES)
def test_lbfgs_stays_at_the_minimum(search, dtype, monkeypatch):
    def loss(params):
        return (params["w"].square() * t(1, 10)).sum() / 2

    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx, params = SEARCHES[search], {"w": t(1, -2, dtype=dtype)}
    state = tx.init(params)
    for _ in range(250):
        g, value = grad_and_value(loss)(params)
        params, state = tx.step(g, state, params, value=value, grad=g, value_fn=loss)
    assert_finite(params, state)
    # Steepest descent converges only linearly.
    assert params["w"].abs().max() < (1e-10 if search == "zoom alone" else 1e-15)
