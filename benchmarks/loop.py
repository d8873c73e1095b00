"""Whole training loops, forward and backward included, against stock torch's.

Each is a window of 4 micro-batches, a check, a clip and AdamW. Stock torch has no check, and its
AdamW is fused.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.func import functional_call

import gradtx as gx
from benchmarks import harness
from benchmarks.contestants import DECAY, RATE

WINDOW = 4
TX = gx.chain(
    gx.accumulate(WINDOW),
    gx.check_finite(),
    gx.clip_by_global_norm(1.0),
    gx.adamw(RATE, weight_decay=DECAY),
)


def mlp(device):
    """The 6 leaves of `shapes.mlp`, on 16 rows."""
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    x, y = torch.randn(16, 32, device=device), torch.randn(16, 1, device=device)
    return nn.Sequential(*layers).to(device), lambda run: nn.functional.mse_loss(run(x), y)


def transformer(device):
    """4 layers of width 64, on 8 rows of 32 tokens."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
    layers = nn.Embedding(256, 64), *(copy.deepcopy(layer) for _ in range(4)), nn.Linear(64, 256)
    x, y = torch.randint(256, (2, 8, 32), device=device)
    model = nn.Sequential(*layers).to(device)
    return model, lambda run: nn.functional.cross_entropy(run(x).flatten(0, 1), y.flatten())


def distilgpt2(device):
    """On 2 rows of 64 tokens."""
    from examples import finetune

    x = torch.randint(50257, (2, 64), device=device)
    return finetune.pretrained().to(device), lambda run: run(input_ids=x, labels=x).loss


def stock(model, loss_of):
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)

    def work():
        for _ in range(WINDOW):
            (loss_of(model) / WINDOW).backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return work


def with_grad_step(model, loss_of, installs):
    def loss_fn(params):
        if installs:
            return loss_of(model)
        return loss_of(lambda *args, **keywords: functional_call(model, params, args, keywords))

    params, module = gx.params(model), model if installs else None
    states = [TX.init(params)]

    def work():
        for _ in range(WINDOW):
            states[0] = TX.grad_step(loss_fn, states[0], params, module=module, donate=True)[1]

    return work


def with_optimizer(model, loss_of):
    optimizer = gx.Optimizer(model, TX, own_loop=True)

    def work():
        for _ in range(WINDOW):
            optimizer.backward(loss_of(model))
            optimizer.step()

    return work


MODELS = {  # Each with its share of --rounds.
    "an MLP of 6 leaves": (mlp, 50),
    "a small transformer": (transformer, 5),
    "distilgpt2": (distilgpt2, 1),
}
WAYS = {
    "grad_step, module=": partial(with_grad_step, installs=True),
    "grad_step, functional_call": partial(with_grad_step, installs=False),
    "optimizer.backward": with_optimizer,
}


def main(args):
    rows = []
    for name, (make, repeats) in MODELS.items():
        if args.only in name:
            model, loss_of = make(args.device)
            works = [way(copy.deepcopy(model), loss_of) for way in (stock, *WAYS.values())]
            contestants = [lambda work=work: work for work in works]
            theirs, *ours = harness.in_turns(contestants, args.device, repeats * args.rounds)
            speeds = {way: theirs / mine for way, mine in zip(WAYS, ours, strict=True)}
            rows.append(harness.show({"row": name, "stock ms": theirs, **speeds}))
    if not args.only:
        harness.save("loop", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
