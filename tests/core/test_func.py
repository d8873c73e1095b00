"""Under torch.func: vmap, and differentiating through steps."""

import math

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, t

F64 = torch.float64


def first_update(tx):
    return lambda g: tx.update(g, tx.init(torch.zeros_like(g)))[0]


@pytest.mark.parametrize(
    "jacobian", [jacrev, jacfwd, lambda f: lambda x: torch.autograd.functional.jacobian(f, x)]
)
def test_derivatives_at_the_awkward_points(jacobian):
    assert_close(jacobian(first_update(gx.adam(0.1)))(t(0, dtype=F64)), t(-1e7, dtype=F64)[None])
    clip = jacobian(first_update(gx.clip_by_global_norm(1.0)))
    assert_close(clip(t(0, 0, dtype=F64)), torch.eye(2))
    assert_close(clip(t(3, 4, dtype=F64)), torch.tensor([[0.128, -0.096], [-0.096, 0.072]]))


@pytest.mark.parametrize("ord", [1, 2, 3, math.inf])
@pytest.mark.parametrize("optimizer", [gx.adamw, gx.lamb])
def test_gradcheck_through_clipping_and_adam(ord, optimizer):
    def train(start, grads, rate, limit, weight):
        tx = gx.chain(
            gx.accumulate(2),
            gx.check_finite(),
            gx.clip_by_global_norm(limit, ord=ord),
            optimizer(rate),
        )
        params = {"a": start[:2], "b": start[2:]}
        state = tx.init(params)
        for i, g in enumerate(grads):
            params, state = tx.step({"a": g[:2], "b": g[2:]}, state, params, weight=weight + i)
        return torch.cat([params["a"], params["b"]])

    inputs = torch.randn(3), torch.randn(4, 3), *t(0.1, 0.3, 2)
    assert torch.autograd.gradcheck(
        train, [x.double().requires_grad_() for x in inputs], fast_mode=True
    )


def test_a_skipped_step_keeps_nan_out_of_the_rates_gradient():
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adam(1.0))

    def final(rate, grads):
        param, state = t(1), gx.set_hyperparams(tx.init(t(1)), learning_rate=rate)
        for g in grads:
            param, state = tx.step(t(g), state, param)
        return param.sum()

    assert_close(grad(final)(torch.tensor(0.1), [2, math.nan, 2]), torch.tensor(-2.0))


def test_maml_matches_the_derivative_by_hand():
    tx, start = gx.sgd(0.1), t(1, 2).double()

    def adapted(w, create_graph=None):
        state = tx.init(w)
        for _ in range(3):
            grads, _ = gx.grad_and_value(lambda w: (w**2).sum(), state, create_graph=create_graph)(
                w
            )
            w, state = tx.step(grads, state, w)
        return w.sum()

    assert_close(grad(adapted)(start), torch.full((2,), 0.8**3))
    leaf = start.clone().requires_grad_()
    assert_close(torch.autograd.grad(adapted(leaf * 1, True), leaf)[0], torch.full((2,), 0.8**3))
    assert_close(torch.autograd.grad(adapted(leaf * 1, False), leaf)[0], torch.ones(2))
    with pytest.raises(ValueError, match="create_graph"):
        adapted(leaf * 1)


def test_members_have_their_own_rate_norm_scale_and_skip():
    tx = gx.chain(
        gx.scale_loss(2.0),
        gx.unscale(),
        gx.check_finite(),
        gx.clip_by_global_norm(1.0),
        gx.sgd(1.0),
    )
    params = torch.zeros(3, 2)
    state = vmap(lambda p, rate: gx.set_hyperparams(tx.init(p), learning_rate=rate))(
        params, t(1, 2, 3)
    )
    grads = torch.tensor([[6, 8], [math.nan, 0], [1, 0]])
    params, state = vmap(tx.step)(grads, state, params)
    assert_close(params, torch.tensor([[-0.6, -0.8], [0, 0], [-1.5, 0]]))
    numbers = gx.metrics(state)
    assert (numbers["step"].tolist(), numbers["loss_scale"].tolist()) == ([1, 0, 1], [2, 1, 2])
    assert_close(numbers["grad_norm"], t(5, math.nan, 0.5))
    assert gx.report(pytree.tree_map(lambda x: x[1], state)).reason == "nonfinite"
    with pytest.raises(ValueError, match="under vmap"):
        gx.report(state)
    with pytest.raises(ValueError, match="donate=False"):
        vmap(lambda *a: tx.step(*a, donate=True))(grads, state, params)


def test_per_sample_clipping():
    tx, weight, xs = gx.clip_by_global_norm(1.0), {"w": torch.randn(3)}, torch.randn(5, 3)
    state = tx.init(weight)

    def clipped(x):
        return tx.update(gx.grad_and_value(lambda p: p["w"] @ x, state)(weight)[0], state)[0]["w"]

    assert_close(vmap(clipped)(xs), xs / xs.norm(dim=1, keepdim=True).clamp(min=1))
    assert_close(vmap(gx.global_norm)(xs), xs.norm(dim=1))


def test_ties_are_found_under_vmap():
    tx, weight = gx.sgd(1.0), torch.zeros(2, 1)
    grads = {"a": torch.ones(2, 1), "b": 2 * torch.ones(2, 1)}
    new = vmap(lambda g, p: tx.step(g, tx.init(p), p)[0])(
        grads, {"a": weight, "b": weight.detach()}
    )
    assert new["a"].tolist() == new["b"].tolist() == [[-3], [-3]]


def test_leaves_that_come_to_require_grad_are_noticed():
    x = t(3, 4)
    assert not gx.global_norm([x]).requires_grad
    x.requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert not gx.global_norm([x]).requires_grad
        assert_close(torch.autograd.grad(gx.global_norm([x]), x)[0], t(0.6, 0.8))
