"""L-BFGS and the line searches, against optax and under the contract."""

import math
import pickle

import numpy as np
import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, t

START = {"a": [-1.2, 1.0, 0.7], "b": [[0.5, -0.3], [1.5, 0.2]]}


def rosenbrock(p, xp=torch):
    x = xp.concatenate([p["a"], p["b"].reshape(-1)])
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def barrier(p, xp=torch):
    """NaN beyond a wall that long steps cross."""
    return -xp.log(4 - p["a"] ** 2).sum() + 30 * p["a"].sum() + xp.cos(3 * p["b"]).sum()


def start(dtype=torch.float64):
    return {k: torch.tensor(v, dtype=dtype) for k, v in START.items()}


def solve(tx, loss, params, steps, state=None, **options):
    state = tx.init(params) if state is None else state
    for _ in range(steps):
        value, grad = gx.value_and_grad_from_state(loss)(params, state=state)
        params, state = tx.step(
            grad, state, params, value=value, grad=grad, value_fn=loss, **options
        )
    return params, state


ZOOM, BACK = "o.scale_by_zoom_linesearch", "o.scale_by_backtracking_linesearch"
AGAINST_OPTAX = [
    ("o.lbfgs()", rosenbrock),
    *(
        pytest.param(*row, marks=pytest.mark.sweep)
        for row in [
            ("o.lbfgs()", barrier),
            (f"o.lbfgs(0.5, 3, False, {BACK}(30, store_grad=True))", barrier),
            ("o.lbfgs(0.01, 2, linesearch=None)", rosenbrock),
            (f"o.chain(o.sgd(1.0), {ZOOM}(15))", barrier),
            (f"o.chain(o.sgd(1e-5), {ZOOM}(9, 20.0, 1e-3, 3.0, 0.1, 0.3, None))", rosenbrock),
            (f"o.chain(o.sgd(1e-3), {ZOOM}(3, curv_rtol=0.01))", rosenbrock),
            (f"o.lbfgs(linesearch={ZOOM}(20, curv_rtol=1e-3, stepsize_precision=0.3))", rosenbrock),
            (f"o.chain(o.sgd(0.01), {BACK}(4, 0.3, 0.5, 2.0, 3.0, 1e-3, 1e-3))", rosenbrock),
        ]
    ),
]


@pytest.mark.parametrize(("source", "loss"), AGAINST_OPTAX)
def test_against_optax(source, loss):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    jax.config.update("jax_enable_x64", True)
    ours, theirs = (eval(source, {"o": o}) for o in (gx, optax))

    def their_loss(p):
        return loss(p, jax.numpy)

    @jax.jit
    def their_step(p, state):
        value, grad = jax.value_and_grad(their_loss)(p)
        updates, state = theirs.update(grad, state, p, value=value, grad=grad, value_fn=their_loss)
        return optax.apply_updates(p, updates), state

    params, expected = start(), {k: jax.numpy.asarray(v) for k, v in START.items()}
    state, their_state = ours.init(params), theirs.init(expected)
    for _ in range(15):
        grad, value = gx.grad_and_value(loss, state)(params)
        updates, state = ours.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        params = gx.apply_updates(params, updates)
        expected, their_state = their_step(expected, their_state)
        fields = ["num_linesearch_steps", "decrease_error", "curvature_error", "value", "grad"]
        fields += ["diff_params_memory", "diff_updates_memory", "updates", "count"]
        found = [params, *(gx.tree.get(state, name) for name in fields)]
        wanted = [expected, *(optax.tree.get(their_state, name) for name in fields)]
        assert_close(found, jax.tree.map(lambda x: torch.tensor(np.array(x)), wanted), 1e-7, 1e-7)


@pytest.fixture(params=["zoom", "backtracking"])
def tx(request, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    if request.param == "zoom":
        return gx.lbfgs()
    return gx.lbfgs(linesearch=gx.scale_by_backtracking_linesearch(30, store_grad=True))


def test_back_ends_agree(backend):
    params, _ = solve(
        gx.lbfgs(), lambda p: ((p - 3) ** 2 * t(1, 9)).sum(), t(0, 1), 10, donate=True
    )
    assert_close(params, t(3, 3), 1e-5)


def test_pure_donated_resumed_and_pickled_runs_agree(tx):
    params, state = solve(tx, rosenbrock, start(), 3)
    before = copy_of((params, state))
    expected = solve(tx, rosenbrock, params, 3, state)
    assert_same_bits((params, state), before)
    assert_same_bits(solve(tx, rosenbrock, start(), 6, donate=True), expected)
    loaded = gx.load_state_dict(tx.init(start()), gx.state_dict(state))
    assert_same_bits(solve(tx, rosenbrock, params, 3, loaded), expected)
    twin, twins = pickle.loads(pickle.dumps((tx, state)))
    assert_same_bits(solve(twin, rosenbrock, params, 3, twins), expected)


def test_a_skip_changes_no_bit_and_evaluates_nothing(tx):
    tx = gx.chain(gx.check_finite(), tx)
    params, state = solve(tx, rosenbrock, start(), 2)
    before, bad = (copy_of(params), gx.state_dict(state)), gx.tree.full_like(params, math.nan)
    params, state = tx.step(
        bad, state, params, value=math.nan, grad=bad, value_fn=pytest.fail, donate=True
    )
    assert_same_bits(params, before[0])
    for key, value in gx.state_dict(state).items():
        assert key.startswith("report/") or torch.equal(value, before[1][key])


def test_the_last_point_is_reused(tx):
    calls = []
    params, state = solve(tx, lambda p: calls.append(1) or rosenbrock(p), start(), 1)
    assert len(calls) == 1 + gx.tree.get(state, "num_linesearch_steps")
    grad, value = gx.grad_and_value(rosenbrock, state)(params)
    found = gx.value_and_grad_from_state(pytest.fail)(params, state=state)
    assert_same_bits(found, (value, grad))


def test_ties_and_frozen_leaves(tx):
    def loss(p):
        assert p["a"] is p["twin"]
        return rosenbrock({"a": (p["a"] + p["twin"]) * p["half"] / p["two"] * 2, "b": p["b"]})

    params = start() | {"half": t(0.5), "two": torch.tensor(2)}
    params["twin"] = params["a"]
    found, _ = solve(tx, loss, params, 5, tx.init(params, frozen="half"))
    expected, _ = solve(tx, rosenbrock, start(), 5)
    assert_close({k: found[k] for k in expected}, expected, 1e-9)
    assert found["twin"] is found["a"] and found["half"] is params["half"]


def test_a_masked_search_moves_its_own_leaves(tx):
    def loss(p):
        return rosenbrock({"a": p["a"], "b": start()["b"]}) + p["b"].sum()

    def alone(a):
        return loss(start() | {"a": a})

    both = gx.partition({0: tx, 1: gx.sgd(0.25)}, {"a": 0, "b": 1})
    found, _ = solve(both, loss, start(), 4)
    assert_close(found, {"a": solve(tx, alone, start()["a"], 4)[0], "b": start()["b"] - 1}, 1e-9)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_loss_made_of_derivatives(tx, mode):
    x = torch.linspace(0, 1, 8, requires_grad=True)

    def loss(w):  # u' = 2x + 3
        (slope,) = torch.autograd.grad((w[0] * x**2 + w[1] * x).sum(), x, create_graph=True)
        return (slope - 2 * x - 3).square().mean()

    with mode():
        assert_close(solve(tx, loss, t(0, 0), 10)[0], t(1, 3), 1e-4)


def test_mixed_dtypes_and_master_weights(tx):
    def loss(p):
        assert (p["h"].dtype, p["x"].dtype) == (torch.bfloat16, torch.float64)
        return (p["z"] - 2j).abs().square().sum() + (p["h"] + p["x"] - 3).square().sum()

    params = {"z": torch.tensor([1 + 0j]), "h": t(0).bfloat16(), "x": t(1).double()}
    assert loss(solve(gx.chain(gx.master_weights(), tx), loss, params, 8)[0]) < 1e-4


def test_a_module_with_backward_and_keywords_for_the_loss(tx):
    model, x = torch.nn.Linear(2, 1), torch.randn(9, 2)
    optimizer = gx.Optimizer(model, tx)

    def loss(params, x):
        return (torch.func.functional_call(model, params, x)[:, 0] - x @ t(2, -1)).square().mean()

    for _ in range(12):
        optimizer.zero_grad()
        (value := loss({}, x)).backward()
        grad = {name: p.grad for name, p in model.named_parameters()}
        optimizer.step(value=value, grad=grad, value_fn=loss, x=x)
    assert_close(model.weight[0], t(2, -1), 1e-3)
    params = dict(model.named_parameters())
    tx.step(grad, tx.init(params), params, value=value, grad=grad, value_fn=loss, x=x, donate=True)


def test_a_search_that_meets_only_nan_stays_and_recovers(capsys):
    for search in (
        gx.scale_by_zoom_linesearch(3, verbose=True),
        gx.scale_by_backtracking_linesearch(3, verbose=True),
    ):
        tx, w = gx.chain(gx.sgd(0.25), search), t(2)
        given = {"value": 4.0, "grad": t(4)}
        w, state = tx.step(t(4), tx.init(w), w, value_fn=lambda w: w[0] * math.nan, **given)
        assert w == 2 and "failed" in capsys.readouterr().out
        assert tx.step(t(4), state, w, value_fn=lambda w: w[0] ** 2, **given)[0] == 1


def test_compiling_leaves_the_graph_or_says_why(fresh_compiler):
    tx, state = gx.lbfgs(), gx.lbfgs().init(start())

    def step(params, state):
        return solve(tx, rosenbrock, params, 1, state)

    def search(grad, state, params, value):
        return tx.step(grad, state, params, value=value, grad=grad, value_fn=rosenbrock)

    for function, args in (step, (start(), state)), (search, (start(), state, start(), t(1)[0])):
        with pytest.raises(Exception, match="cannot be part of one graph"):
            torch.compile(function, fullgraph=True, backend="eager")(*args)
    compiled = torch.compile(step, backend="eager")
    assert_same_bits(compiled(*compiled(start(), state)), solve(tx, rosenbrock, start(), 2))


def test_refusals(tx):
    w, state = t(1, 2), tx.init(t(1, 2))
    given = {"value": 5.0, "grad": 2 * w, "value_fn": lambda w: w.square().sum()}
    for change, message in [
        ({"value_fn": None}, "needs value_fn="),
        ({"value": w}, "value= must be the loss"),
        ({"grad": t(1)}, "shape"),
        ({"value_fn": lambda w: w}, "0-d tensor"),
        ({"value_fn": lambda w: w.detach().sum()}, "does not depend"),
        ({"batch": 1}, "batch= on to value_fn"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tx.step(2 * w, state, w, donate=True, **given | change)
    assert w.tolist() == [1, 2]
    with pytest.raises(ValueError, match="cannot be vmapped"):
        torch.func.vmap(lambda g: tx.step(g, state, w, **given)[0])(torch.ones(3, 2))
    with pytest.raises(ValueError, match="differentiated"):
        tx.step(t(2, 4).requires_grad_(), state, w, **given)
    for front in gx.accumulate(2), gx.unscale(2.0):
        with pytest.raises(ValueError, match="true gradients of the whole loss"):
            gx.chain(front, tx).init(w)
    with pytest.raises(ValueError, match="store_grad=True"):
        gx.value_and_grad_from_state(sum)(w, state=gx.sgd(1.0).init(w))
