"""A small network, trained on several ranks and by `torch.optim` on one big batch."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import gradtx as gx
from gradtx.distributed.dtensors import whole
from tests.checks import assert_close
from tests.ranks.pool import mesh_of

WINDOW = 2
plain_torch = mock.patch.dict(os.environ, GRADTX_BACKEND="torch")  # Ranks do not see fixtures.


class Net(torch.nn.Module):
    """Only the first half of a batch goes through `rare`, and only in every third call."""

    def __init__(self, always=False):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.rare, self.head = (torch.nn.Linear(3, n) for n in (5, 1, 1))
        self.always = always
        self.double()

    def forward(self, call, rows=range(4)):
        losses = []
        for row in rows:
            x = (torch.arange(3.0).double() * (row + 1) + call).cos()
            loss = self.body(x).square().sum() + self.head(x).square().sum()
            rare = self.always or (row < 2 and call % 3 == 2)
            losses.append(loss + self.rare(x).square().sum() if rare else loss)
        return torch.stack(losses).mean()


def groups_of(model):
    rest = [*model.rare.parameters(), *model.head.parameters()]
    return [{"params": list(model.body.parameters()), "lr": 0.05}, {"params": rest}]


def adamw():
    return gx.adamw(0.1, weight_decay=0.1)


def started(kind):
    model, window = Net(always=kind in ("fsdp2", "alone")), gx.accumulate(WINDOW)
    if kind == "fsdp2":
        fully_shard(model, mesh=mesh_of(dp=dist.get_world_size()))
        tx = gx.chain(window, adamw())
    else:
        tx = gx.chain(window, gx.shard_reduce(scatter=kind == "zero"), adamw())
    return model, gx.Optimizer(groups_of(model), tx, own_loop=True)


def train(model, optimizer, calls):
    """This rank's share of each call's batch."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for call in calls:
        optimizer.zero_grad()
        model(call, range(4 * rank // size, 4 * (rank + 1) // size)).backward()
        optimizer.step(weight=1 if model.always else 1 / size)  # FSDP2 has taken the mean.


def train_stock(model, optimizer, calls):
    for call in calls:
        (model(call) / WINDOW).backward()
        if (call + 1) % WINDOW == 0:
            optimizer.step()
            optimizer.zero_grad()


def weights(model):
    return {name: whole(p.detach()) for name, p in model.named_parameters()}


def assert_as_stock(model, calls):
    oracle = Net(model.always)
    train_stock(oracle, torch.optim.AdamW(groups_of(oracle), 0.1, weight_decay=0.1), range(calls))
    assert_close(weights(model), weights(oracle), rtol=1e-9)
