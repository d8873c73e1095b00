"""Optimizers with reductions in them, and `track_norms`, on a transformer's shapes."""

import torch

import gradtx as gx
from benchmarks import harness, shapes
from benchmarks.optimizers import RATE, Stepper


def rows(g, m, v, *, beta):
    m = beta * m + (1 - beta) * g
    v = beta * v + (1 - beta) * m.square().mean(-1, keepdim=True)
    u = m / (v.sqrt() + 1e-8)
    return u * m.norm() / (u.norm() + 1e-12), m, v


_STARTS = {"m": torch.zeros_like, "v": lambda p: p.new_zeros(*p.shape[:-1], 1)}
ADAMW, DESCEND = gx.adamw(RATE), gx.scale_by_learning_rate(RATE)
GUARDED = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), ADAMW)
TORCHS = "torch's Adafactor"
ROWS = {
    "adafactor, against torch's": (gx.adafactor(RATE), TORCHS),
    "torch's Adafactor through from_torch, against itself": (TORCHS, TORCHS),
    "sm3, against AdamW": (gx.sm3(RATE), ADAMW),
    "a user's rule over rows, against AdamW": (
        gx.chain(gx.leafwise(rows, _STARTS, beta=0.9), DESCEND),
        ADAMW,
    ),
    "cautious Adam, against AdamW": (gx.chain(gx.scale_by_adam(), gx.cautious(), DESCEND), ADAMW),
    "AdamW with track_norms, against without": (gx.chain(ADAMW, gx.track_norms()), ADAMW),
    "the same after a check and a clip": (gx.chain(GUARDED, gx.track_norms()), GUARDED),
}


def stepper(tx, params, grads, taken_over=False):
    if tx is not TORCHS:
        return Stepper(tx, params, grads)
    own = [torch.nn.Parameter(x) for x in params.values()]
    for param, grad in zip(own, grads.values(), strict=True):
        param.grad = grad
    optimizer = torch.optim.Adafactor(own, RATE)
    return (gx.from_torch(optimizer) if taken_over else optimizer).step


def main(args):
    params, grads = (shapes.tree(shapes.gpt2(), args.device) for _ in range(2))
    found = []
    for name, (ours, peer) in ROWS.items():
        if args.only in name:
            works = stepper(ours, params, grads, True), stepper(peer, params, grads)
            mine, theirs = harness.in_turns(
                [lambda x=x: x for x in works], args.device, args.rounds
            )
            found.append(
                harness.show({"row": name, "ms": mine, "peer ms": theirs, "speed": theirs / mine})
            )
    if not args.only:
        harness.save("rules", args.device, found)


if __name__ == "__main__":
    main(harness.options(__doc__))
