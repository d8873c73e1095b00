"""The loss that AdamW reaches on bfloat16 weights, in each format and by its peers.

Weights and gradients are bfloat16. Products are float32, as CPUs are very slow at others.
"""

import statistics

import torch
import torch.nn.functional as F
from torch.func import functional_call

import gradtx as gx
from benchmarks import harness
from benchmarks.storage import FORMATS, PEERS, adamw, peer
from examples import finetune, train_lm

WIDE, PLAIN = "float32 weights", "float32 moments, no copy"


def final_loss(name, model, loss_fn, batches, tests, rate):
    dtype = torch.float32 if name == WIDE else torch.bfloat16
    weights = {key: torch.nn.Parameter(x.detach().to(dtype)) for key, x in model.named_parameters()}
    options = {"weight_decay": 0.01, "eps": 1e-8}
    if name in PEERS:
        optimizer = peer(name, list(weights.values()), lr=rate(0), betas=(0.9, 0.99), **options)
    else:
        narrow = name in FORMATS and adamw(*FORMATS[name], b2=0.99, **options)
        optimizer = gx.Optimizer(weights.values(), narrow or gx.adamw(1e-3, b2=0.99, **options))

    def loss(batch):
        wide = {key: x.float() for key, x in weights.items()}
        return loss_fn(lambda *args, **kwargs: functional_call(model, wide, args, kwargs), batch)

    for step, batch in enumerate(batches):
        group = optimizer.param_groups[0]
        group["lr"] = group["lr"].fill_(rate(step)) if torch.is_tensor(group["lr"]) else rate(step)
        loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.mean(loss(batch).item() for batch in tests)


def demo(name, seed, steps=800):
    def loss_fn(model, rows):
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    text = train_lm.read_text(None)
    letters = {letter: i for i, letter in enumerate(sorted(set(text)))}
    data = torch.tensor([letters[letter] for letter in text])
    torch.manual_seed(seed)
    starts = torch.randint(len(data) - train_lm.CONTEXT, (steps + 100, 12, 1))
    rows = data[starts + torch.arange(train_lm.CONTEXT + 1)]
    rate = gx.warmup_cosine_decay_schedule(1e-3, 6e-3, 30, steps, end_value=6e-4)
    return final_loss(name, train_lm.GPT(len(letters)), loss_fn, rows[:steps], rows[steps:], rate)


def distilgpt2(name, steps=15):
    batches = [finetune.encode(texts)[0] for texts in finetune.batches(steps + 4)]
    return final_loss(
        name,
        finetune.pretrained(),
        lambda model, batch: model(**batch).loss,
        batches[:steps],
        batches[steps:],
        gx.constant_schedule(finetune.RATE),
    )


def main(args):
    rows = []
    for name in (x for x in (WIDE, PLAIN, *FORMATS, *PEERS) if args.only in x):
        try:
            own = statistics.mean(demo(name, seed) for seed in range(3))
            rows.append(harness.show({"row": name, "demo": own, "distilgpt2": distilgpt2(name)}))
        except ImportError as error:
            print(f"{name} | skipped: {error}")
    if not args.only:
        harness.save("losses", "cpu", rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
