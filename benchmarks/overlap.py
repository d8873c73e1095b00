"""Whole training steps on 2 gloo ranks: what `grad_step` sends early, holds, and saves in time.

With `--rate`, run it in a network namespace of its own, whose loopback it then slows:
`unshare -rn python -m benchmarks.overlap --rate 2gbit`.
"""

import subprocess
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call
from torch.profiler import profile, record_function
from torch.utils import _pytree as pytree

import gradtx as gx
from benchmarks import harness
from benchmarks.backward import peak
from tests.ranks.pool import Pool

LAYERS, WIDTH, ROWS = 24, 1024, 128
BUCKETS = 8, 25  # MiB. Each contestant counts with its better one.


class Deep(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        torch.manual_seed(0)
        self.width, self.layers = (
            width,
            nn.ModuleList(nn.Linear(width, width) for _ in range(layers)),
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


class Loop:
    def __init__(self, tx, model, rows=1, streams=True):
        self.tx, self.model, self.streams, self.params = tx, model, streams, gx.params(model)
        self.state, self.x = tx.init(self.params), torch.randn(rows, model.width)

    def loss(self, params):
        return functional_call(self.model, params, self.x)

    def __call__(self):
        tx, state, params = self.tx, self.state, self.params
        if self.streams:
            self.state = tx.grad_step(self.loss, state, params, donate=True)[1]
        else:
            grads = gx.grad_and_value(self.loss, state)(params)[0]
            self.state = tx.step(grads, state, params, donate=True)[1]


def _mark(_):
    with record_function("backward ends"):
        pass


def early_share(tx, model, calls=1):
    """For each call, the elements of gradients that were sent before backward ended, and all."""
    loop, found = Loop(tx, model), []
    loop.x.requires_grad_()
    hook = model.layers[0].register_forward_hook(lambda _, x, y: y.register_hook(_mark) and None)
    for _ in range(calls):
        with profile(record_shapes=True) as profiler:
            loop()
        sizes, early = [], 0
        for event in sorted(profiler.events(), key=lambda e: e.time_range.start):
            if event.name == "backward ends":
                early = sum(sizes)
            elif event.name in _SENDS:
                sizes.append(max(pytree.tree_leaves(event.structured_input_shapes)))
        found.append((early, sum(sizes)))
    hook.remove()
    return found


# The calls, and not gloo's own events, which come when its threads get a core.
_SENDS = ("c10d::allreduce_", "c10d::send", "c10d::_reduce_scatter_base_")


def gradient_peak(tx, model):
    """Bytes in the window, and the most that a held call has in tensors beside the state."""
    loop = Loop(tx, model)
    loop(), loop()
    window = sum(x.nbytes for k, x in loop.state._tensors.items() if k.startswith("accumulate/"))
    return window + 1e6 * peak(loop)


def ours(scatter, bucket_mb, streams=True):
    reduce = gx.shard_reduce(scatter=scatter, bucket_bytes=bucket_mb << 20)
    tx = gx.chain(reduce, gx.clip_by_global_norm(1.0), gx.adamw(1e-4))
    return Loop(tx, Deep(LAYERS, WIDTH), ROWS, streams)


def stock(bucket_mb, streams=True):
    """With one bucket for everything, DDP sends after backward."""
    options = {"gradient_as_bucket_view": True, "bucket_cap_mb": bucket_mb if streams else 1 << 10}
    model = nn.parallel.DistributedDataParallel(Deep(LAYERS, WIDTH), **options)
    optimizer, x = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), torch.randn(ROWS, WIDTH)

    def work():
        model(x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return work


def race(rounds):
    def together(work):
        dist.barrier()
        return lambda: (work(), dist.barrier())

    makers = {"DDP": stock} | {f"grad_step, scatter={x}": partial(ours, x) for x in (False, True)}
    settings = [*((size, True) for size in BUCKETS), (BUCKETS[-1], False)]
    works = [partial(together, make(*x)) for make in makers.values() for x in settings]
    ms = torch.tensor(harness.in_turns(works, "cpu", rounds)).view(len(makers), -1)
    best, in_turn = ms[:, :-1].amin(1).tolist(), ms[:, -1].tolist()
    return [
        {
            "row": name,
            "ms": own,
            "speed-up": best[0] / own,
            "in turn, ms": late,
            "hidden ms": late - own,
        }
        for name, own, late in zip(makers, best, in_turn, strict=True)
    ]


def shares():
    """Buckets are small, as larger ones come from a pool that the profiler cannot see."""
    model, rows = Deep(48, 256), []
    bucket, nbytes = 4 * 257 * 256, sum(x.nbytes for x in pytree.tree_leaves(gx.params(model)))
    reduce, window = gx.shard_reduce(bucket_bytes=bucket), gx.accumulate(2)
    for name, front in {"ZeRO-1": (window, reduce), "ZeRO-2": (reduce, window)}.items():
        tx = gx.chain(*front, gx.clip_by_global_norm(1.0), gx.adamw(1e-4))
        (_, held), (early, everything) = early_share(tx, model, 2)
        row = {
            "row": name,
            "sent early": early / everything,
            "sent on a held call": held / everything,
        }
        rows.append(row | {"gradient memory": gradient_peak(tx, model) / nbytes})
    return rows


def on_two_ranks(function, *args):
    pool = Pool(2)
    try:
        pool.start(function, *args)
        return list(map(harness.show, pool.results()[0]))
    finally:
        pool.close()


if __name__ == "__main__":
    args = harness.options(__doc__, rate="slow the loopback to this rate, as tc spells it")
    if args.rate:
        if len(subprocess.check_output(["ip", "-o", "link", "show", "up"]).splitlines()):
            raise SystemExit(
                "--rate slows the loopback for all its users; run it under unshare -rn"
            )
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        limit = f"tc qdisc add dev lo root tbf rate {args.rate} burst 1mb latency 200ms"
        subprocess.run(limit.split(), check=True)
        harness.save("slow_link", "cpu", on_two_ranks(race, args.rounds))
    else:
        harness.save("overlap", "cpu", on_two_ranks(race, args.rounds))
        harness.save("streaming", "cpu", on_two_ranks(shares))
