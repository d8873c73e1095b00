"""`gx.Optimizer` on gradients that DDP or FSDP2 has already averaged."""

import gc
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as DDP

import gradtx as gx
from tests.bridge.test_equivalence import STEPS, Model, assert_same, batch, optimizer_for, train
from tests.ranks.pool import mesh_of, mine, on_ranks
from tests.transforms.catalogue import CATALOGUE, case


def plain_torch():
    return mock.patch.dict(os.environ, GRADTX_BACKEND="torch")


def line(start=0.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, start)
    return model


@pytest.mark.parametrize("given", ["wrapper", "module", "parameters", "module, then wrapped"])
@on_ranks(2)
def test_uneven_counts(given):
    model = line()
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    ddp = DDP(model)
    if first := {"wrapper": ddp, "module": model, "parameters": ddp.parameters()}.get(given):
        optimizer = gx.Optimizer(first, gx.sgd(1.0))
    ddp(torch.ones(mine(1, 3), 1)).sum().backward()
    optimizer.step(count=mine(1, 3))
    assert model.weight.item() == -1
    assert not nn.modules.module._global_forward_pre_hooks or given != "module, then wrapped"


@on_ranks(2)
def test_uneven_counts_under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(line(), mesh=mesh_of(data=2))
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    model(torch.ones(mine(1, 3), 1)).sum().backward()
    optimizer.step(count=mine(1, 3))
    assert model.weight.full_tensor().item() == -1


@on_ranks(2)
def test_uneven_weights_are_right_in_backward_and_refused_in_step():
    ddp = DDP(line())
    optimizer = optimizer_for(ddp, gx.chain(gx.accumulate(2), gx.sgd(1.0)))
    for x, weight in zip((1.0, 5.0), mine((3, 1), (1, 3)), strict=True):
        optimizer.backward(ddp(torch.tensor([x])).sum(), weight=weight)
        optimizer.step()
    assert ddp.module.weight.item() == -3
    ddp(torch.ones(1)).sum().backward()
    with pytest.raises(ValueError, match=r"optimizer\.backward"):
        optimizer.step(weight=mine(3, 1))
    optimizer.step(weight=3)


@pytest.mark.parametrize("kind", ["accumulate", "apply_every", "MultiSteps"])
@on_ranks(2)
def test_no_sync_with_a_window_is_refused(kind):
    window = gx.MultiSteps(gx.identity(), 2) if kind == "MultiSteps" else getattr(gx, kind)(2)
    ddp = DDP(line())
    optimizer = optimizer_for(ddp.parameters(), gx.chain(window, gx.sgd(1.0)))
    with ddp.no_sync():
        ddp(torch.ones(1)).sum().backward()
    with pytest.raises(RuntimeError, match=f"no_sync, and {kind}"):
        optimizer.step()


@pytest.mark.parametrize("name", ["polyak", "lbfgs"])
@on_ranks(2)
def test_the_loss_is_the_mean_over_replicas(name):
    tx = gx.polyak_sgd() if name == "polyak" else gx.lbfgs()
    ddp, alone = DDP(line(1.0)), line(1.0)
    x = torch.tensor([[1.0], [3.0]])
    for model, data in (ddp, x[mine(0, 1)]), (alone, x):
        only_me = {} if model is ddp else {"mesh": mesh_of(others=2, me=1)["me"]}
        optimizer = gx.Optimizer(model.parameters(), tx, **only_me)
        optimizer.step(lambda: ((loss := model(data).square().mean()), loss.backward())[0])  # noqa: B023
    assert ddp.module.weight.item() == pytest.approx(alone.weight.item(), abs=1e-6)
    assert name != "polyak" or alone.weight.item() == 0.5


@on_ranks(2)
def test_a_loss_is_refused_where_the_other_ranks_are_unknown():
    model = line(1.0)
    optimizer = gx.Optimizer(model, gx.polyak_sgd())
    model(torch.ones(1)).backward()
    with pytest.raises(ValueError, match="mesh="):
        optimizer.step(value=1.0)


@on_ranks(2)
def test_grad_step_refuses_a_wrapper():
    ddp, tx = DDP(line()), gx.sgd(1.0)
    params = gx.params(ddp)
    with pytest.raises(ValueError, match="shard_reduce"):
        tx.grad_step(lambda _: ddp(torch.ones(1)).sum(), tx.init(params), params, module=ddp)


@pytest.mark.parametrize("name", [case(name) for name in CATALOGUE if name != "shard_reduce"])
@on_ranks(2)
def test_every_transform_takes_the_steps_of_one_big_batch(name):
    tx, ddp, alone = CATALOGUE[name], DDP(Model()), Model()
    with plain_torch():
        optimizer = optimizer_for(ddp.module, tx)
        for x in map(batch, range(STEPS)):
            own = mine(x[:1], x[1:])
            optimizer.backward(ddp(own), weight=len(own))
            optimizer.step()
        by_itself = gx.Optimizer(alone, tx, own_loop=True, mesh=mesh_of(others=2, me=1)["me"])
        assert_same(gx.params(ddp.module), train(alone, by_itself, tx))


@pytest.mark.parametrize("how", ["late", "again", "composable"])
@on_ranks(2)
def test_a_wrapper_that_comes_after_the_optimizer_is_seen(how):
    model = line()
    optimizer = gx.Optimizer(model, gx.sgd(1.0))
    if how != "composable":
        (DDP(model) if how == "again" else model)(torch.zeros(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        gc.collect()
    wrapped, items = replicate(model) if how == "composable" else DDP(model), mine(1, 3)
    wrapped(torch.ones(items, 1)).sum().backward()
    optimizer.step(count=items)
    assert model.weight.item() == -1
