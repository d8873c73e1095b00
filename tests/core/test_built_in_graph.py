"""Chains that are built, initialised and tuned inside a compiled function."""

import ast
import inspect
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap

import gradtx as gx
from tests.checks import assert_close, t
from tests.transforms import catalogue

pytestmark = pytest.mark.usefixtures("fresh_compiler")
F64 = torch.float64


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def compiled(request):
    return partial(torch.compile, fullgraph=True, backend=request.param)


def seen(params, state):
    return params, gx.state_dict(state), gx.metrics(state)


def test_a_chain_is_built_initialised_and_tuned(compiled):
    def train(params, rate, decay):
        tx = gx.chain(
            gx.clip_by_global_norm(1.0),
            gx.adamw(
                gx.linear_schedule(rate, 0.0, 4),
                b1=1 - decay,
                mask=lambda p: {"w": True, "b": False},
            ),
        )
        state = gx.set_hyperparams(tx.init(params), weight_decay=decay, max_norm=2.0)
        for _ in range(2):
            params, state = tx.step(params, state, params)
        return params, state, gx.metrics(state)

    graph, params = compiled(train), {"w": t(1, 2), "b": t(3)}
    with torch._dynamo.config.patch(error_on_recompile=True):
        for values in t(0.1, 0.2), t(0.3, 0.4):
            got, expected = graph(params, *values.clone()), train(params, *values)
            assert_close((seen(*got[:2]), got[2]), (seen(*expected[:2]), expected[2]))


@pytest.mark.sweep
def test_maml_against_autograd_by_hand(compiled):
    def loss(w, x):
        return (w * x).sin().sum()

    def adapted(w, rate, x):
        tx = gx.sgd(rate, momentum=0.5)
        state = tx.init(w)
        for _ in range(2):
            w, state = tx.step(grad(loss)(w, x), state, w)
        return loss(w, x)

    def outer(w, rate, xs):
        return vmap(adapted, (None, None, 0))(w, rate, xs).mean()

    w, rate, xs = t(1, 2, dtype=F64), torch.tensor(0.1, dtype=F64), torch.randn(3, 2, dtype=F64)
    got = compiled(grad(outer, (0, 1)))(w, rate, xs)
    total = 0
    for x in xs:
        v, m = w.requires_grad_(), 0
        for _ in range(2):
            m = 0.5 * m + x * (v * x).cos()
            v = v - rate.requires_grad_() * m
        total = total + loss(v, x) / 3
    assert_close(got, torch.autograd.grad(total, (w, rate)), rtol=1e-12)


def test_a_sweep_returns_its_batch_of_states(compiled):
    def member(w, rate):
        tx = gx.adam(rate)
        w, state = tx.step(w, tx.init(w), w)
        return w, state, gx.metrics(state)["learning_rate"]

    inputs = torch.randn(3, 2), t(0.1, 0.2, 0.3)
    got, expected = compiled(vmap(member))(*inputs), vmap(member)(*inputs)
    assert_close((got[::2], got[1]._tensors), (expected[::2], expected[1]._tensors))


def test_a_step_that_builds_its_chain_needs_no_more_graphs():
    def train(params, state, rate):
        tx = gx.chain(gx.masked(gx.scale(lambda step: 1 + step), lambda p: True), gx.adam(rate))
        return tx.step(2 * params, gx.set_hyperparams(state, b1=0.5), params, donate=True)

    counter, results = CompileCounterWithBackend("aot_eager"), []
    for step in train, torch.compile(train, fullgraph=True, backend=counter):
        params = t(1, 2)
        state = gx.chain(gx.masked(gx.scale(lambda step: 1), True), gx.adam(0.0)).init(params)
        for i in range(5):
            params, state = step(params, state, torch.tensor(0.1 * i))
        results.append(seen(params, state))
    assert_close(*results)
    assert counter.frame_count == 2


@pytest.mark.sweep
def test_functions_close_over_the_graphs_tensors(compiled):
    def final(w, a, b, c):
        def update(updates, state, params, scale=b):
            return updates * scale + state, state

        tx = gx.chain(
            gx.elementwise(lambda g: g * a),
            gx.GradientTransformation(lambda p: p * c, update),
            gx.sgd(lambda step: a / (1 + step)),
        )
        return tx.step(w, tx.init(w), w)[0].sum()

    def by_hand(w, a, b, c):
        return (w - a * (w * a * b + w * c)).sum()

    inputs = t(1, 2, dtype=F64), *(torch.tensor(x, dtype=F64) for x in (0.3, 0.5, 0.7))
    assert_close(compiled(final)(*inputs), by_hand(*inputs), rtol=1e-12)
    both = [grad(f, (1, 2, 3)) for f in (final, by_hand)]
    assert_close(compiled(both[0])(*inputs), both[1](*inputs), rtol=1e-12)


class Layer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


@pytest.mark.parametrize("dynamic", [False, True])
def test_init_sees_what_eager_init_sees(dynamic):
    weight = torch.randn(3, 2).T
    params = {
        "a": Layer(weight, torch.nn.Parameter(t(1, 2), requires_grad=False)),
        "b": [weight.detach(), t(5, 6), torch.tensor(1), None],
        "c": t(7, 8).bfloat16(),
    }
    tx = gx.chain(gx.master_weights(), gx.adam(0.1))
    init = partial(tx.init, frozen="b.1")
    got = torch.compile(lambda p: init(p), fullgraph=True, backend="aot_eager", dynamic=dynamic)(
        params
    )
    assert got._plan is init(params)._plan
    assert_close(got._tensors, init(params)._tensors)


def test_what_a_graph_made_goes_on_outside_it(compiled):
    outer = gx.scale(torch.tensor(2.0))

    def start(w, rate):
        tx = gx.partition({1: gx.chain(outer, gx.adam(rate))}, 1)
        return tx, tx.init(w)

    results = []
    for make in start, compiled(start):
        w = t(1, 2)
        tx, state = make(w, torch.tensor(0.1))
        before = gx.report(state).learning_rate
        results.append((before, repr(tx), seen(*tx.step(t(3, 4), state, w, donate=True))))
    assert results[0][:2] == results[1][:2]
    assert_close(results[0][2], results[1][2])


def spelled_out():
    """The source of each entry of the catalogue, as a function."""
    for node in ast.walk(ast.parse(inspect.getsource(catalogue))):
        for key, value in (
            zip(node.keys, node.values, strict=True) if type(node) is ast.Dict else ()
        ):
            if getattr(key, "value", None) in catalogue.CATALOGUE and type(value) is ast.Call:
                yield pytest.param(
                    eval(f"lambda: {ast.unparse(value)}", vars(catalogue)), id=key.value
                )


@pytest.mark.sweep
@pytest.mark.parametrize("make", list(spelled_out()))
def test_every_transform_is_built_in_a_graph(make):
    params = {"w": torch.randn(3, 2), "b": torch.randn(2), "h": torch.randn(2)}
    state = torch.compile(lambda p: make().init(p), fullgraph=True, backend="eager")(params)
    expected = make().init(params)
    assert repr(state._stages) == repr(expected._stages)
    assert_close(gx.state_dict(state), gx.state_dict(expected))


@pytest.mark.sweep
def test_numbers_that_change_are_followed():
    def train(w, rate):
        tx = gx.sgd(rate)
        return tx.step(w, tx.init(w), w)[0]

    graph = torch.compile(train, fullgraph=True, backend="aot_eager")
    assert [graph(t(1), rate).item() for rate in (0.5, 0.25, 0.75)] == [0.5, 0.75, 0.25]
    with pytest.raises(Exception, match="learning_rate must be finite and at least 0"):
        graph(t(1), -1.0)


def test_two_donated_steps_in_one_graph(compiled):
    tx = gx.adam(0.1)

    def train(w, state):
        for _ in range(2):
            w, state = tx.step(w * w, state, w, donate=True)
        return w, state

    results = []
    for step in train, compiled(train):
        w = t(1, 2)
        first = tx.init(w)
        results.append(seen(*step(*step(w, first))))
        assert results[-1][0] is w
        with pytest.raises(RuntimeError, match="used up"):
            gx.report(first)
    assert_close(*results)
