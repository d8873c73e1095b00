"""Switching from torch's optimizers to a chain, and back."""

from functools import partial

import pytest
import torch
from torch import optim

import gradtx as gx
from tests.bridge.twins import (
    ADAMW,
    PAIRS,
    assert_same_weights,
    net,
    scalars,
    step_with,
    through_a_file,
    torch_adamw,
    train,
)
from tests.checks import assert_close, assert_same_bits, copy_of

pytestmark = pytest.mark.usefixtures("plain_torch")


def groups(model):
    return [{"params": model.a.parameters(), "lr": 0.02}, {"params": model.b.parameters()}]


@pytest.mark.parametrize("name", PAIRS)
def test_there_and_back_equals_never_switching(name):
    tx, theirs = PAIRS[name]

    def run(switching):
        model = net("ab")
        optimizer = theirs(groups(model))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        train(model, optimizer, range(3), scheduler, missing=["b.bias"])
        for part in range(3, 6), range(6, 9):
            if switching:
                old, ours = optimizer, isinstance(optimizer, gx.Optimizer)
                params = [{"params": model[x].parameters()} for x in "ab"]
                optimizer = theirs(params) if ours else gx.Optimizer(params, tx)
                if ours:
                    old.copy_to(optimizer)
                else:
                    optimizer.load_state_dict(through_a_file(old.state_dict()))
                scheduler.optimizer = optimizer
            train(model, optimizer, part, scheduler, missing=["a.weight"] * (part[0] == 3))
        assert optimizer.param_groups[0]["initial_lr"] == 0.02
        return model

    assert_same_weights(run(True), run(False))


def test_the_momentum_of_gx_rmsprop_is_converted():
    tx = gx.rmsprop(0.1, 0.99, eps_in_sqrt=False, momentum=0.5)
    model, expected = net(), net()
    theirs = optim.RMSprop(model.parameters(), 0.1, momentum=0.5)
    train(model, theirs, range(2))
    ours = gx.Optimizer(model, tx)
    ours.load_state_dict(theirs.state_dict())
    train(model, ours, range(2, 4))
    ours.copy_to(theirs)
    train(model, theirs, range(4, 6))
    train(expected, optim.RMSprop(expected.parameters(), 0.1, momentum=0.5), range(6))
    assert_same_weights(model, expected)


def oblong():
    torch.manual_seed(0)
    sizes = (4, 16), (16, 4)
    return torch.nn.Sequential(*(torch.nn.Linear(*s, False, dtype=torch.float64) for s in sizes))


@pytest.mark.parametrize("rms", [None, 0.2])
def test_muon(rms):
    muon = partial(optim.Muon, lr=0.02, adjust_lr_fn=rms and "match_rms_adamw")
    model, expected = oblong(), oblong()
    theirs, never = muon(model.parameters()), muon(expected.parameters())
    train(model, theirs, range(3))
    ours = gx.Optimizer(model, gx.muon(0.5, consistent_rms=rms, layout="torch"))
    ours.load_state_dict(theirs.state_dict())
    train(model, ours, range(3, 5))
    ours.copy_to(theirs)
    train(model, theirs, range(5, 7))
    train(expected, never, range(7))
    assert_close(theirs.state_dict()["state"], never.state_dict()["state"], rtol=1e-10)
    # torch orthogonalises in bfloat16, which moves a step by a few per cent.
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0.02 * 0.1)


def test_muon_says_where_it_differs():
    model = oblong()
    saved, muon = optim.Muon(model.parameters()).state_dict(), partial(gx.muon, layout="torch")
    for tx in gx.muon(0.1, layout="optax"), muon(0.1, consistent_rms=0.2):
        with pytest.raises(ValueError, match=r'layout="torch"|consistent_rms=None'):
            gx.Optimizer(model, tx).load_state_dict(saved)
    for tx in muon(0.1, ns_steps=3), muon(0.1, preconditioning="aol"):
        with pytest.raises(ValueError, match=r"Muon is the stages .*frobenius"):
            gx.Optimizer(model, tx).load_state_dict(saved)


WRONG = {
    "Adam's decay into adamw": (ADAMW, partial(optim.Adam, weight_decay=0.1)),
    "AdamW into L2 decay": (PAIRS["Adam"][0], torch_adamw),
    "SGD into adam": (gx.adam(0.1), optim.SGD),
    "Adam into sgd": (gx.sgd(0.1, 0.9), optim.Adam),
    "Adam into lion": (gx.lion(0.1), optim.Adam),
    "Adam with more momentum": (gx.chain(gx.adam(0.1), gx.trace(0.9)), optim.Adam),
    "amsgrad": (gx.adam(0.1), partial(optim.Adam, amsgrad=True)),
    "RAdam": (gx.adam(0.1), optim.RAdam),
    "nesterov": (gx.sgd(0.1, 0.9), partial(optim.SGD, momentum=0.9, nesterov=True)),
    "dampening": (gx.sgd(0.1, 0.9), partial(optim.SGD, momentum=0.9, dampening=0.1)),
    "eps in the root": (gx.rmsprop(0.1), optim.RMSprop),
    "centered": (gx.rmsprop(0.1, eps_in_sqrt=False), partial(optim.RMSprop, centered=True)),
    "lr_decay": (gx.adagrad(0.1), partial(optim.Adagrad, lr_decay=0.1)),
}


def assert_refused(call, optimizer, match=None):
    before = copy_of(optimizer.state_dict())
    with pytest.raises(ValueError, match=match):
        call()
    assert_same_bits(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pairing_is_refused_and_changes_nothing(name):
    model = net("a")
    ours, theirs = gx.Optimizer(model, WRONG[name][0]), WRONG[name][1](model.parameters())
    train(model, ours, [0])
    train(model, theirs, [1])
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours)
    assert_refused(lambda: ours.copy_to(theirs), theirs)


def test_state_that_does_not_fit_is_named(caplog):
    model, other = net("ab"), net("ab")
    other["b"] = torch.nn.Linear(3, 4).double()
    theirs, ours = torch_adamw(model.named_parameters()), gx.Optimizer(other, ADAMW)
    train(model, theirs, [0])
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, r"mu/b\.weight")
    ours = gx.Optimizer(net("a"), ADAMW)
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, r"b\.weight")
    ours.load_state_dict(theirs.state_dict(), strict=False)
    assert "dropped" in caplog.text and "b.weight" in caplog.text
    ours = gx.Optimizer(model, gx.adam(0.1))
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, "add_decayed_weights")


@pytest.mark.parametrize("named", [False, True])
def test_a_module_takes_the_state_of_a_partly_frozen_model(named):
    model, expected = net("cba" if named else "abc"), net()
    model.a.requires_grad_(False)
    expected.a.requires_grad_(False)
    theirs = torch_adamw(expected.named_parameters() if named else expected.parameters())
    train(expected, theirs, range(2))
    model.load_state_dict(expected.state_dict())
    ours = gx.Optimizer(model, ADAMW)
    for _ in range(2):  # The second time, the layer has joined its group late.
        ours.load_state_dict(theirs.state_dict())
        train(model.requires_grad_(), ours, range(2, 4))
        train(expected.requires_grad_(), theirs, range(2, 4))
    assert_same_weights(model, expected)


def test_loaded_momentum_survives_a_change_before_the_first_step():
    model = scalars(a=0.0, b=0.0)
    theirs = optim.SGD([model.a], 1.0, 0.5)
    ours = gx.Optimizer([model.a], gx.sgd(1.0, 0.5))
    step_with(model, theirs, a=1)
    ours.load_state_dict(theirs.state_dict())
    ours.add_param_group({"params": [model.b]})
    step_with(model, ours, a=0)
    assert model.a.item() == -1.5


def test_an_average_starts_at_the_weights_of_the_resumed_run():
    model = scalars(w=0.0)
    ours = gx.Optimizer(model, gx.chain(gx.adam(1.0), gx.track_ema(0.5)))
    theirs = optim.Adam(model.parameters(), 1.0)
    step_with(model, theirs, w=1)
    ours.load_state_dict(theirs.state_dict())
    step_with(model, ours, w=1)
    assert gx.ema_params(ours)["w"].item() == pytest.approx(-1.5)


def test_a_mask_goes_back_as_groups():
    model, other = net(), net()
    ours = gx.Optimizer(model, gx.adamw(0.1, weight_decay=0.3, mask="*.weight"))
    train(model, ours, range(2))
    lumped = optim.AdamW(model.parameters())
    assert_refused(lambda: ours.copy_to(lumped), lumped, "weight_decay differs")
    other.load_state_dict(model.state_dict())
    named = list(other.named_parameters())
    theirs = optim.AdamW([{"params": named[::2]}, {"params": named[1::2]}])
    ours.copy_to(theirs)
    train(model, ours, [2])
    train(other, theirs, [2])
    assert_same_weights(model, other)


def test_complex_moments_are_refused():
    model = scalars(torch.complex128, w=1j)
    ours, theirs = gx.Optimizer(model, ADAMW), torch_adamw(model.parameters())
    step_with(model, theirs, w=1 + 3j)
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, "imaginary")


def test_adagrads_eps_is_squared_and_back():
    model = net()
    ours, theirs = gx.Optimizer(model, gx.adagrad(0.1)), optim.Adagrad(model.parameters(), eps=0.25)
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["eps"] == 0.0625
    ours.copy_to(theirs := optim.Adagrad(model.parameters()))
    assert theirs.param_groups[0]["eps"] == 0.25
