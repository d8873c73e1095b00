"""Train a small character-level GPT with all six transforms.

python examples/train_lm.py
python examples/train_lm.py --optimizer normuon
python examples/train_lm.py --text book.txt --inject-overflow 20
torchrun --nproc-per-node 2 examples/train_lm.py
"""

import argparse
import codecs
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import gradtx as gx

CONTEXT, WIDTH, HEADS, LAYERS = 64, 96, 4, 2
OPTIMIZERS = "adamw", "muon", "normuon", "soap"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        for table in (self.embed, self.position):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position.weight[: tokens.shape[1]]))


def optimizer_for(name, model, rate):
    """With an RMS of 0.2, Muon's steps have the size of AdamW's, so one rate serves all leaves."""
    decays = [path for path, param in model.named_parameters() if param.ndim > 1]
    if name == "adamw":
        return gx.adamw(rate, b2=0.99, weight_decay=0.1, mask=decays)
    common = {"weight_decay": 0.1, "weight_decay_mask": decays, "split": {"*.qkv.weight": 3}}
    if name == "soap":
        return gx.soap(rate, 0.9, 0.99, **common)
    hidden = {"matrices": gx.hidden_matrices(model), "consistent_rms": 0.2, "adam_b2": 0.99}
    return getattr(gx, name)(rate, "polar_express", beta=0.9, **hidden, **common)


def options():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a text file; by default Python's own reference manual")
    add("--optimizer", choices=OPTIMIZERS, default="adamw")
    add("--steps", type=positive, default=800, help="stop after this many windows in all")
    add("--batch", type=positive, default=12, help="rows in a micro-batch, on each rank")
    add("--accumulate", type=positive, default=2, help="micro-batches in a step")
    add(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        help="float16 on a GPU, float32 otherwise",
    )
    add("--save", type=Path, help="write a checkpoint at the end")
    add("--resume", type=Path, help="go on from a checkpoint")
    add(
        "--inject-overflow",
        type=positive,
        metavar="STEP",
        help="spoil a gradient, to see the report",
    )
    return parser.parse_args()


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return " ".join("\n".join(topics.values()).split())
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} ({error}). Name a text file saved as UTF-8.")
    if "\0" in text or len(text) <= CONTEXT:
        sys.exit(f"{path} must be UTF-8 text of more than {CONTEXT} characters.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@torch.no_grad()
def sample(model, prompt, length=300):
    tokens = prompt[None]
    for _ in range(length):
        chances = (model(tokens[:, -CONTEXT:])[:, -1] / 0.6).softmax(-1)
        tokens = torch.cat([tokens, chances.multinomial(1)], dim=1)
    return tokens[0].tolist()


def with_an_inf(grad):
    grad = grad.clone()
    grad[0, 0] = torch.inf
    return grad


def main():
    args, rank, ranks = options(), int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.getenv("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    dtype = getattr(torch, args.precision or ("float16" if device.type == "cuda" else "float32"))

    text = read_text(args.text)
    letters = {letter: i for i, letter in enumerate(sorted(set(text)))}
    data = torch.tensor([letters[letter] for letter in text], device=device)
    torch.manual_seed(0)
    model = GPT(len(letters)).to(device)

    def loss_fn(params, rows, overflows):
        if overflows:
            params["blocks.0.qkv.weight"].register_hook(with_an_inf)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = torch.func.functional_call(model, params, rows[:, :-1])
        return F.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())

    rate = gx.warmup_cosine_decay_schedule(1e-3, 6e-3, 30, 800, end_value=6e-4)
    tx = gx.chain(
        gx.scale_loss(),
        gx.accumulate(args.accumulate),
        gx.shard_reduce(),
        gx.unscale(),
        gx.check_finite(),
        gx.clip_by_global_norm(1.0),
        optimizer_for(args.optimizer, model, rate),
    )
    params = gx.params(model)
    state = tx.init(params)
    if args.resume:
        try:
            saved = torch.load(args.resume, map_location=device, weights_only=True)
            state = gx.load_state_dict(state, saved["state"])
            gx.assign(model, saved["params"])
        except Exception as error:
            sys.exit(f"{args.resume} is not a whole checkpoint of a run on this text: {error}")

    done, losses = gx.report(state).step + gx.report(state).skipped, []
    bar = tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, disable=rank > 0)
    for step in bar:
        draw = torch.Generator().manual_seed(step)
        starts = torch.randint(
            len(data) - CONTEXT, (args.accumulate, ranks, args.batch, 1), generator=draw
        )
        for rows in data[starts[:, rank] + torch.arange(CONTEXT + 1)]:
            overflows = step == args.inject_overflow and rank == ranks - 1
            params, state, loss = tx.grad_step(loss_fn, state, params, rows, overflows, donate=True)
            losses.append(loss)
        if step == args.inject_overflow and rank == 0:
            bar.write(str(gx.report(state)))
        if step % 10 == 0:
            bar.set_postfix(loss=f"{loss:.3f}", norm=f"{gx.report(state).grad_norm:.2f}")

    saved = {"params": params, "state": gx.state_dict(state, full=True)}
    if rank == 0:
        if args.save:
            torch.save(saved, args.save)
        if losses:
            print(
                f"Loss: {losses[0]:.3f} at first, {torch.stack(losses[-10:]).mean():.3f} at last."
            )
        print(gx.report(state))
        print("\n" + "".join(map(list(letters).__getitem__, sample(model, data[:16]))))
    if ranks > 1:
        dist.barrier()  # A rank that exits straight after a collective can abort in gloo.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
