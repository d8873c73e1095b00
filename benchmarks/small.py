"""Steps of small models, where the host's work is most of the time, against stock torch."""

from functools import partial

from torch.profiler import ProfilerActivity, profile

import gradtx as gx
from benchmarks import contestants as c
from benchmarks import harness, shapes

MLP, TINY = shapes.mlp(), shapes.small(148, (64,))
REPEATS = 50  # For each of --rounds, as these steps are short.

_SCHEDULE = gx.warmup_cosine_decay_schedule(0.0, c.RATE, 100, 100_000)
ROWS = {
    "an MLP of 6 leaves": (MLP, c.gradtx),
    "the MLP, with a schedule": (
        MLP,
        partial(c.gradtx, optimizer=gx.adamw(_SCHEDULE, weight_decay=c.DECAY)),
    ),
    "the MLP, pure": (MLP, partial(c.gradtx, donate=False)),
    "the MLP, through gx.Optimizer": (MLP, c.through_optimizer),
    "148 leaves of 64 elements": (TINY, c.gradtx),
    "the same leaves, with LAMB": (
        TINY,
        partial(c.gradtx, optimizer=gx.lamb(c.RATE, weight_decay=c.DECAY)),
    ),
}
# The peer gets the same groups.
RATES, LAYERED = 40, shapes.small(160, (64,))
GROUPED = {
    "40 rates over 160 such leaves, as param groups": partial(c.through_optimizer, rates=RATES),
    "the same rates, as a partition": partial(c.partitioned, rates=RATES),
}
COUNTED = {"torch operations, the MLP": MLP, "torch operations, 148 leaves": TINY}


def operations(prepare):
    """The torch operations of a step after the first, without those that they call."""
    prepare()()
    work = prepare()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return sum(_is_aten(event) and not _inside_aten(event) for event in profiler.events())


def _is_aten(event):
    return event.name.startswith("aten::")


def _inside_aten(event):
    parent = event.cpu_parent
    return parent is not None and (_is_aten(parent) or _inside_aten(parent))


def main(args):
    rows = []
    cases = [(name, sizes, ours, c.stock) for name, (sizes, ours) in ROWS.items()]
    cases += [
        (name, LAYERED, ours, partial(c.stock, rates=RATES)) for name, ours in GROUPED.items()
    ]
    for name, sizes, ours, peer in cases:
        if args.only in name:
            pair = [peer(sizes, args.device), ours(sizes, args.device)]
            theirs, mine = harness.in_turns(pair, args.device, REPEATS * args.rounds, warmup=20)
            row = {"row": name, "gradtx µs": 1e3 * mine, "peer µs": 1e3 * theirs}
            rows.append(harness.show(row | {"speed-up": theirs / mine}))
    for name, sizes in COUNTED.items():
        if args.only in name:
            mine, theirs = (operations(make(sizes, args.device)) for make in (c.gradtx, c.stock))
            rows.append(harness.show({"row": name, "gradtx": mine, "peer": theirs}))
    if not args.only:
        harness.save("small", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
