"""AdamW on bfloat16 weights in each format and by its peers: bytes of state, and speed.

The peers are those of requirements/peers.txt. Any that is not installed is left out.
"""

import gc
from functools import partial
from importlib import import_module

import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from benchmarks import harness, shapes

BASELINE = "float32 moments, float32 copy"
# By row: the moments' bits, and the weights' extra bits.
FORMATS = {
    BASELINE: (None, None),
    "bits=16, extra_bits=16": (16, 16),
    "bits=16, extra_bits=0": (16, 0),
    "bits=8, extra_bits=8": (8, 8),
    "bits=8, extra_bits=0": (8, 0),
}
PEERS = {
    "optimi, Kahan sum": ("optimi", "AdamW", {"kahan_sum": True}),
    "torchao, bfloat16": ("torchao.optim", "_AdamW", {"bf16_stochastic_round": True}),
    "torchao, 8 bits": ("torchao.optim", "AdamW8bit", {"bf16_stochastic_round": True}),
    "bitsandbytes, 8 bits": ("bitsandbytes.optim", "AdamW8bit", {}),
}


def adamw(bits, extra_bits, rate=1e-3, **options):
    inner = gx.adamw(rate, **options)
    return gx.chain(gx.store_moments(inner, bits) if bits else inner, gx.master_weights(extra_bits))


def peer(name, params, **options):
    module, kind, own = PEERS[name]
    return getattr(import_module(module), kind)(params, **own, **options)


def nbytes(tree):
    """A tensor that all leaves share, such as a table of codes, counts once."""

    def plain(x):
        if not hasattr(x, "__tensor_flatten__"):
            return [x]
        return [getattr(x, name) for name in x.__tensor_flatten__()[0]]

    tensors = (y for x in pytree.tree_leaves(tree) if torch.is_tensor(x) for y in plain(x))
    return sum({x.data_ptr(): x.nbytes for x in tensors}.values())


def ours(name, weights, grads):
    tx, params = adamw(*FORMATS[name]), {key: x.clone() for key, x in weights.items()}
    states = [tx.init(params)]

    def work():
        states[0] = tx.step(grads, states[0], params, donate=True)[1]

    return work, lambda: states[0]


def theirs(name, weights, grads):
    params = [torch.nn.Parameter(x.clone()) for x in weights.values()]
    for param, grad in zip(params, grads.values(), strict=True):
        param.grad = grad.clone()  # optimi uses it as scratch memory.
    optimizer = peer(name, params, lr=1e-3)
    return optimizer.step, lambda: list(optimizer.state.values())


def main(args):
    weights, grads = (shapes.tree(shapes.gpt2(), args.device, torch.bfloat16) for _ in range(2))
    elements, rows = sum(x.numel() for x in weights.values()), []
    baseline = partial(ours(BASELINE, weights, grads).__getitem__, 0)
    for name in (*FORMATS, *PEERS):
        if args.only not in name or (args.quick and "torchao" in name):  # It compiles long.
            continue
        try:
            work, state = (ours if name in FORMATS else theirs)(name, weights, grads)
        except ImportError as error:
            print(f"{name} | skipped: {error}")
            continue
        rounds = (args.rounds, 2) if name in FORMATS else (3, 1)  # A peer's step takes seconds.
        wide, mine = harness.in_turns([baseline, lambda work=work: work], args.device, *rounds)
        row = {"row": name, "bytes": nbytes(state()) / elements, "ms": mine, "speed": wide / mine}
        rows.append(harness.show(row))
        del work, state
        gc.collect()
    if not args.only:
        harness.save("storage", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
