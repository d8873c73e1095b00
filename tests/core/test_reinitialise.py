"""A chain's second `init` may reuse the work of its first. It must give a fresh chain's state."""

import gc
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close

CHAINS = {
    "adam": lambda: gx.chain(gx.scale_loss(), gx.unscale(), gx.check_finite(), gx.adam(0.1)),
    "starts": lambda: gx.adagrad(0.1, initial_accumulator_value=0.5),
    "copies": lambda: gx.chain(gx.sgd(0.1), gx.track_ema(0.9)),
    "callback": lambda: gx.adafactor(0.1),
}


def trees():
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    yield {"a": a, "b": b}
    yield {"a": a + 1, "b": b + 1}
    yield {"b": b, "a": a}
    yield OrderedDict(a=a, b=b)
    yield {"a": a, "c": b}
    yield {"a": a, "b": a}
    yield {"a": a, "b": b.double()}
    yield {"a": a, "b": b.view(3, 2)}
    yield {"a": a, "b": b.T.contiguous().T}
    yield {"a": nn.Parameter(a), "b": nn.Parameter(b, requires_grad=False)}
    yield {"a": a, "b": None}
    yield [a, b]


def trained(tx, params):
    state = tx.init(params)
    first = pytree.tree_map_only(torch.Tensor, torch.clone, gx.state_dict(state))
    grads = pytree.tree_map_only(torch.Tensor, torch.ones_like, params)
    updates, state = tx.update(grads, state, params, donate=True)
    return first, updates, gx.state_dict(state)


@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_after_another_tree_it_is_a_fresh_chains(make, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx = make()
    for tree in trees():
        trained(tx, next(trees()))
        for _ in range(2):
            mine, fresh = trained(tx, tree), trained(make(), tree)
            assert repr(mine) == repr(fresh)


def test_overlapping_leaves_are_still_refused():
    tx, flat = gx.adam(0.1), torch.zeros(8)
    tx.init([flat[:4], flat[4:]])
    with pytest.raises(ValueError, match="overlap"):
        tx.init([flat[:4], flat[2:6]])


def test_members_get_their_own_state():
    tx, params = gx.adam(0.1), torch.randn(3, 4)
    tx.init(params[0])
    assert_close(*(pytree.tree_leaves(vmap(x.init)(params)) for x in (tx, gx.adam(0.1))))
    assert_close(*(pytree.tree_leaves(x.init(params[0])) for x in (tx, gx.adam(0.1))))


def test_the_chain_is_not_kept_alive():
    tx, params = gx.adam(0.1), torch.ones(3)
    tx.step(params, tx.init(params), params)
    chain = weakref.ref(tx._chain)
    del tx
    for n in range(4, 40):  # Recent plans are kept for a while.
        gx.sgd(0.1).init(torch.ones(n))
    gc.collect()
    assert chain() is None
