"""The peak memory of `grad_and_value` against `.backward()`, on distilgpt2."""

import torch
from torch.profiler import profile

import gradtx as gx
from benchmarks import harness


def peak(work):
    """MB of tensors, from the allocator's own events."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


if __name__ == "__main__":
    from examples import finetune

    model, batch = finetune.pretrained(), finetune.encode(finetune.batches(1)[0])[0]
    params = gx.params(model)
    differentiate = gx.grad_and_value(
        lambda p: torch.func.functional_call(model, p, (), batch).loss, gx.sgd(0.1).init(params)
    )
    ours, theirs = peak(lambda: differentiate(params)), peak(lambda: model(**batch).loss.backward())
    row = {
        "row": "distilgpt2",
        "grad_and_value MB": ours,
        "backward MB": theirs,
        "ratio": ours / theirs,
    }
    harness.save("backward", "cpu", [harness.show(row)])
