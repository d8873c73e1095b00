"""A folder that the release's optimizer wrote under FSDP2. To write it, in the release's tree:

python -m tests.release.sharded
"""

import contextlib
import os

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import gradtx as gx
from tests.ranks.pool import mesh_of, run
from tests.release.records import FOLDER

STEPS = 3


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)


def started():
    model = fully_shard(network(), mesh=mesh_of(dp=2))
    return model, gx.Optimizer(model, gx.adamw(0.1, weight_decay=0.1))


def train(model, optimizer, steps):
    for i in steps:
        optimizer.zero_grad()
        model((i + torch.arange(3.0)).cos()[None]).square().sum().backward()
        optimizer.step()


def write_on_a_rank():
    model, optimizer = started()
    train(model, optimizer, range(STEPS))
    weights, state = get_state_dict(model, optimizer)
    with contextlib.chdir(FOLDER):  # The metadata keeps the path that it is given.
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id="fsdp2")


if __name__ == "__main__":
    from tests.release.write import RELEASE, fingerprint

    assert fingerprint() == RELEASE, "this is not the release"
    os.environ["GRADTX_BACKEND"] = "torch"
    run(2, write_on_a_rank)
