"""An optimizer's own checkpoints."""

import itertools
import os
import signal
import sys

import pytest
import torch

import gradtx as gx
from tests.bridge.twins import (
    ADAMW,
    assert_same_weights,
    give_grads,
    net,
    scalars,
    step_with,
    through_a_file,
    train,
)
from tests.checks import assert_same_bits, copy_of

pytestmark = pytest.mark.usefixtures("plain_torch")


@pytest.fixture(params=["torch's form", "flat"])
def carry(request):
    def carry(source, target, **options):
        if request.param == "flat":
            saved = through_a_file(gx.state_dict(source))
            assert gx.load_state_dict(target, saved, **options) is target
        else:
            target.load_state_dict(through_a_file(source.state_dict()), **options)
        return target

    return carry


def trained(tx=ADAMW, model=None):
    model = net() if model is None else model
    optimizer = gx.Optimizer(model, tx)
    train(model, optimizer, range(2), missing=["a.bias"])
    optimizer.param_groups[0]["lr"] = 0.03
    train(model, optimizer, [2])
    return model, optimizer


def test_state_goes_by_name(carry):
    tx, model = gx.sgd(1.0, momentum=0.9), scalars(left=0.0, right=0.0)
    optimizer = gx.Optimizer(model, tx)
    step_with(model, optimizer, left=1, right=-10)
    other = scalars(right=10.0, left=-1.0)
    step_with(other, carry(optimizer, gx.Optimizer(other, tx)), left=0, right=0)
    assert [other.left.item(), other.right.item()] == pytest.approx([-1.9, 19])


@pytest.mark.parametrize("compiled_first", [False, True])
def test_torch_compiles_prefix_is_left_out(carry, compiled_first):
    def wrapped(model, compiled):
        return torch.compile(model, backend="eager") if compiled else model

    tx, model, other = gx.adamw(0.1, weight_decay=0.1, mask="a.*"), net(), net("cba")
    _, optimizer = trained(tx, wrapped(model, compiled_first))
    assert optimizer.state_dict()["param_groups"][0]["param_names"][0] == "a.weight"
    other.load_state_dict(model.state_dict())
    train(other, carry(optimizer, gx.Optimizer(wrapped(other, not compiled_first), tx)), [3])
    train(model, optimizer, [3])
    assert_same_weights(other, model)


@pytest.mark.parametrize("stage", [gx.clip_by_global_norm(1e6), gx.add_decayed_weights(1e-30)])
@pytest.mark.parametrize("added", [False, True])
def test_a_stage_without_state_may_come_or_go(carry, stage, added):
    chains = gx.adam(0.1), gx.chain(stage, gx.adam(0.1))
    (model, optimizer), other = trained(chains[not added]), net()
    other.load_state_dict(model.state_dict())
    train(other, carry(optimizer, gx.Optimizer(other, chains[added])), [3])
    train(model, optimizer, [3])
    assert_same_weights(other, model)


def test_new_leaves_need_strict_false(carry, caplog):
    (model, optimizer), other, fresh = trained(model=net("ab")), net("bc"), net("c")
    other.b.load_state_dict(model.b.state_dict())
    resumed = gx.Optimizer(other, ADAMW)
    before = resumed.state_dict()
    with pytest.raises(ValueError, match=r"c\.weight.*strict=False"):
        carry(optimizer, resumed)
    assert_same_bits(resumed.state_dict()["state"], before["state"])
    assert resumed.state_dict()["param_groups"] == before["param_groups"]
    train(other, carry(optimizer, resumed, strict=False), [3])
    assert "mu/c.weight" in caplog.text and "mu/a.weight" in caplog.text
    train(model, optimizer, [3])
    train(fresh, torch.optim.AdamW(fresh.parameters(), 0.03, weight_decay=0.1), [3])
    assert_same_weights(other.b, model.b)
    assert_same_weights(other.c, fresh.c)


def test_new_stages_need_strict_false(carry, caplog):
    other = scalars(w=0.0)
    optimizer = gx.Optimizer(other, ADAMW)
    step_with(other, optimizer, w=1)
    resumed = gx.Optimizer(other, gx.chain(gx.sgd(1.0, 0.9), gx.track_ema(0.5)))
    gx.assign(other, {"w": torch.tensor([5.0])})
    with pytest.raises(ValueError, match="scale_by_adam/mu/w"):
        carry(optimizer, resumed)
    carry(optimizer, resumed, strict=False).param_groups[0]["lr"] = 2.0
    assert "trace/trace/w" in caplog.text and "scale_by_adam/mu/w" in caplog.text
    step_with(other, resumed, w=1)
    assert (other.w.item(), gx.ema_params(resumed)["w"].item()) == (3, 4)


def test_other_names_are_not_matched_by_their_order():
    with pytest.raises(ValueError, match=r"'x\.weight'"):
        gx.Optimizer(net("xyz"), ADAMW).load_state_dict(trained()[1].state_dict())


def test_a_frozen_layers_state_survives_a_resume():
    (model, optimizer), other = trained(), net()
    other.load_state_dict(model.state_dict())
    for each in model, other:
        each.a.requires_grad_(False)
    resumed = gx.Optimizer(other, ADAMW)
    resumed.load_state_dict(optimizer.state_dict())
    for each, its in (model, optimizer), (other, resumed):
        train(each.requires_grad_(), its, [3])
    assert_same_weights(other, model)


def test_rates_follow_their_labels_in_any_order(carry):
    chains, labels = {"fast": gx.sgd(1.0), "slow": gx.sgd(0.1)}, {"a": "fast", "b": "slow"}
    model = scalars(a=0.0, b=0.0)
    optimizer = gx.Optimizer(model, gx.partition(chains, labels))
    optimizer.param_groups[0]["lr"] = 0.5
    resumed = gx.Optimizer(model, gx.partition(dict(reversed(chains.items())), labels))
    step_with(model, carry(optimizer, resumed), a=1, b=1)
    assert [model.a.item(), model.b.item()] == [-0.5, -0.1]


def test_saving_copies_and_loading_is_in_place():
    model, optimizer = trained()
    saved = optimizer.state_dict()
    kept, moment = copy_of(saved), optimizer.state[model.b.bias]["exp_avg"]
    train(model, optimizer, [3])
    optimizer.load_state_dict(saved)
    assert torch.equal(moment, kept["state"][3]["scale_by_adam/mu"])
    train(model, optimizer, [3])
    assert_same_bits(saved["state"], kept["state"])


def test_torchs_hooks_see_the_whole_state_dict():
    _, optimizer = trained()
    calls = []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["saving", "loaded"] and gx.report(optimizer).step == 3


def test_the_flat_form_is_told_from_torchs():
    _, optimizer = trained()
    with pytest.raises(ValueError, match=r"gx\.load_state_dict"):
        optimizer.load_state_dict(gx.state_dict(optimizer))


def test_explain_takes_an_optimizer():
    assert "scale_by_adam" in str(gx.explain(trained()[1]))


def interrupted(call, line):
    """Whether the call got as far as its nth line in gradtx, where Ctrl-C comes."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("gradtx"):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    # A job in the background starts with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return False


def test_ctrl_c_leaves_all_old_or_all_new(cpu_backend):
    model, optimizer = trained(model=net("a"))
    start = copy_of(model.state_dict()), optimizer.state_dict()

    def restart():
        model.load_state_dict(start[0])
        optimizer.load_state_dict(start[1])
        train(model, optimizer, range(2))
        optimizer.param_groups[0]["lr"] = 0.2
        give_grads(model, 5)

    def seen():
        tensors = (x for own in optimizer.state_dict()["state"].values() for x in own.values())
        return repr([x.tolist() for x in (*model.parameters(), *tensors)])

    restart()
    old = seen()
    optimizer.step()
    outcomes, found = {old: "old", seen(): "new"}, set()
    # The plain back end runs thousands of lines.
    for line in itertools.count(0, 41 if os.environ["GRADTX_BACKEND"] == "torch" else 1):
        restart()
        finished = not interrupted(optimizer.step, line)
        found.add(outcomes[seen()])
        if finished:
            break
    assert found == {"old", "new"}
