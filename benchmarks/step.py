"""A whole step (unscale, check, clip, AdamW) against its peers."""

import gc
from functools import partial

import torch

import gradtx as gx
from benchmarks import contestants as c
from benchmarks import harness, shapes

GPT2, SMALL = shapes.gpt2(), shapes.small()


def _adabelief(g, m, s, *, count):
    m = 0.9 * m + 0.1 * g
    s = 0.999 * s + 0.001 * (g - m).square() + 1e-16
    return m * (1 / (1 - 0.9**count)) / ((s * (1 / (1 - 0.999**count))).sqrt() + 1e-16), m, s


def _with(*stages, **options):
    return partial(c.gradtx, optimizer=gx.chain(*stages) if stages else None, **options)


_RATE = gx.scale_by_learning_rate(c.RATE)
# Row: shapes, gradtx, the peer, and the bytes that gradtx moves for each of the peer's.
ROWS = {
    "GradScaler + clip + fused AdamW": (GPT2, c.gradtx, c.stock, 1),
    "the same, 1,000 small leaves": (SMALL, c.gradtx, c.stock, 1),
    "clip + fused AdamW, no scaler": (GPT2, c.gradtx, partial(c.stock, scaling=False), 1),
    "optax under jit, donated": (GPT2, c.gradtx, c.optax, 1),
    "torchopt, against the pure step": (GPT2, _with(donate=False), c.torchopt, 1),
    "streaming the same bytes": (GPT2, c.gradtx, c.streaming, 1),
    "Lion against AdamW, per byte": (GPT2, _with(gx.lion(c.RATE)), c.gradtx, 24 / 32),
    "own rule against AdamW": (
        GPT2,
        _with(gx.elementwise(_adabelief, ["m", "s"]), _RATE),
        c.gradtx,
        1,
    ),
    "masked decay against AdamW": (GPT2, _with(gx.adamw(c.RATE, mask="*.weight")), c.gradtx, 1),
    "channels-last against contiguous": (
        shapes.resnet50(),
        _with(order=torch.channels_last),
        c.gradtx,
        1,
    ),
    "compiled against eager": (GPT2, _with(compiled=True), c.gradtx, 1),
    "written out under torch.compile": (GPT2, c.gradtx, c.written_out, 1),
}


def main(args):
    rows = []
    for name, (sizes, ours, peer, traffic) in ROWS.items():
        if args.only not in name or (args.quick and peer is c.written_out):
            continue
        try:
            pair = [peer(sizes, args.device), ours(sizes, args.device)]
        except ImportError as error:
            print(f"{name} | skipped: {error}")
            continue
        theirs, mine = harness.in_turns(
            pair, args.device, args.rounds * (5 if sizes is SMALL else 1)
        )
        row = {"row": name, "gradtx ms": mine, "peer ms": theirs}
        rows.append(harness.show(row | {"speed-up": theirs * traffic / mine}))
        del pair
        gc.collect()
    if not args.only:
        harness.save("step", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
