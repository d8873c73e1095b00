"""Parameters that come, go, freeze, move, or have no gradient."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradtx as gx
from tests.bridge.twins import (
    ADAMW,
    assert_like_torch,
    assert_same_weights,
    give_grads,
    net,
    scalars,
    step_with,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("plain_torch")


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.parameters, nn.Module.named_parameters])
def test_freezing_and_unfreezing(form):
    def program(model, build):
        model.a.requires_grad_(False)
        optimizer = build(form(model))
        for step, (layer, trains) in enumerate(zip("cbab", (True, False, True, True), strict=True)):
            model[layer].requires_grad_(trains)
            train(model, optimizer, [2 * step, 2 * step + 1])

    assert_like_torch(program)


@pytest.mark.parametrize("frozen", ["a", "b", "ab"])
def test_a_frozen_group_follows_its_scheduler(frozen):
    def program(model, build):
        for name in frozen:
            model[name].requires_grad_(False)
        optimizer = build([{"params": model[name].parameters()} for name in "ab"])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        train(model, optimizer, range(2), scheduler)
        model.requires_grad_()
        train(model, optimizer, range(2, 4), scheduler)

    assert_like_torch(program)


@pytest.mark.parametrize("form", [nn.Module.parameters, nn.Module.named_parameters])
def test_add_param_group(form):
    def program(model, build):
        optimizer = build(form(model.a))
        for step, name in enumerate("bc"):
            optimizer.param_groups[0]["lr"] /= 2
            train(model, optimizer, [step])
            optimizer.add_param_group({"params": form(model[name]), "eps": 0.1})
        train(model, optimizer, range(2, 4))
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        train(model, optimizer, [4])

    assert_like_torch(program)


def test_a_modules_unfrozen_layers_can_get_groups_of_their_own():
    def program(model, build):
        model.requires_grad_(False).c.requires_grad_()
        ours = isinstance(build(model), gx.Optimizer)
        optimizer = build(model if ours else model.c.parameters())
        train(model, optimizer, range(2))
        model.requires_grad_()
        for name, lr in ("a", 0.01), ("b", 0.02):
            optimizer.add_param_group({"params": model[name].parameters(), "lr": lr})
        train(model, optimizer, range(2, 4))

    assert_like_torch(program)


def test_a_group_that_is_refused_is_not_added():
    def program(model, build):
        optimizer = build(model.a.parameters())
        train(model, optimizer, [0])
        with pytest.raises(ValueError, match="more than one"):
            optimizer.add_param_group({"params": model.parameters()})
        if isinstance(optimizer, gx.Optimizer):
            with pytest.raises(ValueError, match=r"gx\.trace"):
                optimizer.add_param_group({"params": model.b.parameters(), "momentum": 0.9})
        train(model, optimizer, [1])
        optimizer.add_param_group({"params": model.b.parameters()})
        train(model, optimizer, [2])

    assert_like_torch(program)


def test_a_parameter_taken_out_of_its_group_stays_out():
    def program(model, build):
        optimizer = build(model)
        train(model, optimizer, [0])
        del optimizer.param_groups[0]["params"][1]
        for step in range(1, 4):
            model.c.requires_grad_(step % 2 == 0)
            train(model, optimizer, [step])

    assert_like_torch(program)


def test_replaced_and_added_layers_train():
    model = net("ab")
    optimizer = gx.Optimizer(model, gx.adam(0.1))
    train(model, optimizer, range(2))
    model["b"], model["c"] = nn.Linear(3, 5).double(), nn.Linear(2, 2).double()
    before = copy.deepcopy(model)
    step_with(model, optimizer, **{"b.weight": 1, "c.bias": 1})
    assert torch.allclose(model.b.weight, before.b.weight - 0.1)
    assert torch.allclose(model.c.bias, before.c.bias - 0.1)


def test_a_replaced_layer_of_the_same_shape_trains():
    model = net()
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    train(model, optimizer, [0])
    model["b"] = net().b
    step_with(model, optimizer, **{"b.bias": 1})
    assert torch.equal(model.b.bias, net().b.bias - 1)


@pytest.mark.parametrize("how", ["assign", "to_empty", "groups"])
def test_an_optimizer_made_on_a_meta_model_trains(how):
    model, expected = net().to("meta"), net()
    tx = gx.chain(gx.adamw(0.5, weight_decay=0.1), gx.track_ema(0.5))
    optimizer = gx.Optimizer(model.parameters() if how == "groups" else model, tx)
    optimizer.param_groups[0]["lr"] = 0.1
    if how == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(net().state_dict(), assign=how != "to_empty")
    if how == "groups":
        optimizer.param_groups[0]["params"] = list(model.parameters())
    train(model, optimizer, range(3))
    train(expected, torch.optim.AdamW(expected.parameters(), 0.1, weight_decay=0.1), range(3))
    assert_same_weights(model, expected)


@pytest.mark.parametrize("resumed", [False, True])
def test_master_weights_go_on_in_another_dtype(resumed):
    model, tx = scalars(torch.float32, w=2.0), gx.chain(gx.sgd(2**-10, 0.0), gx.master_weights())
    optimizer = gx.Optimizer(model, tx)
    step_with(model, optimizer, w=1024)
    saved = optimizer.state_dict()
    model.bfloat16()
    if resumed:
        optimizer = gx.Optimizer(model, tx)
        optimizer.load_state_dict(saved)
    for _ in range(16):  # Each of these is too small for bfloat16.
        step_with(model, optimizer, w=1)
    assert (model.w.item(), gx.report(optimizer).step) == (1 - 2**-6, 17)
    step_with(model.float(), optimizer, w=16)
    assert model.w.item() == 1 - 2**-5


def test_a_parameter_has_its_own_count(cpu_backend):
    model = scalars(early=0.0, late=0.0)
    optimizer = gx.Optimizer(model, gx.adam(0.1))
    for step in range(220):
        step_with(model, optimizer, early=1, **({"late": 1} if step >= 200 else {}))
    assert model.late.item() == pytest.approx(-2)


def test_a_parameter_named_count_stops_no_count():
    model = scalars(count=0.0, w=1.0)
    optimizer = gx.Optimizer(model, gx.adam(0.1))
    for _ in range(3):
        step_with(model, optimizer, w=1)
    assert model.w.item() == pytest.approx(0.7)


@pytest.mark.parametrize("others", [{}, {"other": 1}])
def test_only_none_in_a_whole_window_counts_as_none(others):
    model = scalars(w=1.0, other=0.0)
    optimizer = gx.Optimizer(model, gx.chain(gx.accumulate(2), ADAMW), own_loop=True)
    for grads in [{"w": 1}] + [{}] * 7:
        step_with(model, optimizer, **grads, **others)
    assert model.w.item() == pytest.approx(0.89)


def test_a_weight_without_a_gradient_is_not_touched(cpu_backend):
    model = scalars(w=1.0)
    model.big = nn.Parameter(torch.ones(2**19, dtype=torch.float64))
    optimizer = gx.Optimizer(model, ADAMW)
    step_with(model, optimizer, w=1, big=1)
    step_with(model, optimizer, w=1)
    version, before = model.big._version, model.big.detach().clone()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step_with(model, optimizer, w=1)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**16
    assert model.big._version == version and torch.equal(model.big, before)


def test_tied_weights_are_one_parameter():
    def tied():
        model = net()
        model.b.weight = model.a.weight
        return model

    assert_like_torch(lambda model, build: train(model, build(model), range(3)), make=tied)


@pytest.mark.parametrize(
    "reset",
    [
        lambda optimizer, _: optimizer.state.clear(),
        lambda optimizer, p: optimizer.state.pop(p),
        lambda optimizer, p: optimizer.state[p].clear(),
        lambda optimizer, _: setattr(optimizer, "state", type(optimizer.state)(dict)),
    ],
)
def test_state_that_a_host_removes_starts_afresh(reset):
    def program(model, build):
        optimizer = build(model)
        train(model, optimizer, range(3))
        reset(optimizer, model.a.weight)
        train(model, optimizer, range(3, 6))

    assert_like_torch(program)


def test_an_entry_that_the_chain_would_not_read_is_refused():
    model = net()
    optimizer = gx.Optimizer(model, ADAMW)
    optimizer.state[model.a.bias]["square_avg"] = torch.ones(3)
    with pytest.raises(ValueError, match="square_avg"):
        train(model, optimizer, [0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: [{"params": m[x].parameters()} for x in m]]
)
def test_a_copy_goes_on_by_itself(clone, form):
    model = net()
    model.c.requires_grad_(False)
    optimizer = gx.Optimizer(form(model), ADAMW)
    optimizer.param_groups[0]["lr"] = 0.03
    train(model, optimizer, range(2))
    assert optimizer.state
    twin = clone((model, optimizer))
    for pair in twin, (model, optimizer):
        pair[0].requires_grad_()
        train(*pair, range(2, 4))
    assert_same_weights(twin[0], model)


def test_it_takes_the_keywords_of_init():
    model = scalars(a=0.0, b=0.0, c=0.0, d=0.0)
    optimizer = gx.Optimizer(
        model, gx.sgd(1.0, 0.5), frozen="a", ties=[("b", "c")], tied_grads="sum"
    )
    step_with(model, optimizer, a=1, b=1, c=2, d=4)
    optimizer.load_state_dict(optimizer.state_dict())
    step_with(model, optimizer, b=0, c=0)
    assert [p.item() for p in model.parameters()] == [0, -4.5, -4.5, -4]
    with pytest.raises(TypeError, match="'lr'"):
        gx.Optimizer(model, ADAMW, lr=0.1)


def test_averaged_swaps_the_average_in_and_out():
    model = scalars(w=0.0)
    optimizer = gx.Optimizer(model, gx.chain(gx.sgd(1.0), gx.track_ema(0.99)))
    gx.assign(model, {"w": torch.tensor([5.0])})
    with optimizer.averaged():
        assert model.w.item() == 5
    step_with(model, optimizer, w=1)
    with pytest.raises(RuntimeError, match="averaged"), optimizer.averaged():
        assert model.w.item() == gx.ema_params(optimizer)["w"].item() == pytest.approx(4.99)
        optimizer.step()
    assert model.w.item() == 4
    with pytest.raises(ValueError, match="track_ema"), gx.Optimizer(model, ADAMW).averaged():
        pass


def test_zero_grad_reaches_a_layer_that_was_just_unfrozen():
    model = net()
    model.a.requires_grad_(False)
    optimizer = gx.Optimizer(model, ADAMW)
    give_grads(model.requires_grad_(), 0)
    optimizer.zero_grad()
    assert all(p.grad is None for p in model.parameters())


def test_grad_scaler_sees_a_layer_that_was_just_unfrozen():
    model, scaler = scalars(torch.float32, a=0.0, b=0.0), torch.amp.GradScaler("cpu")
    model.b.requires_grad_(False)
    optimizer = gx.Optimizer(model, gx.sgd(1.0))

    def step():
        scaler.scale(model.a + model.b).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    model.requires_grad_()
    step()
    step()
    assert [model.a.item(), model.b.item()] == [-2, -2]


def test_a_lazy_module_trains():
    model = nn.LazyLinear(1, bias=False)
    optimizer = gx.Optimizer(model, gx.sgd(1.0, 0.9))
    model(torch.ones(2)).backward()
    before = model.weight.detach().clone()
    optimizer.step()
    assert torch.equal(model.weight, before - 1)
