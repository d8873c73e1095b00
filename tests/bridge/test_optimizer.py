import copy
import io
import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, t

CHAIN = gx.chain(gx.check_finite(), gx.adamw(1e-2, eps=1e-4, weight_decay=0.1))


def net():
    """BatchNorm, and a frozen base under trained layers."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    layers[0].requires_grad_(False)
    return torch.nn.Sequential(*layers)


def train(model, optimizer, steps, scheduler=None, poison=1.0):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(model[2].weight)

        def closure(x=x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean() * poison
            loss.backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure).ndim == 0
        if scheduler:
            scheduler.step()


def test_it_follows_torch_adamw_under_a_scheduler():
    ours, theirs = net(), net()
    pairs = (
        (ours, gx.Optimizer(ours, CHAIN)),
        (theirs, torch.optim.AdamW(theirs.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)),
    )
    for model, optimizer in pairs:
        train(
            model, optimizer, range(20), torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        )
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-7)
    assert gx.report(pairs[0][1]).learning_rate == pairs[1][1].param_groups[0]["lr"]


def test_one_group_for_each_rate():
    model = net()
    tx = gx.partition({0: gx.sgd(0.1), 1: gx.sgd(0.2)}, lambda p: {k: int(k[0] == "2") for k in p})
    optimizer, before = gx.Optimizer(model, tx), copy_of(gx.params(model))
    assert [(g["lr"], len(g["params"])) for g in optimizer.param_groups] == [(0.1, 4), (0.2, 2)]
    optimizer.param_groups[1]["lr"] = 0.0
    train(model, optimizer, [0])
    assert [torch.equal(p, before[k]) for k, p in gx.params(model).items()] == [
        False,
        False,
        True,
        True,
    ]


def test_a_chains_schedule_is_shown_and_defended():
    model = net()
    optimizer = gx.Optimizer(model, gx.sgd(gx.linear_schedule(0.1, 0.0, 4)))
    train(model, optimizer, range(2))
    assert optimizer.param_groups[0]["lr"] == 0.05
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="own schedule"):
        train(model, optimizer, [0])


@pytest.mark.parametrize("tx", [CHAIN, gx.adafactor(0.1)])
def test_a_parameter_without_a_gradient_keeps_its_value_and_moments(tx):
    model = net()
    optimizer = gx.Optimizer(model, tx)
    train(model, optimizer, [0])

    def of_bias():
        saved = gx.state_dict(optimizer)
        return model[2].bias.detach().clone(), {
            k: v for k, v in saved.items() if k.endswith("2.bias")
        }

    before, other, model[2].bias.grad = of_bias(), model[2].weight.detach().clone(), None
    optimizer.step()
    assert_same_bits(of_bias(), before)
    assert before[1] and not torch.equal(model[2].weight, other)
    optimizer.zero_grad()
    optimizer.step()
    assert (gx.report(optimizer).step, gx.report(optimizer).reason) == (2, "empty")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_resumes_to_the_bit(dtype):
    model = net().to(dtype)
    optimizer = gx.Optimizer(model, CHAIN)
    assert not optimizer.state and not optimizer.state_dict()["state"]
    optimizer.param_groups[0]["lr"] = 0.03
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed, twins = copy.deepcopy(model), copy.deepcopy((model, optimizer))
    fresh = gx.Optimizer(resumed, CHAIN)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in ((model, optimizer), (resumed, fresh), twins):
        train(*pair, range(3, 6))
        assert_same_bits(pair[0].state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="scale_by_adam/mu"):
        gx.Optimizer(resumed, gx.sgd(0.1)).load_state_dict(optimizer.state_dict())


def test_it_follows_parameters_that_a_host_replaces_or_moves():
    model, other = net().to("meta"), net()
    optimizer = gx.Optimizer(net(), CHAIN)
    optimizer.param_groups[0]["params"] = [p for p in other.parameters() if p.requires_grad]
    train(other, optimizer, [0])
    assert not torch.equal(other[2].weight, net()[2].weight)
    optimizer.param_groups[0]["params"] = [p for p in model.parameters() if p.requires_grad]
    assert gx.metrics(optimizer)["step"].is_meta


def test_scaling_and_accumulating_need_your_own_loop():
    tx = gx.chain(gx.scale_loss(), gx.accumulate(2), gx.unscale(), gx.check_finite(), gx.sgd(1.0))
    model = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match="own_loop=True"):
        gx.Optimizer(model, tx)
    optimizer, start = gx.Optimizer(model, tx, own_loop=True), model.weight.item()
    for x, n in ((4.0, 1), (8.0, 3)):
        optimizer.zero_grad()
        optimizer.scaled(model(torch.tensor([x])).sum()).backward()
        optimizer.step(weight=n)
    assert model.weight.item() == pytest.approx(start - 7)
    with pytest.raises(RuntimeError, match=r"optimizer\.scaled"):
        optimizer.step()


def test_skips_are_logged_without_flooding(caplog):
    model = net()
    train(model, gx.Optimizer(model, CHAIN), range(200), poison=math.nan)
    assert 3 <= len(caplog.records) <= 12
    assert "2.weight (4 NaN)" in caplog.messages[0] and "stuck" in caplog.messages[-1]


def test_step_hooks_and_the_profiler_see_each_step_once():
    class Subclass(gx.Optimizer):
        def step(self):
            super().step()

    for kind in (gx.Optimizer, Subclass):
        w, seen = torch.nn.Parameter(torch.ones(2)), []
        optimizer, w.grad = kind([w], gx.sgd(1.0)), torch.ones(2)
        optimizer.step()
        with torch.profiler.profile() as profiler:
            optimizer.step()
        assert sum(event.name.startswith("Optimizer.step#") for event in profiler.events()) == 1
        optimizer.register_step_pre_hook(lambda *_, w=w, seen=seen: seen.append(w[0].item()))
        optimizer.register_step_post_hook(lambda *_, w=w, seen=seen: seen.append(w[0].item()))
        optimizer.step()
        assert seen == [-1, -2]


@pytest.mark.parametrize("window", [gx.accumulate(2), gx.MultiSteps(gx.identity(), 1)])
def test_a_gradient_of_no_items_is_no_gradient(window):
    a, b = t(1).requires_grad_(), t(1).requires_grad_()
    tx = gx.chain(window, gx.add_decayed_weights(0.5), gx.sgd(1.0))
    optimizer = gx.Optimizer([a, b], tx, own_loop=True)
    for a.grad, b.grad, weight in (None, t(1), 0), (t(0), None, 1):
        optimizer.step(weight=weight)
    assert (a, b) == (0.5, 1)
