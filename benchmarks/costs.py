"""Other costs of a step: the first call on a cold cache, peak memory, and growth with size."""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import gradtx as gx
from benchmarks import contestants as c
from benchmarks import harness, shapes

_COLD = """
from benchmarks import contestants, harness, shapes
print(harness.timed(contestants.gradtx(shapes.{tree}, {device!r})(), {device!r}) / 1e3)
"""


def cold_start(tree, device):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"GRADTX_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _COLD.format(tree=tree, device=device)]
        return float(subprocess.check_output(command, env=env))


def extra_peak(work, device):
    """Bytes. On the CPU this is the process's resident set, so it needs Linux."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return max(status("VmHWM") - before, 0)


def memory(device):
    sizes = shapes.gpt2()
    params, grads = shapes.tree(sizes, device), shapes.tree(sizes, device)
    total, tx = (
        sum(p.nbytes for p in params.values()),
        c.chain(gx.chain(gx.accumulate(2), gx.adamw(1e-4))),
    )
    held = [tx.init(params)]

    def call():
        held[0] = tx.step(grads, held[0], params, donate=True)[1]

    works = {
        "global_norm": partial(gx.global_norm, grads),
        "a held call": call,
        "a closing call": call,
    }
    works["a donated step"] = c.gradtx(sizes, device)()
    for work in works.values():
        work()
    for name, work in works.items():
        share = 100 * extra_peak(work, device) / total
        yield {"row": f"extra peak memory of {name}", "% of parameters": share}


def growth(device, rounds):
    pairs = {
        "leaves": (shapes.small(2_000), shapes.small(20_000)),
        "elements": (shapes.small(20, (1_000_000,)), shapes.small(20, (10_000_000,))),
    }
    for name, both in pairs.items():
        steps = harness.in_turns([c.gradtx(sizes, device) for sizes in both], device, rounds)
        inits = [partial(c.chain().init, shapes.tree(sizes, device)) for sizes in both]
        inits = harness.in_turns([lambda f=f: f for f in inits], device, 7, warmup=1)
        row = {"row": f"10 times the {name}", "step": steps[1] / steps[0]}
        yield row | {
            "init": inits[1] / inits[0],
            "larger step ms": steps[1],
            "larger init ms": inits[1],
        }


def _labelled(labels, device):
    """A step of gx.Optimizer and of a scheduler, with four leaves under each label."""
    model = torch.nn.ParameterList(shapes.tree(shapes.small(4 * labels, (64,)), device).values())
    parts = {i: gx.adamw(c.RATE * 0.98**i) for i in range(labels)}
    optimizer = gx.Optimizer(
        model, gx.partition(parts, {str(i): i // 4 for i in range(4 * labels)})
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    for param in model:
        param.grad = torch.ones_like(param)
    return lambda: lambda: (optimizer.step(), scheduler.step())


def _users_sum(leaves, device):
    def update(updates, state, params):
        total = {name: state[name] + update for name, update in updates.items()}
        return total, total

    tx = gx.GradientTransformation(lambda p: {k: torch.zeros_like(v) for k, v in p.items()}, update)
    return c.gradtx(shapes.small(leaves, (64,)), device, tx)


def chain_growth(device, rounds):
    few, many = harness.in_turns([_labelled(n, device) for n in (20, 80)], device, 10 * rounds)
    yield {"row": "4 times the labels", "step": many / few, "larger step ms": many}
    few, many = harness.in_turns([_users_sum(n, device) for n in (1_000, 16_000)], device, 7)
    yield {
        "row": "16 times the leaves of a user's transform",
        "step": many / few,
        "larger step ms": many,
    }


def main(args):
    trees = {"GPT-2": "gpt2()", "10,000 leaves": "small(10_000)"}
    parts = {
        "cold": (
            {"row": f"first step on a cold cache, {name}", "seconds": cold_start(tree, args.device)}
            for name, tree in trees.items()
        ),
        "memory": memory(args.device),
        "growth": growth(args.device, args.rounds),
        "chains": chain_growth(args.device, args.rounds),
    }
    rows = [harness.show(row) for name, part in parts.items() if args.only in name for row in part]
    if not args.only:
        harness.save("costs", args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
