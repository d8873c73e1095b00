"""States in torch's `scan` and `cond`."""

from functools import partial

import pytest
import torch
from torch._higher_order_ops import scan
from torch.utils._pytree import tree_map

import gradtx as gx
from tests.checks import assert_close, not_in_oldest_torch, t

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SCAN_DIFFERENTIATES = torch.__version__ >= "2.13"


@pytest.fixture(params=[None, "aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def compiled(request):
    backend = request.param
    return partial(torch.compile, fullgraph=True, backend=backend) if backend else lambda f: f


def loop(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def train(over, tx, params, xs):
    def body(carry, x):
        params, state = carry
        params, state = tx.step(params | {"w": params["w"] * x}, state, params)
        return (params, state), gx.metrics(state)["grad_norm"]

    return over(body, (params, tx.init(params)), xs)


@pytest.mark.sweep
@torch.set_grad_enabled(SCAN_DIFFERENTIATES)
def test_a_state_is_the_carry_of_scan(compiled):
    tx = gx.chain(gx.check_finite(), gx.sgd(gx.linear_schedule(0.1, 0.0, 4), momentum=0.9))
    params, xs = {"w": t(1, 2), "n": torch.tensor(1)}, t(1, torch.nan, 2, 3)
    results = (
        compiled(lambda p, xs: train(scan, tx, p, xs))(params, xs),
        train(loop, tx, params, xs),
    )
    assert_close(*((p, gx.state_dict(state), norms) for (p, state), norms in results))


@pytest.mark.sweep
def test_scan_is_differentiated_by_the_rate(compiled):
    """Or refused, where torch itself would get it wrong."""

    def final(over, w, rate):
        tx = gx.rmsprop(rate)
        return train(over, tx, {"w": w}, t(1, 2, 3).double())[0][0]["w"].sum()

    w, rate = t(1, 2).double(), torch.tensor(0.1).double().requires_grad_()
    scanned = compiled(lambda w, rate: final(scan, w, rate))
    if not SCAN_DIFFERENTIATES:
        with pytest.raises(Exception, match="scan's derivatives are wrong"):
            scanned(w, rate)
        return
    results = scanned(w, rate), final(loop, w, rate)
    assert_close(*results, rtol=1e-12)
    if getattr(compiled, "keywords", {}).get("backend") == "inductor":
        with pytest.raises(RuntimeError, match="step in a Python loop"):
            results[0].backward()
        return
    assert_close(*(torch.autograd.grad(result, rate) for result in results), rtol=1e-12)


def test_a_state_is_an_operand_of_cond(compiled):
    tx, w = gx.sgd(0.1, momentum=0.9), t(1, 2)

    def maybe(go, w, state):
        return torch.cond(
            go, lambda w, s: tx.step(w, s, w), lambda *a: tree_map(torch.clone, a), (w, state)
        )

    graph, state = compiled(maybe), tx.init(w)
    for go, expected in (True, tx.step(w, state, w)), (False, (w, state)):
        new, after = graph(torch.tensor(go), w, state)
        assert_close((new, gx.state_dict(after)), (expected[0], gx.state_dict(expected[1])))


@not_in_oldest_torch("the message of an error in a loop's body")
def test_a_window_is_refused():
    tx, w = gx.chain(gx.accumulate(2), gx.sgd(0.1)), t(1, 2)
    with pytest.raises(Exception, match="the host keeps the window's position"):
        train(scan, tx, {"w": w, "n": torch.tensor(1)}, t(1, 2))
    with pytest.raises(Exception, match="the host keeps the window's position"):
        torch.cond(torch.tensor(True), *[lambda s: tx.step(w, s, w)] * 2, (tx.init(w),))
