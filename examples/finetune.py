"""Fine-tune distilgpt2 on texts of uneven lengths, weighting each micro-batch by its tokens.

Both loops give the losses of one big batch. It needs `transformers`, and downloads the model.
"""

from functools import cache
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradtx as gx

MODEL, RATE, WINDOW = "distilbert/distilgpt2", 5e-5, 2
TX = gx.chain(gx.accumulate(WINDOW), gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(RATE))


def pretrained():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()  # No dropout, so that runs compare.


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")


def batches(steps):
    """Four passages of Python's reference manual for each step, from 8 to 56 words long."""
    texts = [" ".join(text.split()[: 8 + 16 * (i % 4)]) for i, text in enumerate(topics.values())]
    return [texts[4 * step : 4 * step + 4] for step in range(steps)]


def encode(texts):
    """The model's inputs, and the number of tokens that its loss is a mean over."""
    batch = dict(tokenizer()(texts, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch, (batch["labels"][:, 1:] >= 0).sum()


def micro_batches(texts):
    size = len(texts) // WINDOW
    return [encode(texts[at : at + size]) for at in range(0, len(texts), size)]


def mean(losses):
    return (sum(loss * tokens for loss, tokens in losses) / sum(n for _, n in losses)).item()


def functional(model, steps):
    def loss_fn(params, batch):
        return torch.func.functional_call(model, params, (), batch).loss

    params = gx.params(model)
    state = TX.init(params)
    for texts in steps:
        losses = []
        for batch, tokens in micro_batches(texts):
            params, state, loss = TX.grad_step(
                loss_fn, state, params, batch, donate=True, weight=tokens
            )
            losses.append((loss, tokens))
        yield mean(losses)


def with_optimizer(model, steps):
    optimizer = gx.Optimizer(model, TX, own_loop=True)
    for texts in steps:
        losses = []
        for batch, tokens in micro_batches(texts):
            loss = model(**batch).loss
            optimizer.backward(loss, weight=tokens)
            optimizer.step()
            losses.append((loss.detach(), tokens))
        yield mean(losses)


if __name__ == "__main__":
    for loop in (functional, with_optimizer):
        print(loop.__name__, *(f"{loss:.4f}" for loss in loop(pretrained(), batches(6))))
