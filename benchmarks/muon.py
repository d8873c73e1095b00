"""Muon's step in one process against plain torch in float32, and against `torch.optim.Muon`."""

from collections import defaultdict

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


def contestant(make, sizes, device):
    params = [torch.nn.Parameter(torch.randn(size, device=device)) for size in sizes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = make(params)
    return lambda: optimizer.step


class Stacked:
    """torch's Muon in float32, with matrices of one shape as a batch."""

    def __init__(self, params):
        alike = defaultdict(list)
        for param in params:
            alike[param.shape].append(param)
        self.batches = [(own, torch.zeros_like(torch.stack(own))) for own in alike.values()]

    @torch.no_grad()
    def step(self):
        for params, momentum in self.batches:
            g, (rows, columns) = torch.stack([p.grad for p in params]), params[0].shape
            x = g.lerp_(momentum.lerp_(g, 0.05), 0.95)
            x = x.mT if rows > columns else x
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
            for _ in range(5):
                gram = x @ x.mT
                factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                x = torch.baddbmm(x, factor, x, beta=3.4445)
            size = 1e-3 * max(1, rows / columns) ** 0.5
            torch._foreach_mul_(params, 1 - 1e-4)
            torch._foreach_add_(params, (x.mT if rows > columns else x).unbind(), alpha=-size)


def ours(dtype):
    tx = gx.muon(1e-3, weight_decay=0.1, layout="torch", ns_dtype=dtype)
    return lambda params: gx.Optimizer(params, tx)


def bfloat16_table(device):
    """One for each kind of hardware. With neither, those products are up to 80 times as slow."""
    if device != "cpu" or torch.cpu._is_amx_tile_supported():
        return "muon_bfloat16"
    return "muon_bfloat16_avx512" if torch.cpu._is_avx512_bf16_supported() else None


def measure(name, sizes, makers, device, rounds):
    works = [contestant(make, sizes, device) for make in makers]
    mine, theirs = harness.in_turns(works, device, rounds)
    return harness.show({"row": name, "ms": mine, "peer ms": theirs, "speed-up": theirs / mine})


def main(args):
    cases = {
        "200 matrices of 8 by 256": shapes.small(200, (8, 256)),
        "12 blocks of width 64": blocks(12, 64),
        "4 blocks of width 256": blocks(4, 256),
        "2 blocks of width 512": blocks(2, 512),
        "1 block of width 768": blocks(1, 768),
    }
    pairs = {"muon": (ours(torch.float32), Stacked)}
    if table := bfloat16_table(args.device):
        pairs[table] = ours(torch.bfloat16), torch.optim.Muon
    for table, makers in pairs.items():
        print(table)
        rows = [
            measure(name, case, makers, args.device, args.rounds)
            for name, case in cases.items()
            if args.only in name
        ]
        if not args.only:
            harness.save(table, args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
