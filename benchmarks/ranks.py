"""Reduce + clip + AdamW on 2 gloo ranks, GPT-2's shapes, against stock torch."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradtx as gx
from benchmarks import contestants as c
from benchmarks import harness, shapes
from tests.ranks.pool import Pool


def gradtx(scatter):
    tx = gx.chain(gx.shard_reduce(scatter=scatter), gx.clip_by_global_norm(1.0), gx.adamw(c.RATE))
    params, gradients = (
        shapes.tree(shapes.gpt2(), "cpu"),
        c.fresh_gradients(shapes.gpt2(), "cpu", 1),
    )
    held = [tx.init(params)]

    def work(grads):
        held[0] = tx.step(grads, held[0], params, donate=True)[1]

    return lambda: partial(work, gradients())


def stock(zero):
    """As DDP does at its best: lasting 25 MiB buckets, all in flight, with .grad as views."""
    params = [torch.nn.Parameter(p) for p in shapes.tree(shapes.gpt2(), "cpu").values()]
    build = (
        partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        if zero
        else torch.optim.AdamW
    )
    optimizer, gradients = (
        build(params, lr=c.RATE, fused=True),
        c.fresh_gradients(shapes.gpt2(), "cpu", 1),
    )
    members = [[]]
    for i in range(len(params)):
        if sum(params[j].nbytes for j in members[-1]) >= 25 << 20:
            members.append([])
        members[-1].append(i)
    buckets = [torch.zeros(sum(params[i].numel() for i in indices)) for indices in members]
    for bucket, indices in zip(buckets, members, strict=True):
        for i, view in zip(
            indices, bucket.split([params[i].numel() for i in indices]), strict=True
        ):
            params[i].grad = view.view_as(params[i])

    def work(grads):
        works = []
        for bucket, indices in zip(buckets, members, strict=True):
            for i in indices:
                torch.div(grads[i], dist.get_world_size(), out=params[i].grad)
            works.append(dist.all_reduce(bucket, async_op=True))
        for pending in works:
            pending.wait()
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return lambda: partial(work, list(gradients().values()))


ENTRIES = {
    "gradtx, scatter=False": partial(gradtx, False),
    "gradtx, scatter=True": partial(gradtx, True),
    "ZeroRedundancyOptimizer": partial(stock, True),
}


def race(name, rounds):
    def together(prepare):
        work = prepare()
        dist.barrier()
        return lambda: (work(), dist.barrier())

    pair = ENTRIES[name](), stock(False)
    ours, base = harness.in_turns([partial(together, entry) for entry in pair], "cpu", rounds)
    return {"row": name, "ms": ours, "all-reduce + fused AdamW ms": base, "speed-up": base / ours}


def in_fresh_processes(*args):
    pool = Pool(2)
    try:
        pool.start(race, *args)
        return pool.results()[0]
    finally:
        pool.close()


if __name__ == "__main__":
    rounds = harness.options(__doc__).rounds
    harness.save(
        "ranks", "cpu", [harness.show(in_fresh_processes(name, rounds)) for name in ENTRIES]
    )
