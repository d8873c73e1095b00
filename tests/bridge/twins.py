"""Equal float64 models for gx.Optimizer and for torch.optim, and the same gradients for both."""

import io
import zlib
from functools import partial

import torch
from torch import nn, optim

import gradtx as gx
from tests.checks import assert_close

ADAMW = gx.adamw(0.1, weight_decay=0.1)


torch_adamw = partial(optim.AdamW, lr=0.1, weight_decay=0.1)
_L2, _COMMON = gx.add_decayed_weights(0.1), {"lr": 0.1, "weight_decay": 0.1}

# Each of torch's optimizers with its matching chain.
PAIRS = {
    "AdamW": (ADAMW, torch_adamw),
    "Adam": (gx.chain(_L2, gx.adam(0.1)), partial(optim.Adam, **_COMMON)),
    "SGD": (gx.sgd(0.1), partial(optim.SGD, lr=0.1)),
    "SGD, Nesterov": (
        gx.chain(_L2, gx.sgd(0.1, 0.9, nesterov=True)),
        partial(optim.SGD, **_COMMON, momentum=0.9, nesterov=True),
    ),
    "RMSprop": (gx.rmsprop(0.1, 0.99, eps_in_sqrt=False), partial(optim.RMSprop, lr=0.1)),
    "RMSprop, centered": (
        gx.chain(_L2, gx.scale_by_stddev(0.99, eps_in_sqrt=False), gx.sgd(0.1, 0.5)),
        partial(optim.RMSprop, **_COMMON, momentum=0.5, centered=True),
    ),
    # The two add eps in different places.
    "Adagrad": (gx.chain(_L2, gx.adagrad(0.1, 0.0, 0.0)), partial(optim.Adagrad, **_COMMON, eps=0)),
}


def net(order="abc", bias=True):
    """A layer's weights depend on its name alone."""
    layers = {}
    for name in order:
        torch.manual_seed(ord(name))
        layers[name] = nn.Linear(3, 3, bias, dtype=torch.float64)
    return nn.ModuleDict(layers)


def scalars(dtype=torch.float64, **values):
    model = nn.Module()
    for name, value in values.items():
        model.register_parameter(name, nn.Parameter(torch.tensor([value], dtype=dtype)))
    return model


def give_grads(model, step, missing=()):
    for name, p in model.named_parameters():
        seed = zlib.crc32(f"{name.removeprefix('_orig_mod.')} {step}".encode())
        grad = torch.randn(p.shape, generator=torch.Generator().manual_seed(seed)).to(p)
        p.grad = grad if p.requires_grad and name not in missing else None


def train(model, optimizer, steps, scheduler=None, missing=()):
    for step in steps:
        give_grads(model, step, missing)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def step_with(model, optimizer, **grads):
    for name, p in model.named_parameters():
        p.grad = torch.full_like(p, grads[name]) if name in grads else None
    optimizer.step()


def assert_same_weights(a, b):
    assert_close(dict(a.named_parameters()), dict(b.named_parameters()), rtol=1e-10, atol=1e-12)


def assert_like_torch(program, tx=ADAMW, theirs=torch_adamw, make=net):
    """`program(model, build)` trains with the optimizer `build(params)`, once of each kind."""

    def torchs(params):
        return theirs(params.parameters() if isinstance(params, nn.Module) else params)

    ours, expected = make(), make()
    program(ours, lambda params: gx.Optimizer(params, tx))
    program(expected, torchs)
    assert_same_weights(ours, expected)
    assert not all(map(torch.equal, ours.parameters(), make().parameters()))


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
