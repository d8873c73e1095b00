"""`init(find_ties=False)`: one tensor under two names is two weights, as in JAX."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, t

COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
TX = gx.chain(gx.clip_by_global_norm(1.0), gx.adam(0.1))


def loss(p):
    return (p["mean"] - 1).square().sum() + p["log_std"].exp().sum()


def train(params, state, donate=False):
    return TX.step(gx.grad_and_value(loss, state)(params)[0], state, params, donate=donate)


@pytest.mark.parametrize("compiler", [None, *COMPILERS])
def test_they_train_as_copies_do(compiler, fresh_compiler):
    z = t(0, 0.5)
    params = {"mean": z, "log_std": z}
    copies, state = copy_of(params), TX.init(params, find_ties=False)
    step = torch.compile(train, backend=compiler, fullgraph=True) if compiler else train
    params, state = step(*step(params, state), donate=True)
    assert_close(params, train(*train(copies, TX.init(copies)))[0])
    assert z.tolist() == [0, 0.5] and params["mean"][0] > 0 > params["log_std"][0]


@pytest.mark.parametrize("frozen", [None, "mean", "log_std"])
def test_donating_them_is_refused_by_name(frozen, backend):
    z = t(0, 0.5)
    params = {"mean": z, "log_std": z.detach()}
    state = TX.init(params, find_ties=False, frozen=frozen)
    before = copy_of((params, state))
    with pytest.raises(ValueError, match=r"one tensor under 'mean' and 'log_std'.*clone one"):
        train(params, state, donate=True)
    assert_same_bits((params, state), before)


@pytest.mark.parametrize("frozen", [None, "log_std"])
@pytest.mark.parametrize("alias", [lambda z: z, torch.detach])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_compiled_donation_is_refused_too(compiler, alias, frozen, fresh_compiler):
    z = t(0, 0.5)
    params = {"mean": z, "log_std": alias(z)}
    state = TX.init(params, find_ties=False, frozen=frozen)
    with pytest.raises(Exception, match=r"cannot donate.*'(mean|log_std)'.*'(mean|log_std)'"):
        torch.compile(train, backend=compiler, fullgraph=True)(params, state, donate=True)
    assert z.tolist() == [0, 0.5]


def test_declared_ties_still_hold():
    z, tx = t(0), gx.sgd(1.0)
    params, grads = {"a": z, "b": z, "c": z}, {"a": t(1), "b": t(2), "c": t(4)}
    state = tx.init(params, ties=[("a", "b")], find_ties=False)
    params, state = tx.step(grads, state, params)
    params, state = tx.step(grads, state, params, donate=True)
    assert params["a"] is params["b"] and (params["a"], params["c"]) == (-6, -8)
