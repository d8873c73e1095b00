"""One run of `gx.Optimizer`, saved by each release in each form. To write them, in its tree:

python -m tests.release.forms <its commit>
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import gradtx as gx
from tests.ranks.pool import mesh_of, run
from tests.release.records import FOLDER

SAVED, END = 3, 6
# For each release, the steps in which the bias has no gradient. The first kept one count for all.
RELEASES = {"8d5e86b": (), "7bb7b4d": (1,)}
# By how the model is spread. Those that end in .pt are files, and the others folders.
FORMS = {
    "alone": ("optimizer.pt", "flat.pt", "flat", "stateful"),
    "zero": ("optimizer.pt", "full.pt", "flat"),
    "fsdp2": ("optimizer.pt", "full.pt", "flat", "stateful", "torchs"),
}


def forms_of(release, spread):
    """The first release had no flat form of an optimizer."""
    flat = ("flat.pt", "full.pt", "flat") if release == "8d5e86b" else ()
    return [form for form in FORMS[spread] if form not in flat]


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)


def started(spread):
    model = fully_shard(network(), mesh=mesh_of(dp=2)) if spread == "fsdp2" else network()
    tx = gx.chain(*[gx.shard_reduce()] * (spread == "zero"), gx.adamw(0.1, weight_decay=0.1))
    return model, gx.Optimizer(model, tx, own_loop=True)


def train(model, optimizer, steps, release):
    for i in steps:
        optimizer.zero_grad()
        model((i + torch.arange(3.0)).cos()[None]).square().sum().backward()
        if i in RELEASES[release]:
            model.bias.grad = None
        optimizer.step()


def path_of(spread, form):
    own = form == "optimizer.pt" and spread != "alone"
    return f"{spread}_{f'rank{dist.get_rank()}_' if own else ''}{form}"


def entries(form, model, optimizer):
    if form == "torchs":
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if form == "stateful":
        return {"optimizer": optimizer}
    if form == "optimizer.pt":
        return optimizer.state_dict()
    return gx.state_dict(optimizer, full=form == "full.pt")


def load(release, spread, form, model, optimizer):
    path = FOLDER / release / path_of(spread, form)
    if form.endswith(".pt"):
        saved = torch.load(path, weights_only=True)
    else:
        dcp.load(saved := entries(form, model, optimizer), checkpoint_id=path)
    if form == "torchs":
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **parts)
    elif form == "optimizer.pt":
        optimizer.load_state_dict(saved)
    elif form != "stateful":
        gx.load_state_dict(optimizer, saved)


def write(release, spread):
    model, optimizer = started(spread)
    train(model, optimizer, range(SAVED), release)
    (FOLDER / release).mkdir(exist_ok=True)
    with contextlib.chdir(FOLDER / release):  # The metadata keeps the path that it is given.
        for form in forms_of(release, spread):
            saved = entries(form, model, optimizer)
            if not form.endswith(".pt"):
                dcp.save(saved, checkpoint_id=path_of(spread, form))
            elif form != "full.pt" or dist.get_rank() == 0:
                torch.save(saved, path_of(spread, form))


if __name__ == "__main__":
    os.environ["GRADTX_BACKEND"] = "torch"
    write(sys.argv[1], "alone")
    for spread in ("zero", "fsdp2"):
        run(2, write, sys.argv[1], spread)
