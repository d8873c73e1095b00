"""What hosts do to an optimizer between its steps, each with its right result."""

import copy
import gc
import math
import weakref
from functools import partial

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

import gradtx as gx
from tests.bridge.test_torch_optim import assert_refused
from tests.bridge.twins import (
    ADAMW,
    assert_like_torch,
    assert_same_weights,
    net,
    scalars,
    step_with,
    through_a_file,
    torch_adamw,
    train,
)
from tests.checks import assert_close

pytestmark = pytest.mark.usefixtures("plain_torch")


def values(model):
    return pytest.approx([p.item() for p in model.parameters()], rel=1e-5)


def step_all(model, optimizer, grad=1.0):
    for p in model.parameters():
        p.grad = torch.full_like(p, grad) if p.requires_grad else None
    optimizer.step()


# Names and identity


@pytest.mark.parametrize("own_group", [False, True])
def test_an_inserted_layer_trains_and_so_does_the_old_one(own_group):
    model = nn.Sequential(scalars(w=0.0))
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    step_all(model, optimizer)
    model.insert(0, scalars(w=0.0))
    if own_group:
        optimizer.add_param_group({"params": model[0].parameters()})
    step_all(model, optimizer)
    assert values(model) == [-1, -2]


def summing():
    def update(updates, state, params):
        state = {name: {"sum": state[name]["sum"] + g} for name, g in updates.items()}
        return {name: -own["sum"] for name, own in state.items()}, state

    return gx.GradientTransformation(
        lambda params: {name: {"sum": torch.zeros_like(p)} for name, p in params.items()}, update
    )


@pytest.mark.parametrize("tx", [ADAMW, gx.adafactor(0.1, 2), summing()])
def test_layers_that_swap_places_keep_their_state(tx):
    def run(swaps):
        layers = list(net("ab").values())
        model = nn.Sequential(*layers)
        optimizer = gx.Optimizer(model, tx)
        for step in range(4):
            if swaps and step == 1:
                model[0], model[1] = model[1], model[0]
            if swaps and step == 2:
                saved, model = through_a_file(optimizer.state_dict()), copy.deepcopy(model)
                layers, optimizer = list(model)[::-1], gx.Optimizer(model, tx)
                optimizer.load_state_dict(saved)
            train(nn.Sequential(*layers), optimizer, [step])
        return nn.Sequential(*layers)

    assert_same_weights(run(True), run(False))


def test_a_layer_goes_by_the_name_that_it_has_now():
    model = nn.ModuleDict({"old": scalars(w=0.0)})
    optimizer = gx.Optimizer(model, gx.chain(gx.check_finite(), gx.sgd(1.0)))
    model["new"] = model.pop("old")
    step_all(model, optimizer)
    assert list(gx.report(optimizer).leaf_norms) == ["new.w"]


def test_names_that_repeat_cannot_be_selected():
    named = [*net("a").named_parameters(), *net("a").named_parameters()]
    with pytest.raises(ValueError, match=r"several parameters are called 'a\.weight'"):
        gx.Optimizer(named, gx.adamw(0.1, weight_decay={"*.bias": 0, "*": 0.5}))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("flat", [False, True])
def test_the_old_weight_norm_loads_under_the_new(flat):
    old, new = nn.utils.weight_norm(net().a), nn.utils.parametrizations.weight_norm(net().a)
    optimizer, resumed = gx.Optimizer(old, ADAMW), gx.Optimizer(new, ADAMW)
    step_all(old, optimizer)
    new.load_state_dict(old.state_dict())
    if flat:
        gx.load_state_dict(resumed, gx.state_dict(optimizer))
    else:
        resumed.load_state_dict(optimizer.state_dict())
    step_all(old, optimizer, -3)
    step_all(new, resumed, -3)
    assert_close(list(new.parameters()), list(old.parameters()))


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_grad_scaler_unscales_a_layer_that_came_after_zero_grad(how):
    model, scaler = scalars(torch.float32, a=0.0, b=0.0), torch.amp.GradScaler("cpu")
    late = model.b.requires_grad_(False)
    if how == "added":
        del model.b
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    optimizer.zero_grad()
    model.b = late.requires_grad_()
    scaler.scale(model.a + model.b).backward()
    scaler.unscale_(optimizer)
    gx.report(optimizer)
    scaler.step(optimizer)
    assert values(model) == [-1, -1]


@pytest.mark.parametrize("resumed", [False, True])
def test_unfreezing_changes_no_other_rate(resumed):
    model, tx = scalars(a=0.0, b=0.0), gx.sgd({"a": 1, "b": 0.125})
    model.a.requires_grad_(False)
    optimizer = gx.Optimizer(model, tx)
    lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    step_all(model, optimizer)
    model.requires_grad_()
    if resumed:
        saved, optimizer = optimizer.state_dict(), gx.Optimizer(model, tx)
        optimizer.load_state_dict(saved)
    step_all(model, optimizer)
    assert values(model) == [-0.5, -0.125]


class Quantised(torch.Tensor):
    """It has only the operations that torch's Adam and AdamW use."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        name, plain = func.__name__.partition(".")[0], tree_map_only(cls, lambda x: x.inner, args)
        if name not in ("detach", "zeros_like", "addcdiv_", "mul_", "add"):
            raise NotImplementedError(name)
        result = func(*plain, **kwargs or {})
        return cls(result) if name == "detach" else args[0] if name.endswith("_") else result


@pytest.mark.parametrize(
    "make",
    [
        lambda params: gx.Optimizer(params, ADAMW),
        lambda params: gx.from_torch(torch_adamw(params)),
    ],
)
def test_a_subclass_with_few_operations_trains(make):
    weights = nn.Parameter(Quantised(torch.ones(3))), nn.Parameter(torch.ones(3))
    for weight, optimizer in zip(
        weights, (make(weights[:1]), torch_adamw(weights[1:])), strict=True
    ):
        for step in range(3):
            weight.grad = torch.arange(3.0) - step
            optimizer.step()
    assert_close(weights[0].inner, weights[1], 1e-5)


# Keys and schedulers


def test_prodigy_trains_in_two_groups():
    model = scalars(a=1.0, b=1.0)
    groups = [{"params": [model.a]}, {"params": [model.b], "weight_decay": 0.0}]
    optimizer = gx.Optimizer(groups, gx.contrib.prodigy())
    lr_scheduler.LambdaLR(optimizer, lambda _: 0.9)
    for _ in range(300):
        step_with(model, optimizer, a=model.a.item() - 5, b=model.b.item() - 5)
    assert [model.a.item(), model.b.item()] == pytest.approx([5, 5], abs=1e-3)
    optimizer.param_groups[1]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="all groups the same"):
        optimizer.step()


RATELESS = gx.chain(gx.scale_by_adam(), gx.scale(-0.1))


@pytest.mark.parametrize(
    "tx", [RATELESS, gx.rprop(0.1), gx.partition({0: ADAMW, 1: RATELESS}, {"a": 0, "*": 1})]
)
def test_a_scheduler_is_refused_where_there_is_no_rate(tx):
    model = net()
    optimizer = gx.Optimizer(model, tx)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    train(model, optimizer, range(2), scheduler)
    with pytest.raises(RuntimeError, match="scale_by_learning_rate"):
        train(model, optimizer, [2])


def schedule_free_run():
    model = scalars(w=0.0)
    optimizer = gx.Optimizer(model, gx.contrib.schedule_free_sgd(1.0))
    return model, optimizer


def test_schedule_free_weighs_by_the_schedulers_rate():
    model, optimizer = schedule_free_run()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: (0.1, 0.5, 1, 1)[step])
    for _ in range(3):
        step_all(model, optimizer)
        scheduler.step()
    optimizer.eval()
    assert values(model) == [-1.38968]


@pytest.mark.parametrize("resumed", [False, True])
def test_schedule_free_evaluates_its_average(resumed):
    (model, optimizer), (expected, unbroken) = schedule_free_run(), schedule_free_run()
    for _ in range(3):
        step_all(model, optimizer)
        step_all(expected, unbroken)
    optimizer.eval()
    optimizer.eval()
    assert values(model) == [-2]
    if resumed:
        saved, optimizer = (
            optimizer.state_dict(),
            gx.Optimizer(model, gx.contrib.schedule_free_sgd()),
        )
        optimizer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"optimizer\.train"):
        optimizer.step()
    optimizer.train()
    assert values(model) == [-2.1]
    step_all(model, optimizer)
    step_all(expected, unbroken)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("own", [None, 0.05])
def test_a_groups_decay_for_adafactor_is_torchs(own):
    model = scalars(w=1.0)
    tx = gx.adafactor(0.01, weight_decay_rate=own)
    optimizer = gx.Optimizer([{"params": [model.w], "weight_decay": 0.1}], tx)
    for _ in range(10):
        step_all(model, optimizer, 0)
        saved, optimizer = optimizer.state_dict(), gx.Optimizer([model.w], tx)
        optimizer.load_state_dict(saved)
    assert values(model) == [0.990045]


@pytest.mark.parametrize(("key", "left"), [(0.05, 0.95**2), (0.1, 0.95 * 0.9)])
def test_adafactors_decay_in_a_checkpoint_of_format_2(key, left):
    model, tx = scalars(w=1.0), gx.adafactor(0.01, weight_decay_rate=0.05)
    optimizer = gx.Optimizer(model, tx)
    step_all(model, optimizer, 0)
    saved = optimizer.state_dict()
    saved["state"][0]["shared/format_version"] = torch.tensor(2)
    saved["param_groups"][0]["weight_decay"] = key
    optimizer.load_state_dict(saved)
    step_all(model, optimizer, 0)
    assert values(model) == [left]


@pytest.mark.parametrize("start", [0.0, 4.0])
def test_a_chains_schedule_holds_under_a_constant_scheduler_alone(start):
    model, tx = scalars(w=0.0), gx.sgd(gx.linear_schedule(start, start + 4, 4))
    optimizer = gx.Optimizer(model, tx)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 3 else 0.25)
    for _ in range(3):
        step_all(model, optimizer)
        scheduler.step()
    assert values(model) == [-3 * start - 3]
    with pytest.raises(RuntimeError, match='lr_scheduler_type="constant"'):
        optimizer.step()


def test_two_schedules_are_refused():
    model = net()
    tx = gx.chain(gx.sgd(1.0), gx.scale_by_schedule(gx.linear_schedule(1.0, 0.0, 4)))
    optimizer = gx.Optimizer(model, tx)
    with pytest.raises(RuntimeError, match="drop one of the two"):
        train(model, optimizer, range(2), lr_scheduler.ExponentialLR(optimizer, 0.5))


def test_a_tensor_rate_beside_a_groups_own():
    model, rate = scalars(a=0.0, b=0.0), torch.tensor(1.0)
    optimizer = gx.Optimizer(
        [{"params": [model.a]}, {"params": [model.b], "lr": 0.25}], gx.sgd(rate)
    )
    step_all(model, optimizer)
    rate *= 2
    step_all(model, optimizer)
    assert values(model) == [-3, -0.5]


def test_one_cycle_cycles_muon_and_its_adam():
    model, expected = net(), net()
    optimizer = gx.Optimizer(model, gx.muon(0.1, adam_learning_rate=0.01))
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.2, 0.02], total_steps=10)
    by_hand = gx.Optimizer(expected, gx.muon(0.1, adam_learning_rate=0.01))
    for step in range(4):
        muon, adam = optimizer.param_groups
        by_hand.param_groups[0].update(lr=muon["lr"], momentum=muon["betas"][0])
        by_hand.param_groups[1].update(lr=adam["lr"], betas=adam["betas"])
        train(expected, by_hand, [step])
        train(model, optimizer, [step], scheduler)
    assert_same_weights(model, expected)


def quadratic(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    loss = ((model.x - 1) ** 2 + 10 * (model.y + 2) ** 2).sum()
    loss.backward()
    return loss


def test_a_closure_serves_a_line_search():
    model = scalars(x=0.0, y=0.0)
    optimizer = gx.Optimizer(model, gx.lbfgs())
    for _ in range(12):
        optimizer.step(partial(quadratic, model, optimizer))
    assert values(model) == [1, -2]


def test_a_closure_serves_sam():
    sam = gx.contrib.sam(gx.sgd(0.01), gx.sgd(0.1), opaque_mode=True)
    model = scalars(x=0.0, y=0.0)
    optimizer = gx.Optimizer(model, sam)
    optimizer.step(partial(quadratic, model, optimizer))
    assert values(model) == [0.01 * 2 * 1.2, -0.01 * 20 * 6]


def test_moments_can_be_zeroed_under_torchs_names():
    def program(model, build):
        optimizer = build(model)
        train(model, optimizer, range(3))
        for key in "exp_avg", "exp_avg_sq":
            optimizer.state[model.a.bias][key].zero_()
            optimizer.state[model.b.bias][key] = torch.zeros_like(model.b.bias)
        optimizer.state[model.c.bias]["step"].zero_()
        train(model, optimizer, range(3, 6))

    assert_like_torch(program)


def counting(init):
    def update(updates, state, params):
        return updates, optree.tree_map(lambda x: x + 1, state)

    return gx.chain(gx.GradientTransformation(init, update), gx.sgd(0.1))


@pytest.mark.parametrize(
    "init",
    [
        lambda params: {k: {"m": p * 0, "n": torch.zeros(())} for k, p in params.items()},
        lambda params: {k: p.sum(0) * 0 for k, p in params.items() if p.ndim == 2},
    ],
)
def test_a_users_state_rests_without_a_gradient(init):
    model = net("ab")
    optimizer = gx.Optimizer(model, counting(init))
    train(model, optimizer, [0], missing=["a.weight"])
    own = {k: x for k, x in gx.state_dict(optimizer).items() if k.startswith("counting/")}
    assert own and all((x == ("a.weight" not in k)).all() for k, x in own.items())


def test_a_users_state_that_names_no_leaf_is_refused_without_a_gradient():
    model = net("ab")
    optimizer = gx.Optimizer(model, counting(lambda params: [p * 0 for p in params.values()]))
    train(model, optimizer, [0])
    with pytest.raises(ValueError, match=r"'a\.weight' has no gradient"):
        train(model, optimizer, [1], missing=["a.weight"])


def test_averaged_restores_buffers():
    model = nn.BatchNorm1d(2)
    optimizer = gx.Optimizer(model, gx.chain(gx.sgd(1.0), gx.track_ema(0.5)))
    step_all(model, optimizer)
    before = copy.deepcopy(model.state_dict())
    with optimizer.averaged():
        optim.swa_utils.update_bn([torch.randn(8, 2) + 5], model)
        assert model.running_mean.min() > 3
    assert_close(model.state_dict(), before, 0)


# Loading


@pytest.mark.parametrize("tx", [gx.lamb(0.1), gx.chain(gx.adam(0.1), gx.add_decayed_weights(0.1))])
def test_adamw_does_not_load_into_what_means_something_else(tx):
    model = net()
    theirs, ours = torch_adamw(model.parameters()), gx.Optimizer(model, tx)
    train(model, theirs, [0])
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, "gx.from_torch")


def test_a_schedule_cannot_go_on_from_torchs_sgd():
    model = net()
    theirs = optim.SGD(model.parameters(), 0.1, 0.9)
    ours = gx.Optimizer(model, gx.sgd(gx.linear_schedule(0.1, 0, 9), 0.9))
    train(model, theirs, [0])
    assert_refused(lambda: ours.load_state_dict(theirs.state_dict()), ours, "keeps no step")


def test_a_sparse_momentum_buffer_loads():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    theirs, ours = optim.SGD(model.parameters(), 1, 0.5), gx.Optimizer(model, gx.sgd(1.0, 0.5))
    model(torch.tensor(1)).backward()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert model.weight.flatten().tolist() == [0, -2.5, 0]


@pytest.mark.parametrize("make", [torch_adamw, lambda params: gx.Optimizer(params, ADAMW)])
def test_a_second_moment_that_underflowed_is_refused(make):
    model = scalars(w=0.0)
    saver, ours = make(model.parameters()), gx.Optimizer(model, ADAMW)
    step_all(model, saver, 1e-3)
    saved = saver.state_dict()
    saved["state"][0] = {
        k: x.half() if x.shape == (1,) else x for k, x in saved["state"][0].items()
    }
    assert_refused(lambda: ours.load_state_dict(saved), ours, "underflowed")


def test_the_flat_form_keeps_each_groups_rate():
    model = scalars(a=0.0, b=0.0)

    def make():
        return gx.Optimizer([{"params": [model.a]}, {"params": [model.b], "lr": 0.5}], gx.sgd(1.0))

    optimizer = make()
    train(model, optimizer, range(3), lr_scheduler.StepLR(optimizer, 1, 0.5))
    saved = through_a_file(gx.state_dict(optimizer))
    assert [g["lr"] for g in gx.load_state_dict(make(), saved).param_groups] == [0.125, 0.0625]
    with pytest.raises(ValueError, match="same param groups"):
        gx.load_state_dict(gx.sgd(1.0).init({"0": model.a, "1": model.b}), saved)


def test_a_copy_starts_from_weights_that_are_loaded_after_the_state():
    model = scalars(w=0.0)
    theirs = optim.Adam(model.parameters(), 1.0)
    step_all(model, theirs)
    ours = gx.Optimizer(model, gx.chain(gx.adam(1.0), gx.track_ema(0.5)))
    ours.load_state_dict(theirs.state_dict())
    model.load_state_dict({"w": torch.tensor([10.0])})
    step_all(model, ours)
    assert gx.ema_params(ours)["w"].item() == pytest.approx(9.5)


def test_a_state_that_was_rebuilt_under_inference_mode_loads():
    def program(model, build):
        optimizer = build(model.a.parameters())
        train(model, optimizer, [0])
        with torch.inference_mode():
            optimizer.add_param_group({"params": model.b.parameters()})
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [1])

    assert_like_torch(program)


# Hosts' protocols


def test_moments_are_made_at_the_first_step():
    model = nn.Linear(512, 512)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        optimizer = gx.Optimizer(model, gx.chain(ADAMW, gx.track_ema(0.5)))
        optimizer.load_state_dict(saved := optimizer.state_dict())
        gx.report(optimizer)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**16
    assert not saved["state"] and not optimizer.state
    step_all(model, optimizer)
    assert optimizer.state[model.weight]["exp_avg"].mean() == pytest.approx(0.1)
    optimizer.load_state_dict(saved)
    assert not optimizer.state and gx.report(optimizer).step == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_fills_the_state_dict_of_an_optimizer_that_has_not_stepped(tmp_path):
    (model, other), make = (net(), net()), partial(gx.Optimizer, tx=ADAMW)
    optimizer, resumed = make(model), make(other)
    train(model, optimizer, range(2), missing=["a.bias"])
    other.load_state_dict(model.state_dict())
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    saved = {"optimizer": resumed.state_dict()}
    dcp.load(saved, checkpoint_id=tmp_path)
    resumed.load_state_dict(saved["optimizer"])
    train(model, optimizer, [2])
    train(other, resumed, [2])
    assert_same_weights(other, model)


def test_moments_that_a_host_moves_away_are_freed():
    def program(model, build):
        optimizer = build(model)
        train(model, optimizer, range(2))
        memory = weakref.ref(optimizer.state[model.a.bias]["exp_avg"].untyped_storage())
        for own in optimizer.state.values():
            for key in own.keys() - {"step"}:
                own[key] = own[key].clone()
        gc.collect()
        assert memory() is None
        train(model, optimizer, range(2, 4))

    assert_like_torch(program)


@pytest.mark.parametrize("unscaled", [False, True])
def test_an_overflow_under_grad_scaler_reaches_the_report(unscaled, cpu_backend):
    model, scaler = scalars(torch.float32, a=0.0, b=0.0), torch.amp.GradScaler("cpu")
    optimizer = gx.Optimizer(model, gx.chain(gx.clip_by_global_norm(10.0), gx.sgd(1.0, 0.5)))
    for factor, reason in (4, None), (math.inf, "nonfinite"), (4, None):
        scaler.scale(3 * model.a + factor * model.b).backward()
        if unscaled:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert gx.report(optimizer).reason == reason
        assert ("while the scale settles" in str(gx.report(optimizer))) == bool(reason)
    report = gx.report(optimizer)
    assert (report.offenders, report.grad_norm) == ((("b", 0, 1),), 5)
    assert values(model) == [-7.5, -10] and scaler.get_scale() == 2**15


def test_a_moment_that_is_given_other_data_is_reset():
    def program(model, build):
        train(model, optimizer := build(model), range(3))
        optimizer.state[model.a.bias]["exp_avg"].data = torch.zeros_like(model.a.bias)
        train(model, optimizer, range(3, 5))

    assert_like_torch(program)


def test_a_moment_in_8_bits_says_how_to_reset_it():
    model = scalars(torch.float32, w=0.0)
    step_all(model, optimizer := gx.Optimizer(model, gx.store_moments(gx.adam(0.1), 8)))
    with pytest.raises(KeyError, match="remove the parameter's entry"):
        optimizer.state[model.w]["exp_avg"]


def test_a_weight_that_is_set_through_data_outlasts_train():
    model = scalars(w=0.0)
    optimizer = gx.Optimizer(model, gx.contrib.schedule_free_sgd(1.0))
    for _ in range(3):
        step_all(model, optimizer)
    optimizer.eval()
    model.w.data.fill_(100)
    optimizer.train()
    optimizer.eval()
    assert values(model) == [100]


def test_a_group_with_optaxs_name_for_the_rate_is_refused():
    with pytest.raises(ValueError, match="call it lr"):
        gx.Optimizer([{"params": scalars(w=0.0).parameters(), "learning_rate": 0.5}], gx.sgd(1.0))
