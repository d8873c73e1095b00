"""`from_torch`, against the optimizers that it takes over."""

import copy
import itertools
from functools import partial
from tempfile import mkdtemp

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradtx as gx
from tests.bridge.twins import assert_same_weights, net, through_a_file, train
from tests.checks import assert_close

pytestmark = pytest.mark.usefixtures("plain_torch")

CLASSES = [x for x in vars(optim).values() if isinstance(x, type) and x is not optim.Optimizer]
TAKEN = [x for x in CLASSES if x not in (optim.LBFGS, optim.SparseAdam)]
each_class = pytest.mark.parametrize("kind", TAKEN, ids=lambda kind: kind.__name__)


def torchs_inputs(kind):
    """torch's own table of the options that it tests an optimizer with."""
    with torch.backends.__allow_nonbracketed_mutation():
        table = pytest.importorskip("torch.testing._internal.common_optimizers")
    (info,) = (info for info in table.optim_db if info.optim_cls is kind)
    return info, info.optim_inputs_func(device="cpu")


def run(kind, options, dtype, switch_at, shapes):
    draw = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.randn(s, generator=draw, dtype=dtype)) for s in shapes]
    optimizer = kind(params, **copy.deepcopy(options))
    for step in range(12):
        optimizer = gx.from_torch(optimizer) if step == switch_at else optimizer
        for i, p in enumerate(params):
            grad = torch.randn(p.shape, generator=draw, dtype=dtype)
            p.grad = None if (step, i) in ((0, 0), (4, 1), (7, 1)) else grad
        optimizer.step()
    return params, [optimizer.state[p] for p in params]


def compare(kind, options, dtype):
    shapes = [(3, 4), (5, 2)] if kind is optim.Muon else [(3, 4), (5,), (), (2, 3, 2)]
    expected, theirs = run(kind, options, dtype, None, shapes)
    # torch computes with a float32 tensor's value in float32, and keeps some numbers in float32.
    exact = dtype.to_real() == torch.float64 and "tensor" not in repr(options)
    for switch_at in 0, 5:
        params, states = run(kind, options, dtype, switch_at, shapes)
        tolerance = {"rtol": 1e-7, "atol": 1e-9} if exact else {"rtol": 1e-4, "atol": 1e-5}
        assert_close(params, expected, **tolerance)
        for own, its in zip(states, theirs, strict=True):
            assert_close({key: own[key] for key in its}, its, **tolerance)


@pytest.mark.sweep
@each_class
def test_torchs_own_table_of_inputs(kind):
    info, inputs = torchs_inputs(kind)
    dtypes = [torch.float64] + [torch.complex128] * info.supports_complex
    for given, dtype in itertools.product(inputs, dtypes):
        print(given.desc, given.kwargs, dtype)
        compare(kind, given.kwargs, dtype)


@pytest.mark.sweep
@each_class
def test_it_is_fused(kind, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "numba")
    for given in torchs_inputs(kind)[1][-2:]:
        compare(kind, given.kwargs, torch.float64 if kind is optim.Muon else torch.float32)
    explained = str(gx.explain(gx.from_torch(kind(net(bias=False).parameters()))))
    assert ("not fused" in explained) == (kind is optim.Muon)


def assert_as_torch(program, make=net):
    """`program(model, take)` calls `take` on its optimizer, which does nothing the second time."""
    ours, expected = make(), make()
    program(ours, gx.from_torch)
    program(expected, lambda optimizer: optimizer)
    assert_same_weights(ours, expected)


APART = {
    "Adam": (optim.Adam, {"amsgrad": True, "maximize": True}, {"weight_decay": 0.1}),
    "decoupled": (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, {"eps": 0.1}),
    "SGD": (optim.SGD, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5, "dampening": 0.3}),
    "RMSprop": (optim.RMSprop, {"centered": True}, {"momentum": 0.5, "alpha": 0.5}),
    "Rprop": (optim.Rprop, {"lr": 0.3, "etas": (0.3, 2.0)}, {"step_sizes": (0.01, 0.012)}),
    "Adafactor": (optim.Adafactor, {"eps": (0.5, 2.0)}, {"d": 3.0, "beta2_decay": -1.0}),
    "Muon": (optim.Muon, {"ns_steps": 2, "nesterov": False}, {"adjust_lr_fn": "match_rms_adamw"}),
}


@pytest.mark.parametrize("name", APART)
def test_each_group_has_its_own_options(name):
    kind, *options = APART[name]

    def program(model, take):
        pairs = zip(model.values(), [*options, {}], strict=True)
        optimizer = take(kind([{"params": x.parameters(), **own} for x, own in pairs]))
        train(model, optimizer, range(5))

    assert_as_torch(program, partial(net, bias=False))


def test_options_that_are_switched_on_later():
    def program(model, take):
        optimizer = take(optim.SGD(model.a.parameters(), 0.1, dampening=0.5))
        changes = {}, {"momentum": 0.9}, {"weight_decay": 0.1}, {"momentum": 0}, {"momentum": 0.5}
        for step, change in enumerate(changes):
            optimizer.param_groups[0].update(change)
            train(model, optimizer, [2 * step, 2 * step + 1])
        optimizer.add_param_group({"params": model.b.parameters(), "maximize": True})
        train(model, optimizer, range(10, 12))

    assert_as_torch(program)


def test_a_scheduler_and_hooks_of_the_old_optimizer_go_on():
    def program(model, take):
        old, seen = optim.AdamW(model.parameters()), []
        scheduler = optim.lr_scheduler.OneCycleLR(old, 0.2, total_steps=10)
        old.register_step_post_hook(lambda *_: seen.append(None))
        optimizer = take(old)
        train(model, optimizer, range(3), scheduler)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        train(model, optimizer, range(3, 6), scheduler)
        assert len(seen) == 6

    assert_as_torch(program)


@each_class
def test_its_checkpoints_and_torchs_are_one(kind, request):
    # torch's NAdam keeps a number in the default dtype, and casts it to the weights' as it loads.
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    options = {"momentum": 0.9, "dampening": 0.5} if kind is optim.SGD else {}

    def program(model, take):
        def make():
            return kind(model.parameters(), **options)

        optimizer = make()
        for part, wrap in enumerate((take, take, lambda x: x, take)):
            train(model, optimizer, [2 * part, 2 * part + 1])
            saved, optimizer = through_a_file(optimizer.state_dict()), wrap(make())
            optimizer.load_state_dict(saved)
        train(model, optimizer, [8])
        if isinstance(optimizer, gx.Optimizer):
            optimizer.copy_to(optimizer := make())
        train(model, optimizer, [9])

    assert_as_torch(program, partial(net, bias=False))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9, dampening=0.5)])
def test_it_loads_a_folder_that_torchs_optimizer_saved(kind, tmp_path):
    def program(model, take):
        old = kind(model.parameters())
        train(model, old, range(3))
        folder = mkdtemp(dir=tmp_path)
        dcp.save(get_optimizer_state_dict(model, old), checkpoint_id=folder)
        optimizer = take(kind(model.parameters()))
        saved = get_optimizer_state_dict(model, optimizer)
        dcp.load(saved, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, saved)
        train(model, optimizer, range(3, 6))

    assert_as_torch(program)


def test_before_and_after_stand_around_it():
    model, expected = net(), net()
    before = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.add_decayed_weights(0.0))
    old, theirs = (optim.AdamW(x.parameters(), 0.1, weight_decay=0.3) for x in (model, expected))
    ours = gx.from_torch(old, before=before, after=gx.track_ema(0.0))
    theirs.register_step_pre_hook(
        lambda *_: [nn.utils.clip_grad_norm_(expected.parameters(), 1)].clear()
    )
    train(model, ours, range(3))
    model.a.bias.grad = torch.full_like(model.a.bias, torch.nan)
    ours.step()
    train(expected, theirs, range(3))
    assert gx.report(ours).reason == "nonfinite"
    assert_close(list(gx.ema_params(ours).values()), list(expected.parameters()), 1e-5, 1e-7)


def test_the_old_optimizer_cannot_be_used_by_mistake():
    model, expected = net(), net()
    old = optim.Adam(model.parameters())
    train(model, old, [0])
    ours = gx.from_torch(old)
    with pytest.raises(RuntimeError, match="taken this optimizer over"):
        old.step()
    with pytest.raises(RuntimeError, match="taken this optimizer over"):
        old.load_state_dict(old.state_dict())
    train(model, ours, [1])
    assert not old.state
    with pytest.raises(RuntimeError, match="taken this optimizer over"):
        old.state_dict()
    ours.copy_to(old)
    train(model, old, [2])
    train(expected, optim.Adam(expected.parameters()), range(3))
    assert_same_weights(model, expected)


class Mine(optim.AdamW):
    pass


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.SparseAdam, Mine])
def test_other_classes_are_refused_by_name(kind):
    with pytest.raises(TypeError, match=f"take over {kind.__name__}"):
        gx.from_torch(kind(net().parameters()))


def test_a_refusal_leaves_the_optimizer_as_it_was():
    def program(model, take):
        old = optim.Adam(model.parameters())
        train(model, old, [0])
        with pytest.raises(ValueError, match="own_loop"):
            gx.from_torch(old, before=gx.accumulate(2))
        train(model, take(old), [1])

    assert_as_torch(program)
    with pytest.raises(ValueError, match="differentiable"):
        gx.from_torch(optim.Adam(net().parameters(), differentiable=True))


LATE = [
    (optim.AdamW, {"amsgrad": True}),
    (optim.RMSprop, {"momentum": 0.9}),
    (optim.RMSprop, {"centered": True}),
]


@pytest.mark.parametrize(("kind", "options"), LATE)
def test_a_group_with_more_moments_restarts_no_count(kind, options):
    def program(model, take):
        optimizer = take(kind(model.a.parameters(), 0.1))
        train(model, optimizer, range(5))
        optimizer.add_param_group({"params": model.b.parameters(), **options})
        train(model, optimizer, range(5, 8))
        assert [int(optimizer.state[x.bias]["step"]) for x in (model.a, model.b)] == [8, 3]

    assert_as_torch(program)


@pytest.mark.parametrize(("kind", "options"), LATE)
@pytest.mark.parametrize("saved_by_torch", [False, True])
@pytest.mark.parametrize("saved_with", [False, True])
def test_a_checkpoint_with_other_moments_goes_on(kind, options, saved_by_torch, saved_with):
    def program(model, take):
        first, second = (options, {}) if saved_with else ({}, options)
        optimizer = kind(model.parameters(), 0.1, **first)
        train(model, optimizer := optimizer if saved_by_torch else take(optimizer), range(5))
        saved, optimizer = optimizer.state_dict(), take(kind(model.parameters(), 0.1, **second))
        optimizer.load_state_dict(through_a_file(saved))
        train(model, optimizer, range(5, 8))
        assert optimizer.state[model.a.bias]["step"] == 8

    assert_as_torch(program)


@pytest.mark.parametrize(
    "stages",
    [{"before": gx.adam(0.1)}, {"after": gx.sgd(0.1)}, {"after": gx.add_decayed_weights(0.1)}],
)
def test_what_would_climb_the_loss_is_refused(stages):
    old = optim.Adam(net().parameters())
    with pytest.raises(ValueError, match=f"{next(iter(stages))}="):
        gx.from_torch(old, **stages)
    old.step()


def test_adafactors_epsilon_is_that_of_each_parameters_own_dtype():
    dtypes = torch.float32, torch.float64, torch.float32
    theirs = [nn.Parameter(torch.randn(4, 3, dtype=dtype)) for dtype in dtypes]
    ours = copy.deepcopy(theirs)
    for a, b in zip(theirs, ours, strict=True):
        a.grad = 1e-9 * torch.randn_like(a)  # Between the epsilons of the two dtypes.
        b.grad = a.grad.clone()
    # A group each, as torch's loop keeps the first parameter's epsilon for the rest of its group.
    optim.Adafactor([{"params": [p]} for p in theirs]).step()
    gx.from_torch(optim.Adafactor(ours)).step()
    torch.testing.assert_close(ours, theirs)
