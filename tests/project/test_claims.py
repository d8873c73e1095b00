"""The README's table of what gradtx does and its peers do not, row by row."""

import inspect
import math

import pytest
import torch
from torch.func import grad, vmap

import gradtx as gx
from tests.checks import assert_close, feed, t

jax, optax, torchopt = map(pytest.importorskip, ("jax", "optax", "torchopt"))
jnp = jax.numpy


def test_it_says_which_leaf_made_it_skip():
    """Whichever leaf was bad, the peers that skip at all are left in the same state."""
    found = []
    for bad in "ab":
        grads = {name: t(math.nan if name == bad else 1) for name in "ab"}
        assert gx.report(feed(gx.check_finite(), [grads])[1]).offenders[0].path == bad
        tx, arrays = (
            optax.apply_if_finite(optax.sgd(0.1), 9),
            jax.tree.map(jnp.asarray, {k: x.numpy() for k, x in grads.items()}),
        )
        scaler, params = torch.amp.GradScaler("cpu"), [t(1).requires_grad_() for _ in grads]
        for param, gradient in zip(params, grads.values(), strict=True):
            param.grad = scaler.scale(gradient)
        scaler.step(torch.optim.SGD(params)), scaler.update()
        found.append(repr((tx.update(arrays, tx.init(arrays))[1], scaler.state_dict())))
    assert found[0] == found[1]
    assert not [name for name in dir(torchopt) if "finite" in name or "skip" in name]


def test_adams_meta_gradient_at_a_zero_gradient():
    def slope(update):
        g = t(0).requires_grad_()
        return torch.autograd.grad(update(g).sum(), g)[0].item()

    def stock(g):
        param = t(1).requires_grad_().clone()
        optimizer = torch.optim.Adam([t(1)], differentiable=True)
        optimizer.param_groups[0]["params"], param.grad = [param], g
        optimizer.step()
        return param

    ours, theirs, jaxs = (
        gx.adam(0.1),
        torchopt.adam(0.1, moment_requires_grad=True),
        optax.adam(0.1),
    )
    assert math.isfinite(slope(lambda g: ours.update(g, ours.init(g))[0]))
    assert math.isnan(slope(lambda g: theirs.update(g, theirs.init(g), inplace=False)[0]))
    assert math.isnan(slope(stock))
    assert math.isnan(jax.grad(lambda g: jaxs.update(g, jaxs.init(g))[0])(0.0))


def test_vmap_over_learning_rates():
    def updated(make, g, **options):
        return lambda rate: (tx := make(rate)).update(g, tx.init(g), **options)[0]

    rates = t(0.25, 0.5)
    assert_close(vmap(updated(gx.sgd, t(1)))(rates), -rates[:, None])
    assert_close(grad(lambda rate: updated(gx.sgd, t(1))(rate)[0])(rates[0]).item(), -1.0)
    assert jax.vmap(updated(optax.sgd, 1.0))(rates.numpy()).tolist() == [-0.25, -0.5]
    for peer in updated(torchopt.sgd, t(1), inplace=False), lambda lr: torch.optim.SGD([t(1)], lr):
        with pytest.raises(RuntimeError, match="vmap"):
            vmap(peer)(rates)


def test_micro_batches_are_weighted():
    extras, grads = [{"weight": 1}, {"weight": 3}], [t(4), t(8)]
    assert feed(gx.accumulate(2), grads, extras=extras)[0][1] == 7
    tx = optax.MultiSteps(optax.with_extra_args_support(optax.identity()), 2)
    state = tx.init(jnp.zeros(1))
    for gradient, extra in zip(grads, extras, strict=True):
        update, state = tx.update(gradient.numpy(), state, **extra)
    assert update == 6
    assert not [name for name in dir(torchopt) + dir(torch.optim) if "accumul" in name.lower()]


def test_eight_bit_moments():
    for make in gx.adam, gx.lion, gx.adan, gx.adagrad:
        saved = gx.state_dict(gx.store_moments(make(0.1), 8).init(torch.zeros(4096)))
        assert {x.dtype for x in saved.values() if x.numel() == 4096} >= {torch.uint8}
    for adam in optax.adam, torchopt.adam, torch.optim.Adam:
        narrowing = [
            name for name in inspect.signature(adam).parameters if "dtype" in name or "bit" in name
        ]
        assert narrowing in ([], ["mu_dtype"])  # A plain cast, of one moment.
