"""An autograd graph that grows by mistake is refused, and one that is meant is not."""

import pytest
import torch
from torch.func import grad, stack_module_state, vmap

import gradtx as gx


def loss(params):
    return sum((p[:2] - 1).square().sum() for p in params.values())


def own_parameters(size=2):
    return dict(torch.nn.ParameterDict({"w": torch.zeros(size)}).named_parameters())


def stepped(tx, params, state):
    return tx.step(grad(loss)(params), state, params)


def updated(tx, params, state):
    updates, state = tx.update(grad(loss)(params), state)
    return gx.apply_updates(params, updates), state


def train(params, step=stepped, rate=0.01, steps=105):
    tx = gx.sgd(rate)
    state = tx.init(params)
    for _ in range(steps):
        params, state = step(tx, params, state)
    return params


@pytest.mark.parametrize("step", [stepped, updated])
def test_it_is_refused(step):
    with pytest.raises(RuntimeError, match=r"has grown for 100 steps.*gx\.params\(model\)"):
        train(own_parameters(), step)


def test_an_ensemble_of_stacked_modules_is_refused_until_it_is_detached():
    def ensemble(params):
        tx = gx.sgd(0.01)
        state = vmap(tx.init)(params)
        for _ in range(105):
            params, state = vmap(lambda p, s: stepped(tx, p, s))(params, state)
        return params

    stacked = stack_module_state([torch.nn.Linear(2, 2) for _ in range(2)])[0]
    with pytest.raises(RuntimeError, match="stack_module_state"):
        ensemble(stacked)
    assert ensemble({k: x.detach() for k, x in stacked.items()})["bias"].grad_fn is None


@pytest.mark.sweep
def test_a_large_model_is_refused_sooner():
    with pytest.raises(RuntimeError, match="has grown for 6 steps"):
        train(own_parameters(12 << 20), steps=6)


def test_the_cure_keeps_no_graph():
    assert train(gx.params(torch.nn.Linear(2, 2)), steps=2)["weight"].grad_fn is None
    with pytest.raises(ValueError, match=r"gx\.params\(model\)"):
        train(own_parameters(), lambda tx, p, state: tx.step(grad(loss)(p), state, p, donate=True))


def asked_for(tx, params, state):
    return tx.step(gx.grad_and_value(loss, state, create_graph=True)(params)[0], state, params)


def truncated(tx, params, state):
    return stepped(tx, {"w": torch.nn.Parameter(params["w"].detach())}, state)


MEANT = {
    "a short inner loop": lambda: [train(own_parameters(), steps=21) for _ in range(5)][-1],
    "create_graph": lambda: train(own_parameters(), asked_for),
    "a learned rate": lambda: train(own_parameters(), rate=torch.nn.Parameter(torch.tensor(0.01))),
    "a learned start": lambda: train({"w": torch.zeros(2, requires_grad=True)}),
    "a graph that is cut": lambda: train(own_parameters(), truncated),
}


@pytest.mark.parametrize("case", MEANT)
def test_those_who_mean_it_go_on(case):
    assert MEANT[case]()["w"].grad_fn is not None
