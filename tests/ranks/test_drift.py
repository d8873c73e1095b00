"""Ranks stay in step with each other and with `torch.optim`, or are told."""

import dataclasses
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import gradtx as gx
from gradtx.distributed.dtensors import form_of
from tests.checks import assert_close, t
from tests.ranks.pool import mesh_of, mine, on_ranks, run
from tests.ranks.training import (
    WINDOW,
    Net,
    adamw,
    assert_as_stock,
    groups_of,
    plain_torch,
    train,
    train_stock,
    weights,
)

SCATTER = pytest.mark.parametrize("scatter", [True, False])


@pytest.mark.parametrize("length", [1, 4096])
@SCATTER
@on_ranks(2)
def test_different_weights_are_told_on_the_first_step(scatter, length):
    tx, same = gx.chain(gx.shard_reduce(scatter=scatter), gx.sgd(1.0)), torch.ones(length)
    apart = torch.full((length,), mine(0.0, 10.0))
    with pytest.raises(RuntimeError, match="ranks 0 and 1 hold different parameters"):
        tx.step(same, tx.init(same), apart)
    w, state = tx.step(same, tx.init(apart), same)  # They have been loaded since init.
    assert not w.any()
    with pytest.raises(RuntimeError, match="hold different parameters"):
        tx.step(same, gx.load_state_dict(state, gx.state_dict(state)), apart)


@SCATTER
@on_ranks(2)
def test_weights_are_compared_on_every_step_of_every_model(scatter):
    tx, g = gx.chain(gx.shard_reduce(scatter=scatter), gx.sgd(1.0)), t(1, 1, 1)
    first, second = tx.init(g), tx.init(g)
    w, first = tx.step(g, first, t(0, 0, 0), donate=True)
    with pytest.raises(RuntimeError, match="hold different parameters"):
        tx.step(g, second, g * mine(1, 2))
    w[1] = mine(100, -1)
    for step in tx.step, lambda g, *rest, **k: tx.grad_step(torch.sum, *rest, **k):
        with pytest.raises(RuntimeError, match="hold different parameters"):
            step(g, first, w, donate=True)
    assert_close(w, t(-1, mine(100, -1), -1))
    assert gx.report(first).step == 1


@pytest.mark.parametrize("how", ["set", "chain", "tensor", "schedule", "by leaf", "group", "step"])
@SCATTER
@on_ranks(2)
def test_hyperparameters_that_differ_by_rank_are_refused(scatter, how):
    def chain(rate):
        return gx.chain(gx.shard_reduce(scatter=scatter), gx.sgd(rate))

    rate, w = mine(0.5, 1.0), {"w": t(0, 0).requires_grad_()}
    forms = {"tensor": t(rate)[0], "schedule": lambda _: rate, "by leaf": {"w": rate}}
    tx, g = chain(forms.get(how, 1.0)), {"w": t(1, 1)}
    with plain_torch:
        state = gx.Optimizer(w.values(), tx, own_loop=True) if how == "group" else tx.init(w)
        if how in ("set", "group"):
            state, w["w"].grad = gx.set_hyperparams(state, learning_rate=rate), g["w"]
        state = mine(state, tx.update(g, state)[1]) if how == "step" else state
        with pytest.raises(RuntimeError, match="ranks 0 and 1 have different hyperparameters"):
            tx = chain(rate) if how == "chain" else tx
            state.step() if how == "group" else tx.step(g, state, w, donate=True)
    assert not w["w"].any()


def test_a_state_from_before_the_process_group_is_refused():
    tx = gx.chain(gx.shard_reduce(), gx.sgd(1.0))
    run(2, _step_with, pickle.dumps((tx, tx.init(t(0)))))


def _step_with(pickled):
    tx, state = pickle.loads(pickled)
    for step in tx.step, lambda _, *rest: tx.grad_step(torch.sum, *rest):
        with pytest.raises(RuntimeError, match="before init_process_group"):
            step(t(mine(1, 3)), state, t(0))


@on_ranks(2)
def test_a_gradient_of_no_items_is_no_gradient():
    a, b = t(1).requires_grad_(), t(1).requires_grad_()
    tx = gx.chain(gx.shard_reduce(), gx.add_decayed_weights(0.5), gx.sgd(1.0))
    a.grad, b.grad = mine((None, t(1)), (t(0), None))
    with plain_torch:
        gx.Optimizer([a, b], tx, own_loop=True).step(weight=mine(0, 1))
    assert (a, b) == (0.5, 1)


@on_ranks(2)
def test_an_optimizer_tells_of_different_weights_when_its_window_closes():
    w = t(mine(0, 10)).requires_grad_()
    tx = gx.chain(gx.accumulate(2), gx.shard_reduce(), gx.sgd(1.0))
    optimizer, w.grad = gx.Optimizer([w], tx, own_loop=True), t(1)
    with plain_torch:
        optimizer.step()
        with pytest.raises(RuntimeError, match="hold different parameters"):
            optimizer.step()


@on_ranks(2)
def test_a_flush_on_one_rank_is_told():
    tx = gx.chain(gx.accumulate(2), gx.shard_reduce())
    with plain_torch:
        assert tx.update(t(mine(1, 3)), tx.init(t(0)), flush=True)[0] == 2
        state = tx.init(t(0))
        with pytest.raises(RuntimeError, match=r"only the ranks \[0\] closed this window"):
            for _ in range(2):
                state = tx.update(t(1), state, flush=mine(True, False))[1]


@on_ranks(2)
def test_a_users_state_before_the_reduction_is_each_ranks_own(tmp_path):
    def update(grads, state, params=None):
        return grads, {"total": state["total"] + sum(grads.values())}

    summing = gx.GradientTransformation(lambda _: {"total": t(0)}, update)
    tx, w = gx.chain(summing, gx.shard_reduce(scatter=False)), t(0).requires_grad_()
    optimizer, again = (gx.Optimizer([w], tx, own_loop=True) for _ in range(2))
    w.grad = t(mine(1, 5))
    with plain_torch:
        optimizer.step()
    again.load_state_dict(optimizer.state_dict())
    saved = gx.state_dict(again)
    with pytest.raises(dcp.CheckpointException, match="differs by rank"):
        dcp.save(saved, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="only that rank's share"):
        gx.load_state_dict(tx.init([w]), saved | {"owner": torch.tensor([0, 2])})
    saved = gx.state_dict(gx.load_state_dict(tx.init([w]), saved))
    assert [x.item() for key, x in saved.items() if key.endswith("total")] == [mine(1, 5)]


@pytest.mark.parametrize("given", ["wrapper", "module", "parameters"])
@on_ranks(2)
def test_no_sync_with_accumulate_is_refused(given):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    first = {"wrapper": model, "module": model.module, "parameters": model.parameters()}[given]
    optimizer = gx.Optimizer(first, gx.chain(gx.accumulate(2), gx.sgd(0.1)), own_loop=True)
    with plain_torch:
        model(t(1, 2)).sum().backward()
        optimizer.step()
        with model.no_sync():
            model(t(1, 2)).sum().backward()
            with pytest.raises(RuntimeError, match="no_sync"):
                optimizer.step()


def collectives(function):
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        result = function()
    return result, sum(event.name.startswith("c10d::") for event in recorded.events())


@pytest.mark.parametrize("declared", [True, False])
@on_ranks(2)
def test_partial_gradients_are_summed_once_a_window_or_told(declared):
    mesh, tx = mesh_of(tp=2), gx.accumulate(3)
    params = {"w": distribute_tensor(t(0, 0), mesh, [Replicate()])}
    options = {"mesh": mesh, "placements": {"w": {"tp": Partial()}}} if declared else {}
    state, sent = tx.init(params, **options), []
    with plain_torch, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for call in range(3):
            grads = {"w": DTensor.from_local(t(1, 2) * mine(1, 10) * (call + 1), mesh, [Partial()])}
            (updates, state), n = collectives(lambda g=grads, s=state: tx.update(g, s))
            sent.append(n > 0)
            state = gx.load_state_dict(state, gx.state_dict(state))
    assert_close(updates["w"].full_tensor(), t(22, 44))
    assert sent == [not declared, not declared, True]
    assert any("declare it" in str(warning.message) for warning in told) != declared


@SCATTER
@on_ranks(2)
def test_only_none_on_every_rank_counts_as_none(scatter):
    tx = gx.chain(gx.shard_reduce(scatter=scatter), adamw())
    ours, theirs = ([torch.ones(n).requires_grad_() for n in (1, 2, 3)] for _ in range(2))
    optimizer = gx.Optimizer(ours, tx, own_loop=True)
    stock = torch.optim.AdamW(theirs, 0.1, weight_decay=0.1)
    # For each step, and each parameter in it, the ranks that have a gradient.
    for holders in ["01", "0", ""], ["", "1", ""], ["", "", ""], ["0", "", "0"], ["1", "01", ""]:
        for p, q, ranks in zip(ours, theirs, holders, strict=True):
            p.grad = torch.full_like(p, mine(2, -6)) if mine("0", "1") in ranks else None
            mean = sum({"0": 1.0, "1": -3.0}[rank] for rank in ranks)
            q.grad = torch.full_like(q, mean) if ranks else None
        optimizer.step()
        stock.step()
        assert_close(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("change", ["unfreeze", "add_param_group"])
@pytest.mark.parametrize("at", [2, 3])
@on_ranks(2)
def test_parameters_join_under_zero(change, at):
    def trained(make, loop):
        model = Net()
        model.rare.requires_grad_(False)
        optimizer = make([p for p in model.parameters() if p.requires_grad or change == "unfreeze"])
        loop(model, optimizer, range(at))
        model.rare.requires_grad_(True)
        if change == "add_param_group":
            optimizer.add_param_group({"params": model.rare.parameters(), "lr": 0.3})
        loop(model, optimizer, range(at, 10))
        return weights(model)

    tx = gx.chain(gx.accumulate(WINDOW), gx.shard_reduce(), adamw())
    with plain_torch:
        ours = trained(lambda params: gx.Optimizer(params, tx, own_loop=True), train)
    theirs = trained(lambda params: torch.optim.AdamW(params, 0.1, weight_decay=0.1), train_stock)
    assert_close(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize("given", ["module", "groups"])
@on_ranks(2)
def test_parameters_are_swapped_for_shards_after_the_optimizer_is_made(given):
    """As accelerate does: placeholders while the model is sharded, and then the new parameters."""
    from torch.distributed.fsdp import fully_shard

    model, tx = Net(always=True), gx.chain(gx.accumulate(WINDOW), adamw())
    if given == "module":
        rates = {"body.*": 0.05, "*": 0.1}
        tx = gx.chain(gx.accumulate(WINDOW), gx.adamw(rates, weight_decay=0.1))
    optimizer = gx.Optimizer(model if given == "module" else groups_of(model), tx, own_loop=True)
    optimizer.load_state_dict(optimizer.state_dict())
    names = {p: name for name, p in model.named_parameters()}
    places = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"][:] = [torch.empty(1, dtype=p.dtype) for p in group["params"]]
    fully_shard(model, mesh=mesh_of(dp=2))
    for group, held in zip(optimizer.param_groups, places, strict=True):
        group["params"] = [model.get_parameter(name) for name in held]
    with plain_torch:
        train(model, optimizer, range(6))
    assert_as_stock(model, 6)


@on_ranks(2)
def test_the_prefix_of_ddp_is_in_neither_globs_nor_checkpoints():
    tx = gx.adamw({"body.*": 0.05, "*": 0.1}, weight_decay=0.1, mask=["body.*", "rare.*", "head.*"])
    model = Net(always=True)
    wrapper = DistributedDataParallel(model)
    first, second = gx.Optimizer(wrapper, tx), gx.Optimizer(model, tx)
    with plain_torch:
        train_stock(wrapper, first, range(2))
        assert "scale_by_adam/mu/body.weight" in gx.state_dict(first)
        assert "body.weight" in first.state_dict()["param_groups"][0]["param_names"]
        second.load_state_dict(first.state_dict())
        train_stock(wrapper, second, range(2, 4))
        gx.load_state_dict(first, gx.state_dict(second))
        train_stock(wrapper, first, range(4, 6))
    assert_as_stock(model, 6)


@pytest.mark.parametrize("alike", [True, False])
@SCATTER
@on_ranks(2)
def test_a_channels_last_leaf_is_reduced_element_by_element(scatter, alike):
    last, tx = torch.channels_last, gx.chain(gx.shard_reduce(scatter=scatter), adamw())
    theirs = torch.randn(2, 3, 4, 5, dtype=torch.float64).requires_grad_()
    order = last if alike else mine(last, torch.contiguous_format)
    ours = theirs.detach().clone(memory_format=order).requires_grad_()
    optimizer, stock = gx.Optimizer([ours], tx, own_loop=True), torch.optim.AdamW([theirs], 0.1)
    stock.param_groups[0]["weight_decay"] = 0.1
    for _ in range(3):
        grads = torch.randn(2, *theirs.shape, dtype=torch.float64)
        ours.grad = mine(grads[0], grads[1].contiguous(memory_format=last))
        theirs.grad = grads.mean(0)
        with plain_torch:
            optimizer.step()
        stock.step()
        gx.load_state_dict(optimizer, gx.state_dict(optimizer))
    assert_close(ours, theirs, rtol=1e-9)
    assert ours.is_contiguous(memory_format=order)


@on_ranks(2)
def test_a_piece_stays_off_the_meshs_device():
    """As under FSDP2's CPU offload, where a copy on the mesh's device would swallow a load."""
    form = form_of(distribute_tensor(torch.zeros(4), mesh_of(dp=2), [Shard(0)]))
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "meta")
    piece = torch.zeros(2)
    assert DTensor.from_local(piece, mesh, form.placements).to_local().is_meta
    dataclasses.replace(form, mesh=mesh).wrap(piece).to_local().fill_(1)
    assert piece.tolist() == [1, 1]
