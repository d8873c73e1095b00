"""Steps and seconds to tuned AdamW's final held-out loss, on the demo's model and text."""

import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F

import gradtx as gx
from benchmarks import harness
from examples import train_lm as demo

STEPS, ROWS, EVERY = 300, 16, 10
SEEDS = 1, 2, 3  # Tuning has the seed 0.
# Four rates for each, around its best.
RATES = dict.fromkeys(demo.OPTIMIZERS, (0.004, 0.008, 0.016, 0.032))
RATES["adamw"] = RATES["soap"] = 0.002, 0.004, 0.008, 0.016


def run(name, rate, seed):
    """Rows of the step, the seconds of training so far, and the held-out loss."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text = demo.read_text(None)
    letters = {letter: i for i, letter in enumerate(sorted(set(text)))}
    data = torch.tensor([letters[letter] for letter in text]).unfold(0, demo.CONTEXT + 1, 1)
    cut = int(0.9 * len(data))
    train, held_out = data[: cut - demo.CONTEXT], data[cut :: (len(data) - cut) // 64]
    model = demo.GPT(len(letters))

    def loss_fn(_, rows):
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    schedule = gx.warmup_cosine_decay_schedule(rate / 10, rate, 30, STEPS, rate / 10)
    tx = gx.chain(gx.clip_by_global_norm(1.0), demo.optimizer_for(name, model, schedule))
    params = gx.params(model)
    scratch = gx.tree.map(torch.clone, params)
    tx.step(params, tx.init(scratch), scratch, donate=True)  # Builds the kernels.
    state, seconds, curve = tx.init(params), 0.0, []
    for step in range(1, STEPS + 1):
        rows, start = train[torch.randint(len(train), (ROWS,))], time.perf_counter()
        params, state, _ = tx.grad_step(loss_fn, state, params, rows, module=model, donate=True)
        seconds += time.perf_counter() - start
        if step % EVERY == 0:
            with torch.no_grad():
                curve.append((step, seconds, loss_fn(params, held_out).item()))
    return curve


def arrival(curve, target):
    """The step and the seconds at which a run first reaches the target."""
    return next((x[:2] for x in curve if x[2] <= target), [math.inf] * 2)


def main():
    names = demo.OPTIMIZERS
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        tried = {
            (name, rate): pool.submit(run, name, rate, 0) for name in names for rate in RATES[name]
        }
        finals = {key: job.result()[-1][2] for key, job in tried.items()}
        print(finals, flush=True)
        best = {name: min((finals[name, rate], rate) for rate in RATES[name])[1] for name in names}
        jobs = {(name, x): pool.submit(run, name, best[name], x) for name in names for x in SEEDS}
        curves = {key: job.result() for key, job in jobs.items()}
    rows = []
    for name in names:
        shares = []
        for seed in SEEDS:
            *end, target = curves["adamw", seed][-1]
            own = curves[name, seed]
            shares.append(np.divide(end if name == "adamw" else arrival(own, target), end))
        mean, (steps, seconds) = (
            np.mean([curves[name, x] for x in SEEDS], 0),
            np.transpose(shares),
        )
        row = {
            "row": name,
            "rate": best[name],
            "final loss": mean[-1, 2],
            "share of steps": steps.mean(),
        }
        row |= {"by seed": ", ".join(f"{x:.2f}" for x in steps), "share of seconds": seconds.mean()}
        rows.append(harness.show(row) | {"curve": mean.round(3).tolist()})
    harness.save("race", "cpu", rows)


if __name__ == "__main__":
    main()
