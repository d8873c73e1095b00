"""`gx.Optimizer` on several ranks, saved and resumed in each of the ways that torch offers."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import gradtx as gx
from tests.checks import assert_close
from tests.ranks.pool import mesh_of, on_ranks, run
from tests.ranks.training import (
    Net,
    adamw,
    assert_as_stock,
    groups_of,
    plain_torch,
    started,
    train,
    train_stock,
    weights,
)
from tests.release import sharded
from tests.release.records import FOLDER

SAVED, END = 3, 8  # In mid-window, just after rank 0 alone has had a gradient for `rare`.
KINDS = ["fsdp2", "zero", "replicas"]
OPTIONS = {
    "plain": {},
    "flattened": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
}


def both(model, optimizer, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    return {"model": weights, "optimizer": state}


def set_both(model, optimizer, saved, options=None):
    parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=options)


@plain_torch
def save(kind, form, folder):
    model, optimizer = started(kind)
    train(model, optimizer, range(SAVED))
    if form == "stateful":
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    elif not (options := StateDictOptions(**OPTIONS[form])).full_state_dict:
        dcp.save(both(model, optimizer, options), checkpoint_id=folder)
    elif (saved := both(model, optimizer, options)) and dist.get_rank() == 0:
        torch.save(saved, folder / "full.pt")
    train(model, optimizer, range(SAVED, END))
    assert_as_stock(model, END)


@plain_torch
def resume(kind, form, folder):
    model, optimizer = started(kind)
    if form == "stateful":
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    else:
        if not (options := StateDictOptions(**OPTIONS[form])).full_state_dict:
            dcp.load(saved := both(model, optimizer, options), checkpoint_id=folder)
        else:
            saved = torch.load(folder / "full.pt", weights_only=True)
        if options.broadcast_from_rank0 and dist.get_rank():
            saved["optimizer"] = {}
        set_both(model, optimizer, saved, options)
    train(model, optimizer, range(SAVED, END))
    assert_as_stock(model, END)
    assert gx.report(optimizer).step == END // 2


def on_two(function, *args):
    run(2, _call, function.__name__, *args)


def _call(name, *args):
    globals()[name](*args)  # The pool would strip the function of its decorator.


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", [*OPTIONS, "stateful"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_in_mid_window_on_two_ranks_and_on_one(kind, form, tmp_path):
    on_two(save, kind, form, tmp_path)
    on_two(resume, kind, form, tmp_path)
    if form != "broadcast":
        resume("alone" if kind == "fsdp2" else kind, form, tmp_path)


@pytest.mark.parametrize("kind", ["fsdp2", "zero"])
def test_a_run_on_two_ranks_resumes_on_four(kind, tmp_path):
    on_two(save, kind, "flattened", tmp_path)
    run(4, _call, "resume", kind, "flattened", tmp_path)


def through_a_file(saved, source=None):
    """What this rank reads back, or what it reads from the file of the rank `source`."""
    torch.save(saved, file := io.BytesIO())
    files = [file.getvalue()]
    if source is not None:
        dist.broadcast_object_list(files, source)
    return torch.load(io.BytesIO(files[0]), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_each_rank_resumes_from_its_own_file_and_not_from_anothers(kind):
    with plain_torch:
        model, optimizer = started(kind)
        train(model, optimizer, range(SAVED))
        saved, state = model.state_dict(), optimizer.state_dict()
        model, optimizer = started(kind)
        model.load_state_dict(saved)
        first = through_a_file(state, source=0)
        if dist.get_rank():
            with pytest.raises(ValueError, match="only that rank's share"):
                optimizer.load_state_dict(first, strict=False)
        optimizer.load_state_dict(through_a_file(state))
        train(model, optimizer, range(SAVED, END))
    assert_as_stock(model, END)


@on_ranks(2)
def test_a_functional_state_of_another_rank_is_refused_on_all():
    params = gx.params(started("fsdp2")[0])
    state = gx.adam(0.1).init(params)
    with pytest.raises(ValueError, match="only that rank's share"):
        gx.load_state_dict(state, through_a_file(gx.state_dict(state), source=0))


@on_ranks(2)
def test_slices_that_have_moved_are_refused_even_if_not_strict():
    def optimizer_of(**sizes):
        params = [(name, torch.ones(n, requires_grad=True)) for name, n in sizes.items()]
        optimizer = gx.Optimizer(params, gx.chain(gx.shard_reduce(), gx.adam(0.1)), own_loop=True)
        optimizer.step()
        return optimizer

    with pytest.raises(ValueError, match=r"this rank's slices .* gx.state_dict"):
        optimizer_of(a=900, b=300).load_state_dict(optimizer_of(a=900).state_dict(), strict=False)


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("kind", ["zero", "replicas"])
@on_ranks(2)
def test_a_ranks_own_state_is_not_saved_as_that_of_all(kind, later, tmp_path):
    with plain_torch:
        model, optimizer = started(kind)
        train(model, optimizer, range(1))
    saved = {"optimizer": optimizer.state_dict()}
    with pytest.raises((dcp.CheckpointException, ValueError), match="only this rank's share"):
        if later:
            dcp.async_save(saved, checkpoint_id=tmp_path).result()
        else:
            dcp.save(saved, checkpoint_id=tmp_path)


@on_ranks(2)
def test_one_replica_may_save_alone():
    model, tx = Net(), gx.chain(gx.shard_reduce(scatter=False), adamw())
    optimizer = gx.Optimizer(model, tx, own_loop=True)
    if dist.get_rank() == 0:
        assert both(model, optimizer)["optimizer"]["state"].keys() == weights(model).keys()


@pytest.mark.parametrize("form", ["plain", "flattened"])
@pytest.mark.parametrize("kind", ["fsdp2", "zero"])
@on_ranks(2)
def test_copies_factors_ties_and_frozen_weights_resume(kind, form, tmp_path):
    def start():
        model, options = Net(always=True), StateDictOptions(**OPTIONS[form])
        model.rare.weight = model.head.weight
        stages = [gx.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9), gx.track_ema(0.5)]
        if kind == "fsdp2":
            fully_shard(model, mesh=mesh_of(dp=2))
        else:
            stages.insert(0, gx.shard_reduce())
        return model, gx.Optimizer(model, gx.chain(*stages), own_loop=True), options

    def finish(model, optimizer):
        train(model, optimizer, range(2, 4))
        with optimizer.averaged():
            averages = {name: p.clone() for name, p in weights(model).items()}
        del averages["body.weight"]  # torch leaves out the state of what is frozen.
        return weights(model), averages

    with plain_torch:
        model, optimizer, options = start()
        train(model, optimizer, range(2))
        model.body.weight.requires_grad_(False)
        dcp.save(both(model, optimizer, options), checkpoint_id=tmp_path)
        expected = finish(model, optimizer)
        model, optimizer, options = start()
        model.body.weight.requires_grad_(False)
        dcp.load(saved := both(model, optimizer, options), checkpoint_id=tmp_path)
        set_both(model, optimizer, saved, options)
        assert_close(finish(model, optimizer), expected, rtol=1e-12)


@pytest.mark.parametrize("kind", ["fsdp2", "zero"])
@on_ranks(2)
def test_a_run_switches_from_torch_and_back(kind):
    model, optimizer = started(kind)
    stock = torch.optim.AdamW(groups_of(model), 0.1, weight_decay=0.1)
    train_stock(model, stock, range(4))
    optimizer.load_state_dict(stock.state_dict())
    with plain_torch:
        train(model, optimizer, range(4, 8))
    optimizer.copy_to(stock)
    optimizer.zero_grad()
    train_stock(model, stock, range(8, 12))
    assert_as_stock(model, 12)


@on_ranks(2)
def test_a_new_average_under_zero_starts_at_the_loaded_weights():
    w, plain = torch.zeros(5, requires_grad=True), gx.chain(gx.shard_reduce(), gx.sgd(1.0))
    first = gx.Optimizer([w], plain, own_loop=True)
    second = gx.Optimizer([w], gx.chain(plain, gx.track_ema(0.5)), own_loop=True)
    w.grad = -torch.arange(5.0)
    with plain_torch:
        first.step()
        gx.load_state_dict(second, gx.state_dict(first), strict=False)
        second.step()
    assert_close(gx.ema_params(second)["0"], 1.5 * torch.arange(5.0))


@on_ranks(2)
def test_the_releases_folder_opens():
    with plain_torch:
        model, optimizer = sharded.started()
        dcp.load(saved := both(model, optimizer), checkpoint_id=FOLDER / "fsdp2")
        set_both(model, optimizer, saved)
        sharded.train(model, optimizer, range(sharded.STEPS, 6))
    oracle = sharded.network()
    sharded.train(oracle, torch.optim.AdamW(oracle.parameters(), 0.1, weight_decay=0.1), range(6))
    assert_close(weights(model), weights(oracle), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_with_the_prefix_of_compile_opens_once_converted(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    tx, params = gx.adam(0.1), gx.params(Net())
    with plain_torch:
        saved = gx.state_dict(tx.update(params, tx.init(params))[1])
    spelled = {key.replace("u/", "u/_orig_mod."): value for key, value in saved.items()}
    dcp.save(spelled, checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "state.pt")
    state = gx.load_state_dict(tx.init(params), torch.load(tmp_path / "state.pt"))
    assert_close(gx.state_dict(state), saved, rtol=0)
