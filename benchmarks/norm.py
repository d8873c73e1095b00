"""`global_norm` against `torch.nn.utils.get_total_norm` and a streaming read."""

import torch

import gradtx as gx
from benchmarks import harness, shapes


def measure(name, tree, device, rounds):
    leaves = list(tree.values())
    size = sum(leaf.nbytes for leaf in leaves)
    # As float32 words, so that the read is bound by memory and not by conversions.
    words = torch.ones(size // 4, device=device)
    target = torch.empty_like(words)
    works = (
        lambda: gx.global_norm(tree),
        lambda: torch.nn.utils.get_total_norm(leaves, foreach=True),
        words.sum,
        lambda: target.copy_(words),
    )
    ours, theirs, read, copy = harness.in_turns([lambda w=w: w for w in works], device, rounds)
    exact = sum(leaf.double().square().sum() for leaf in leaves).sqrt()
    errors = [abs(float(work().double() / exact) - 1) for work in works[:2]]
    row = {"row": name, "gradtx ms": ours, "torch ms": theirs, "speed-up": theirs / ours}
    row |= {"share of read": read / ours, "share of copy bandwidth": copy / 2 / ours}
    return harness.show(row | {"error": errors[0], "torch's error": errors[1]})


def main(args):
    cases = {
        "GPT-2, float32": (shapes.gpt2(), torch.float32),
        "GPT-2, bfloat16": (shapes.gpt2(), torch.bfloat16),
        "1,000 small leaves": (shapes.small(), torch.float32),
    }
    rows = [
        measure(name, shapes.tree(sizes, args.device, dtype), args.device, 3 * args.rounds)
        for name, (sizes, dtype) in cases.items()
        if args.only in name
    ]
    if not args.only:
        harness.save("norm", args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
