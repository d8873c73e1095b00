"""A small transformer with tied embeddings, dense or with experts, that can be split every way."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Shard

VOCAB, WIDTH, HEADS, HIDDEN, EXPERTS, LENGTH = 23, 16, 4, 22, 4, 6


def parameters(experts, dtype):
    draw = torch.Generator().manual_seed(0)
    layer = {"qkv": (HEADS, 3, WIDTH, 4), "out": (HEADS, 4, WIDTH)}
    if experts:
        layer |= {"router": (WIDTH, EXPERTS), "experts.up": (EXPERTS, WIDTH, HIDDEN)}
        layer |= {"experts.down": (EXPERTS, HIDDEN, WIDTH)}
    else:
        layer |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    shapes = {"embed": (VOCAB, WIDTH)} | {f"{i}.{k}": s for i in range(2) for k, s in layer.items()}
    params = {name: 0.3 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}
    params |= {f"{i}.norm{j}": torch.ones(WIDTH) for i in range(2) for j in range(2)}
    params = {name: value.to(dtype) for name, value in params.items()}
    return params | {"head": params["embed"]}


def placements(experts, dims):
    """Inside a tensor-parallel region, replicas get partial gradients."""
    by_dim = {"tp": {"*.qkv": Shard(0), "*.out": Shard(0), "*.norm?": Partial()}}
    if experts:
        by_dim["tp"] |= {"*.router": Partial(), "*.up": Shard(2), "*.down": Shard(1)}
        by_dim["ep"] = {"*.experts.*": Shard(0)}
    else:
        by_dim["tp"] |= {"*.up": Shard(1), "*.down": Shard(0)}
    return {glob: {dim: p} for dim in dims for glob, p in by_dim.get(dim, {}).items()}


def batch(call):
    """Eight rows of tokens, and targets of uneven lengths."""
    draw = torch.Generator().manual_seed(call)
    tokens = torch.randint(VOCAB, (8, LENGTH), generator=draw)
    lengths = torch.randint(1, LENGTH + 1, (8, 1), generator=draw)
    return tokens, torch.where(torch.arange(LENGTH) < lengths, (3 * tokens + 1) % VOCAB, -100)


class Summed(torch.autograd.Function):
    """A sum over a group, going forward, backward or both."""

    @staticmethod
    def forward(ctx, x, group, forward, backward):
        ctx.group = group if backward else None
        return _summed(x, group if forward else None)

    @staticmethod
    def backward(ctx, grad):
        return _summed(grad, ctx.group), None, None, None


def _summed(x, group):
    x = x.clone(memory_format=torch.contiguous_format)
    if group is not None:
        dist.all_reduce(x, group=group)
    return x


def _attention(p, x):
    q, k, v = torch.einsum("btd,hcde->cbhte", x, p["qkv"])
    return torch.einsum(
        "bhte,hed->btd", F.scaled_dot_product_attention(q, k, v, is_causal=True), p["out"]
    )


def _experts(p, x, ep):
    gates = (x @ p["router"]).softmax(-1)
    gates = gates * (gates == gates.amax(-1, keepdim=True))
    rank, size = (ep.rank(), ep.size()) if ep else (0, 1)
    seat = F.one_hot(torch.tensor(rank), size).view(size, 1, 1, 1)
    x, gates = (Summed.apply(seat * y, ep, True, True) for y in (x, gates))
    hidden = F.gelu(torch.einsum("rbtd,edh->rbteh", x, p["experts.up"]))
    hidden = hidden * gates.chunk(size, -1)[rank].unsqueeze(-1)
    return Summed.apply(torch.einsum("rbteh,ehd->rbtd", hidden, p["experts.down"]), ep, True, True)[
        rank
    ]


def block(params, i, x, tp=None, ep=None):
    p = {name[2:]: value for name, value in params.items() if name.startswith(f"{i}.")}
    for j in range(2):
        y = F.rms_norm(Summed.apply(x, tp, False, True), (WIDTH,)) * p[f"norm{j}"]
        if j == 0:
            y = _attention(p, y)
        else:
            y = _experts(p, y, ep) if "router" in p else F.gelu(y @ p["up"]) @ p["down"]
        x = x + Summed.apply(y, tp, True, False)
    return x


def summed_loss(params, x, targets):
    return F.cross_entropy((x @ params["head"].T).flatten(0, 1), targets.flatten(), reduction="sum")


def forward(params, tokens, targets, **groups):
    x = block(params, 0, params["embed"][tokens], **groups)
    return summed_loss(params, block(params, 1, x, **groups), targets)
