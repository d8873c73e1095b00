"""Under `vmap` and `grad`, plain torch takes shortcuts. They must change no number."""

import math

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, t

SHAPES = {"a": (2, 4), "b": (3,), "c": (), "d": (0,), "e": (8,), "f": (2, 3)}


@pytest.mark.parametrize("rare", [1.0, 0.0, 3e38, -math.inf, math.nan])
@pytest.mark.parametrize(
    "tx", [gx.adam(0.1, eps=0.0), gx.adamw(0.1, eps_root=0.5), gx.sgd(1e39, momentum=0.5)]
)
def test_rare_values_give_what_an_ordinary_step_gives(tx, rare, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    params, grads = ({k: 1 + torch.rand(shape) for k, shape in SHAPES.items()} for _ in range(2))
    params["f"], grads["b"][1] = params["f"].T.contiguous().T, rare

    def train(grads):
        new, state = tx.step(grads, tx.init(params), params)
        new, state = tx.step(grads, state, new)
        return new, pytree.tree_leaves(state)

    ones = pytree.tree_map(torch.ones_like, grads)
    batch = vmap(train)(pytree.tree_map(lambda *x: torch.stack(x), ones, grads))
    expected = train(grads)
    assert_close(pytree.tree_map(lambda x: x[1], batch), expected)
    assert_close(train({k: g.clone().requires_grad_() for k, g in grads.items()}), expected)


def by_hand(rate, grads):
    param, mu, nu = 0, 0, 0
    for n, g in enumerate(grads, 1):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g * g
        param = param - rate * mu / (1 - 0.9**n) / ((nu / (1 - 0.999**n)).sqrt() + 1e-8)
    return param.sum()


def by_gradtx(rate, grads):
    tx, param = gx.adam(1.0), torch.zeros_like(grads[0])
    state = gx.set_hyperparams(tx.init(param), learning_rate=rate)
    for g in grads:
        param, state = tx.step(g, state, param)
    return param.sum()


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: grad(f, (0, 1)),
        lambda f: lambda *x: jvp(f, x, x)[1],
        # The rate is differentiated only by the outer transform, the gradients by the inner.
        lambda f: grad(lambda rate, grads: grad(f, 1)(rate, grads).square().sum()),
        lambda f: grad(lambda rate, grads: vmap(f, (None, 1))(rate, grads).sum(), (0, 1)),
    ],
)
def test_no_derivative_is_lost_on_the_host(derivative):
    inputs = torch.tensor(0.1).double(), torch.randn(3, 2, 2).double()
    assert_close(derivative(by_gradtx)(*inputs), derivative(by_hand)(*inputs), 1e-9, 1e-12)


def test_a_zero_gradient_in_one_member_has_a_finite_derivative():
    total = grad(lambda grads: vmap(by_gradtx, (None, 0))(0.1, grads).sum())
    assert_close(total(t(0, 1).double().view(2, 1, 1)).flatten(), t(-1e7, -1e-9), 1e-5)


def test_a_differentiated_step_takes_few_operations():
    tx, params = gx.adam(0.1), {k: torch.ones(8, 8, requires_grad=True) for k in "abcd"}
    state = tx.init(params)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        tx.step(params, state, params)
    assert sum(event.cpu_parent is None for event in profiler.events()) <= 60


@pytest.mark.parametrize("rates", [[[0.1, 0.1], [0.1, 0.1]], [[0.1, 0.1], [0.1, 0.3]]])
@pytest.mark.parametrize("spoiled", [False, True])
def test_members_whose_numbers_agree_or_differ_step_as_they_do_alone(rates, spoiled):
    tx, grads = gx.chain(gx.check_finite(), gx.adam(1.0)), torch.randn(3, 2, 2, 4)
    grads[0, 1, 0, 0] = math.nan if spoiled else 1  # That member's count falls behind.

    def train(rate, grads):
        params = torch.zeros_like(grads[0])
        state = gx.set_hyperparams(tx.init(params), learning_rate=rate)
        for g in grads:
            params, state = tx.step(g, state, params)
        return params

    rates = torch.tensor(rates)
    together = vmap(vmap(train, (0, 1)), (1, 2), 1)(rates, grads)
    alone = [[train(rates[i, j], grads[:, i, j]) for j in range(2)] for i in range(2)]
    assert_close(together, torch.stack([torch.stack(row) for row in alone]))
