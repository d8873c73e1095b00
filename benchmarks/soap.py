"""SOAP against pytorch-optimizer's and heavyball's, in time and in memory."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import gradtx as gx
from benchmarks import harness
from benchmarks.costs import extra_peak
from benchmarks.muon import blocks, contestant

EVERY = 10  # The steps from one refresh of the bases to the next.
SIZES = {f"{n} blocks of width {x}": blocks(n, x) for n, x in ((4, 64), (4, 256), (2, 512))}
WEIGHED = list(SIZES)[1:]  # The smallest takes less memory than the allocator keeps at hand.


def makers():
    import heavyball
    import pytorch_optimizer

    return {
        "gradtx": lambda params: gx.Optimizer(params, gx.soap(1e-3)),
        "pytorch-optimizer": lambda params: pytorch_optimizer.SOAP(params, 1e-3, weight_decay=0),
        "heavyball": lambda params: heavyball.SOAP(params, 1e-3, precondition_frequency=EVERY),
    }


def steps(name, sizes, device, count=1):
    params = []

    def make(own):
        params.extend(own)
        return makers()[name](own)

    step = contestant(make, sizes, device)()
    grads = [torch.randn_like(p) for p in params]

    def work():
        for _ in range(count):
            for param, grad in zip(params, grads, strict=True):  # heavyball takes them away.
                param.grad = grad
            step()

    return lambda: work


def peak(name, sizes):
    """In a process of its own: how far its peak rises, in MiB, once all its code is loaded."""
    steps(name, blocks(1, 8), "cpu", EVERY)()()
    return extra_peak(lambda: steps(name, sizes, "cpu", 2 * EVERY)()(), "cpu") / 2**20


def main(args):
    rows, names = [], list(makers())
    for case, sizes in SIZES.items():
        # Turns of single steps, so that a slow spell of the machine meets all alike.
        works = [steps(name, sizes, args.device) for name in names] * EVERY
        times = harness.in_turns(works, args.device, args.rounds, warmup=2)
        means = {name: sum(times[i :: len(names)]) / EVERY for i, name in enumerate(names)}
        rows.append(harness.show({"row": f"{case}, ms"} | means))
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        for case in WEIGHED:
            peaks = {name: pool.submit(peak, name, SIZES[case]).result() for name in names}
            rows.append(harness.show({"row": f"{case}, peak MiB"} | peaks))
    harness.save("soap", args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
