"""Param groups and their keys, against torch.optim."""

import sys

import pytest
import torch
from torch.optim import lr_scheduler

import gradtx as gx
from tests.bridge.twins import ADAMW, assert_like_torch, net, scalars, step_with, train

pytestmark = pytest.mark.usefixtures("plain_torch")


def nanogpt(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]


FORMS = {
    "module": lambda model: model,
    "parameters": lambda model: model.parameters(),
    "named": lambda model: model.named_parameters(),
    "nanogpt": nanogpt,
    "names that repeat": lambda model: [{"params": x.named_parameters()} for x in model.values()],
    "a lone tensor and an empty group": lambda m: [{"params": m.a.weight}, {"params": []}],
    "all keys": lambda model: [
        {"params": model.a.parameters(), "lr": 0.01, "betas": (0.5, 0.6), "eps": 0.1},
        {"params": model.b.parameters(), "lr": torch.tensor(0.25, dtype=torch.float64)},
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_under_one_cycle(form):
    def program(model, build):
        optimizer = build(FORMS[form](model))
        train(model, optimizer, range(8), lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10))

    assert_like_torch(program)


def test_timms_groups_keep_their_own_keys(cpu_backend):
    def program(model, build):
        layers = enumerate(model.values())
        optimizer = build([{"params": x.parameters(), "lr_scale": 0.5**i} for i, x in layers])
        for step in range(6):
            for group in optimizer.param_groups:
                group["lr"] = 0.1 * (step // 2 + 1) * group["lr_scale"]
            train(model, optimizer, [step])

    assert_like_torch(program)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_warms_up(nesterov):
    def program(model, build):
        optimizer = build(nanogpt(model))
        for step in range(5):
            optimizer.param_groups[0]["momentum"] = 0.5 + 0.1 * step
            train(model, optimizer, [step])

    assert_like_torch(
        program,
        gx.chain(gx.add_decayed_weights(0.0), gx.sgd(0.1, 0.9, nesterov)),
        lambda params: torch.optim.SGD(params, 0.1, 0.9, nesterov=nesterov),
    )


def test_values_that_change_in_place_are_followed():
    def program(model, build):
        lr, betas = torch.tensor(0.1, dtype=torch.float64), [0.9, 0.999]
        optimizer = build([{"params": model.parameters(), "lr": lr, "betas": betas}])
        for step in range(4):
            train(model, optimizer, [step])
            lr *= 0.5
            betas[0] -= 0.1

    assert_like_torch(program)


def test_one_clip_and_one_verdict_span_the_groups():
    model = scalars(a=0.0, b=0.0)
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.sgd(1.0))
    optimizer = gx.Optimizer([{"params": [model.a]}, {"params": [model.b], "lr": 2.0}], tx)
    step_with(model, optimizer, a=3, b=4)
    step_with(model, optimizer, a=3, b=torch.nan)
    assert [model.a.item(), model.b.item()] == pytest.approx([-0.6, -1.6])


def test_groups_show_the_chains_values():
    def shown(tx):
        return {k: v for k, v in gx.Optimizer(net(), tx).param_groups[0].items() if k != "params"}

    assert shown(ADAMW) == {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    rmsprop = gx.rmsprop(0.1, 0.8, momentum=0.5)
    assert shown(rmsprop) == {"lr": 0.1, "eps": 1e-8, "momentum": 0.5, "alpha": 0.8}


def test_weight_decay_is_read():
    model = scalars(w=1.0)
    optimizer = gx.Optimizer(model, gx.adamw(0.1))
    optimizer.param_groups[0]["weight_decay"] = 0.5
    step_with(model, optimizer, w=0)
    assert model.w.item() == pytest.approx(0.95)


@pytest.mark.parametrize(
    "tx",
    [
        gx.sgd({"a": 1.0, "b": 0.25}),
        gx.partition({0: gx.sgd(0.25), 1: gx.sgd(1.0)}, {"a": 1, "b": 0}),
    ],
)
def test_a_scheduler_keeps_the_ratios_within_a_group(tx):
    model = scalars(a=0.0, b=0.0)
    optimizer = gx.Optimizer(model.named_parameters(), tx)
    assert optimizer.param_groups[0]["lr"] == 1.0
    lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    step_with(model, optimizer, a=1, b=1)
    assert [model.a.item(), model.b.item()] == [-0.5, -0.125]


@pytest.mark.parametrize(
    ("key", "value", "cure"),
    [
        ("weight_decay", 0.1, "gx.add_decayed_weights"),
        ("momentum", 0.9, "gx.trace"),
        ("betas", (0.9, 0.99), "gx.scale_by_adam"),
        ("alpha", 0.9, "gx.scale_by_rms"),
        ("maximize", True, "gx.scale"),
        ("nesterov", True, "gx.trace"),
    ],
)
def test_a_key_that_the_chain_cannot_honour_names_the_stage(key, value, cure):
    model = scalars(a=0.0, b=0.0)
    with pytest.raises(RuntimeError, match=cure):
        gx.Optimizer([{"params": [model.a], key: value}], gx.sgd(1.0))
    optimizer = gx.Optimizer([{"params": [model.a]}, {"params": [model.b]}], gx.sgd(1.0))
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1][key] = 5.0, value
    with pytest.raises(RuntimeError, match=cure):
        step_with(model, optimizer, a=1, b=1)
    optimizer.param_groups[0]["lr"] = 1.0
    del optimizer.param_groups[1][key]
    step_with(model, optimizer, a=1, b=1)
    assert [model.a.item(), model.b.item()] == [-1, -1]


def test_one_cycle_names_the_missing_momentum():
    model = net()
    optimizer = gx.Optimizer(model, gx.sgd(0.1))
    with pytest.raises(RuntimeError, match=r"gx\.trace"):
        train(model, optimizer, [0], lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10))


@pytest.mark.parametrize("keys", [{"lr": torch.nan}, {"betas": 0.9}, {"betas": (1.0, 0.9)}])
def test_a_wrong_value_is_refused(keys):
    with pytest.raises(ValueError, match="of group 0"):
        gx.Optimizer([{"params": net().parameters(), **keys}], ADAMW)


def test_set_hyperparams_goes_through_the_groups():
    model = scalars(a=0.0, b=0.0)
    optimizer = gx.Optimizer([{"params": [model.a]}, {"params": [model.b], "lr": 3.0}], ADAMW)
    assert gx.set_hyperparams(optimizer, learning_rate=0.5, b2=0.5, weight_decay=0) is optimizer
    assert [(g["lr"], g["betas"]) for g in optimizer.param_groups] == [(0.5, (0.9, 0.5))] * 2
    optimizer.param_groups[1]["lr"] = 0.25
    step_with(model, optimizer, a=1, b=1)
    assert [model.a.item(), model.b.item()] == pytest.approx([-0.5, -0.25])


def test_a_hyperparameter_without_a_key_lasts():
    model, tx = scalars(a=0.0, b=0.0), gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(1.0))
    optimizer = gx.set_hyperparams(gx.Optimizer([model.a], tx), max_norm=2.0)
    optimizer.add_param_group({"params": [model.b]})
    step_with(model, optimizer, a=10)
    resumed = gx.Optimizer([{"params": [model.a]}, {"params": [model.b]}], tx)
    resumed.load_state_dict(optimizer.state_dict())
    step_with(model, resumed, b=10)
    assert [model.a.item(), model.b.item()] == pytest.approx([-2, -2])


def test_a_rate_set_apart_from_its_group_is_defended():
    model, tx = (
        scalars(a=0.0, b=0.0),
        gx.partition({0: gx.sgd(1.0), 1: gx.sgd(1.0)}, {"a": 0, "b": 1}),
    )
    optimizer = gx.Optimizer(model.named_parameters(), tx)
    gx.set_hyperparams(optimizer, **{"scale_by_learning_rate_1.learning_rate": 0.5})
    step_with(model, optimizer, a=1, b=1)
    assert [model.a.item(), model.b.item()] == [-1, -0.5]
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="group of their own"):
        optimizer.step()


def test_a_steps_work_is_linear_in_the_labels():
    def calls(n):
        model = scalars(**{f"w{i}": 0.0 for i in range(n)})
        tx = gx.partition({i: gx.sgd(i + 1.0) for i in range(n)}, {f"w{i}": i for i in range(n)})
        optimizer, events = gx.Optimizer(model, tx), []
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        train(model, optimizer, range(3), scheduler)
        sys.setprofile(lambda *_: events.append(None))
        try:
            train(model, optimizer, [3], scheduler)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(80) <= 4 * calls(20)
