"""What a step costs when it brings more than gradients, against the bare step."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradtx as gx
from benchmarks import contestants as c
from benchmarks import harness
from benchmarks.small import MLP, REPEATS, TINY


def adam_rule(g, m, v, *, b1, b2, eps, count):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    return m / (1 - b1**count) / ((v / (1 - b2**count)).sqrt() + eps), m, v


def warmup(step):
    return c.RATE * min(1.0, (step + 1) / 100)


def sharded(device):
    """As FSDP2 holds them. On a mesh of one rank only the host's work differs."""
    mesh = init_device_mesh(torch.device(device).type, (1,))
    return lambda tree: {k: DTensor.from_local(x, mesh, [Shard(0)]) for k, x in tree.items()}


def with_dtensors(sizes, device):
    tx, wrapped, gradients = c.chain(), sharded(device), c.fresh_gradients(sizes, device)
    params, grads = wrapped(gradients()), wrapped(gradients())
    states = [tx.init(params)]

    def work():
        states[0] = tx.step(grads, states[0], params, donate=True)[1]

    return lambda: work


_RULE = gx.chain(
    gx.elementwise(adam_rule, ["m", "v"], b1=0.9, b2=0.999, eps=1e-8),
    gx.add_decayed_weights(c.DECAY),
    gx.scale_by_learning_rate(c.RATE),
)
ROWS = {
    "the MLP, with weight=": (MLP, partial(c.gradtx, extra={"weight": 16})),
    "the MLP, with a None gradient": (MLP, partial(c.gradtx, missing="1.bias")),
    "the MLP, with a Python schedule": (
        MLP,
        partial(c.gradtx, optimizer=gx.adamw(warmup, weight_decay=c.DECAY)),
    ),
    "the MLP, with Adam as a rule": (MLP, partial(c.gradtx, optimizer=_RULE)),
    "148 small DTensors": (TINY, with_dtensors),
}


def main(args):
    rows = []
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    for name, (sizes, make) in ROWS.items():
        if args.only in name:
            pair = [c.gradtx(sizes, args.device), make(sizes, args.device)]
            bare, mine = harness.in_turns(pair, args.device, REPEATS * args.rounds, warmup=20)
            row = {"row": name, "µs": 1e3 * mine, "bare µs": 1e3 * bare, "speed": bare / mine}
            rows.append(harness.show(row))
    dist.destroy_process_group()
    if not args.only:
        harness.save("paths", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
