"""Peak memory on distilgpt2: of backward alone, and of training with a window."""

from functools import partial

import torch
from torch.profiler import profile

import gradtx as gx
from benchmarks import harness

WINDOW = 4


def peak(work):
    """MB of tensors, from the allocator's own events."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def stock_loop(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for _ in range(2):
        for _ in range(WINDOW):
            (model(**batch).loss / WINDOW).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def gradtx_loop(loss_fn, params, streams):
    tx = gx.chain(gx.accumulate(WINDOW), gx.clip_by_global_norm(1.0), gx.adamw(1e-5))
    state = tx.init(params)
    for _ in range(2 * WINDOW):
        if streams:
            state = tx.grad_step(loss_fn, state, params, donate=True)[1]
        else:
            state = tx.step(
                gx.grad_and_value(loss_fn, state)(params)[0], state, params, donate=True
            )[1]


def main():
    from examples import finetune

    def loss_fn(params):
        return torch.func.functional_call(model, params, (), batch).loss

    def row(name, ours, theirs):
        return harness.show(
            {"row": name, "gradtx MB": ours, "stock MB": theirs, "ratio": ours / theirs}
        )

    model, batch = finetune.pretrained(), finetune.encode(finetune.batches(1)[0])[0]
    params = gx.params(model)
    weights = sum(x.nbytes for x in params.values()) / 1e6
    differentiate = gx.grad_and_value(loss_fn, gx.sgd(0.1).init(params))
    alone = peak(lambda: differentiate(params)), peak(lambda: model(**batch).loss.backward())
    rows = [row("grad_and_value, beside the weights", *alone)]
    model.zero_grad()
    stock = weights + peak(lambda: stock_loop(model, batch))
    for name, streams in ("grad_step", True), ("grad_and_value and step", False):
        ours = weights + peak(partial(gradtx_loop, loss_fn, params, streams))
        rows.append(row(f"a window of {WINDOW}, {name}", ours, stock))
    harness.save("backward", "cpu", rows)


if __name__ == "__main__":
    main()
