"""Muon's step in one process against `torch.optim.Muon`."""

from contextlib import nullcontext
from unittest import mock

import torch

import gradtx as gx
from benchmarks import harness, shapes


def blocks(count, width):
    """The matrices of a transformer's blocks."""
    sizes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    return {
        f"{block}.{name}": (rows * width, columns * width)
        for block in range(count)
        for name, (rows, columns) in sizes.items()
    }


def contestant(make, sizes, device, context=nullcontext):
    params = [torch.nn.Parameter(torch.randn(size, device=device)) for size in sizes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = make(params)

    def work():
        with context():
            optimizer.step()

    return lambda: work


def in_float32():
    """torch has no switch for its cast to bfloat16, which is slow on most CPUs."""
    return mock.patch.object(torch.Tensor, "bfloat16", lambda x: x)


def measure(name, sizes, as_shipped, device, rounds):
    tx = gx.muon(1e-3, weight_decay=0.1, layout="torch")
    contestants = [
        contestant(lambda params: gx.Optimizer(params, tx), sizes, device),
        contestant(torch.optim.Muon, sizes, device, in_float32),
        *([contestant(torch.optim.Muon, sizes, device)] if as_shipped else []),
    ]
    ours, *theirs = harness.in_turns(contestants, device, rounds)
    row = {"row": name, "gradtx ms": ours}
    row |= dict(zip(("torch in float32 ms", "torch in bfloat16 ms"), theirs, strict=False))
    return harness.show(row | {"speed-up": min(theirs) / ours})


def main(args):
    cases = {
        "200 matrices of 8 by 256": (shapes.small(200, (8, 256)), True),
        "12 blocks of width 64": (blocks(12, 64), True),
        "4 blocks of width 256": (blocks(4, 256), args.device != "cpu"),
        "1 block of width 512": (blocks(1, 512), args.device != "cpu"),
    }
    rows = [
        measure(name, *case, args.device, args.rounds)
        for name, case in cases.items()
        if args.only in name
    ]
    if not args.only:
        harness.save("muon", args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
