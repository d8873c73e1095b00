"""A batch of states, against separate runs."""

import io
import math

import numpy as np
import pytest
import torch
from torch.func import vmap
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, t

TX = gx.chain(
    gx.scale_loss(4.0),
    gx.accumulate(2),
    gx.unscale(),
    gx.check_finite(),
    gx.clip_by_global_norm(1.0),
    gx.adamw(1.0),
)
RATES, LIMITS = t(0.5, 0.25, 0.125), t(1, 2, 64)


def member(tree, i):
    return pytree.tree_map(lambda x: x[i], tree)


def trees(count):
    return [{"w": torch.randn(3, 2, 3), "b": torch.randn(3, 3)} for _ in range(count)]


def sweep(params):
    return gx.set_hyperparams(vmap(TX.init)(params), learning_rate=RATES, max_norm=LIMITS, b1=0.5)


def train(params, state, grads, step=None):
    history = gx.History()
    for grad in grads:
        params, state = (step or vmap(TX.step))(grad, state, params)
        history.append(state)
    return params, state, history


def test_members_train_record_and_save_as_separate_runs_do():
    start, *grads = trees(8)
    grads[2]["b"][1, 0] = math.nan
    params, state, history = train(start, sweep(start), grads)
    saved = gx.state_dict(state)
    assert history["skipped"][-1].tolist() == [0, 1, 0]
    for i in range(3):
        values = {"learning_rate": RATES[i].item(), "max_norm": LIMITS[i].item(), "b1": 0.5}
        first = gx.set_hyperparams(TX.init(member(start, i)), **values)
        own, last, record = train(member(start, i), first, member(grads, i), TX.step)
        assert_close(member(params, i), own, atol=1e-6)
        assert_close(member(saved, i), gx.state_dict(last), atol=1e-7)
        for key in (*gx.metrics(last), "max_norm"):
            np.testing.assert_allclose(history[key][:, i], record[key], rtol=1e-6)


def test_a_sweep_resumes_exactly_in_mid_window():
    start, *grads = trees(7)
    params, state, _ = train(start, sweep(start), grads[:3])
    torch.save(gx.state_dict(state), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = gx.load_state_dict(vmap(TX.init)(params), saved)
    assert_same_bits(train(params, resumed, grads[3:])[:2], train(params, state, grads[3:])[:2])


def test_one_run_starts_a_sweep_and_one_member_goes_on_alone():
    start, *grads = trees(3)
    params, state, _ = train(start, sweep(start), grads)
    best = gx.load_state_dict(TX.init(member(params, 2)), member(gx.state_dict(state), 2))
    assert_same_bits(best, member(state, 2))
    copies = gx.load_state_dict(state, gx.state_dict(best))
    for i in range(3):
        assert_same_bits(member(copies, i), best)


def test_a_grid_of_members():
    tx, params = gx.chain(gx.trace(0.0), gx.sgd(0.0)), torch.zeros(2, 3, 1)
    state = vmap(vmap(tx.init))(params)
    state = gx.set_hyperparams(state, learning_rate=RATES[None], decay=t(0, 0.5)[:, None])
    for _ in range(2):
        params, state = vmap(vmap(tx.step))(torch.ones_like(params), state, params)
        state = gx.load_state_dict(vmap(vmap(tx.init))(params), gx.state_dict(state))
    assert_close(params[..., 0], -torch.outer(t(2, 2.5), RATES))
    assert repr(state).startswith("Batch of 2 x 3 states")
    assert repr(state).splitlines()[-1].split() == "1, 2 0.5 0.125 2 0 applied".split()  # noqa: SIM905


def test_each_members_value_has_its_own_derivative():
    tx, params = gx.sgd(0.0), torch.zeros(3)

    def total(rates):
        state = gx.set_hyperparams(vmap(tx.init)(params), learning_rate=rates)
        return vmap(tx.step)(t(1, 2, 3), state, params)[0].sum()

    assert_close(torch.func.grad(total)(RATES), -t(1, 2, 3))


@pytest.mark.parametrize("rate", [lambda x: x, lambda x: gx.linear_schedule(2 * x, 0.0, 2)])
def test_a_chain_that_was_built_under_vmap_reports_each_rate(rate):
    def run(value):
        tx = gx.sgd(rate(value))
        return tx.update(t(1), tx.init(t(0)))[1]

    assert_close(gx.metrics(vmap(run)(RATES))["learning_rate"], RATES)


def test_it_prints_as_a_table_of_members():
    start = trees(1)[0]
    grad = {"w": torch.zeros(3, 2, 3), "b": torch.tensor([[12, 16, 0], [math.inf] * 3, [4, 0, 0]])}
    state = train(start, sweep(start), [grad, grad])[1]
    assert repr(state).startswith("Batch of 3 states")
    assert repr(state).splitlines()[-4:] == [
        "  member  max_norm  b1   learning_rate  step  skipped  last call  grad_norm  loss_scale",
        "  0       1         0.5  0.5            1     0        applied    5          4",
        "  1       2         0.5  0.25           0     1        nonfinite  inf        2",
        "  2       64        0.5  0.125          1     0        applied    1          4",
    ]
    assert state._repr_html_().count("<tr") == 4


def test_what_does_not_fit_is_refused():
    params = trees(1)[0]
    state, single = sweep(params), TX.init(member(params, 0))
    saved, history = gx.state_dict(state), gx.History()
    history.append(single)
    apart = saved | {"accumulate/position": torch.tensor([0, 1, 0])}
    refusals = {
        r"shape \(2,\), and the batch of states \(3,\)": lambda: gx.set_hyperparams(
            state, b1=t(0, 0)
        ),
        "b1 of member 1 must be at least 0": lambda: gx.set_hyperparams(state, b1=t(0, 1, 0)),
        r"first make a batch of states": lambda: gx.set_hyperparams(single, b1=RATES),
        "this is a single one": lambda: gx.load_state_dict(single, saved),
        r"batch of \(2,\) states": lambda: gx.load_state_dict(state, member(saved, slice(2))),
        "'report/step' must have a value for each": lambda: gx.load_state_dict(
            state, saved | {"report/step": torch.tensor(0)}
        ),
        "different places in their windows": lambda: gx.load_state_dict(state, apart),
        "other leaves or members": lambda: history.append(state),
        "cannot record under vmap": lambda: vmap(gx.History().append)(state),
    }
    for words, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


@pytest.mark.sweep
def test_a_sweep_under_inductor(fresh_compiler):
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adam(1.0))

    def step(grads, state, params):
        state = gx.set_hyperparams(state, learning_rate=RATES)
        return vmap(tx.step)(grads, state, params)

    start, *grads = trees(4)
    grads[1]["w"][2, 0, 0] = math.inf
    compiled, fresh = torch.compile(step, fullgraph=True), vmap(tx.init)(start)
    params, state, _ = train(start, fresh, grads[:2], compiled)
    state = gx.load_state_dict(fresh, gx.state_dict(state))
    params, state, _ = train(params, state, grads[2:], compiled)
    expected, last, _ = train(start, fresh, grads, step)
    assert_close(params, expected, atol=1e-6)
    assert_close(gx.state_dict(state), gx.state_dict(last), atol=1e-7)


def test_a_printed_checkpoint_starts_with_the_moments():
    keys = list(gx.state_dict(gx.adam(0.1).init({"w": t(0)})))
    assert keys[:3] == ["scale_by_adam/mu/w", "scale_by_adam/nu/w", "scale_by_adam/count"]
