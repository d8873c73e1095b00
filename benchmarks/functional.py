"""Meta-gradients and sweeps, which run on plain torch, against torchopt and torch.optim."""

import torch
import torchopt
from torch.func import grad, vmap

import gradtx as gx
from benchmarks import harness, shapes

INNER_STEPS, RATE, MEMBERS = 5, 1e-2, 32
REPEATS = 5  # For each of --rounds, as these steps are short.


def _meta_problem(leaves, device):
    """A loss so cheap that the optimizer is most of the work."""
    start = {f"w{i}": torch.randn(8, 8, device=device, requires_grad=True) for i in range(leaves)}
    return start, lambda params: sum(p.square().sum() for p in params.values())


def _meta_gradient(leaves, device, init, step):
    start, loss = _meta_problem(leaves, device)

    def work():
        params, state = start, init(start)
        for _ in range(INNER_STEPS):
            grads = torch.autograd.grad(loss(params), list(params.values()), create_graph=True)
            params, state = step(dict(zip(params, grads, strict=True)), state, params)
        return torch.autograd.grad(loss(params), list(start.values()))

    return lambda: work


def meta_gradtx(leaves, device):
    tx = gx.adam(RATE)
    return _meta_gradient(leaves, device, tx.init, tx.step)


def meta_torchopt(leaves, device):
    tx = torchopt.adam(RATE, moment_requires_grad=True)

    def step(grads, state, params):
        updates, state = tx.update(grads, state, inplace=False)
        return torchopt.apply_updates(params, updates, inplace=False), state

    return _meta_gradient(leaves, device, tx.init, step)


def meta_compiled(leaves, device):
    (start, loss), tx = _meta_problem(leaves, device), gx.adam(RATE)
    start = {name: p.detach() for name, p in start.items()}

    def adapted(params):
        state = tx.init(params)
        for _ in range(INNER_STEPS):
            params, state = tx.step(grad(loss)(params), state, params)
        return loss(params)

    work = torch.compile(grad(adapted), fullgraph=True)
    return lambda: lambda: work(start)


def _mlp_problem(device):
    params = [torch.randn(shape, device=device) / 8 for shape in shapes.mlp().values()]
    x = torch.randn(32, params[0].shape[1], device=device)

    def loss(params):
        hidden = x
        for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            hidden = torch.nn.functional.linear(hidden, weight, bias).relu()
        return (torch.nn.functional.linear(hidden, *params[-2:]) - x[:, :1]).square().mean()

    return params, loss, torch.logspace(-5, -2, MEMBERS, device=device)


def sweep_gradtx(device, compiled=False):
    (start, loss, rates), tx = _mlp_problem(device), gx.adam(RATE)
    params = [p.repeat(MEMBERS, *[1] * p.ndim) for p in start]
    carry = [params, gx.set_hyperparams(vmap(tx.init)(params), learning_rate=rates)]
    step = vmap(lambda params, state: tx.step(grad(loss)(params), state, params))
    step = torch.compile(step, fullgraph=True) if compiled else step

    def work():
        carry[:] = step(*carry)

    return lambda: work


def sweep_stock(device):
    start, loss, rates = _mlp_problem(device)
    members = [[p.clone().requires_grad_() for p in start] for _ in rates]
    optimizers = [torch.optim.Adam(p, lr) for p, lr in zip(members, rates.tolist(), strict=True)]

    def work():
        for params, optimizer in zip(members, optimizers, strict=True):
            optimizer.zero_grad()
            loss(params).backward()
            optimizer.step()

    return lambda: work


def _meta(leaves):
    makers = meta_torchopt, meta_gradtx, meta_compiled
    return [lambda device, make=make: make(leaves, device) for make in makers]


# The peer, gradtx, and gradtx compiled.
ROWS = {
    "meta-gradient through 5 Adam steps, 4 leaves, against torchopt": _meta(4),
    "the same, 40 leaves": _meta(40),
    "a step of 32 MLPs under vmap, against 32 of torch.optim": (
        sweep_stock,
        sweep_gradtx,
        lambda device: sweep_gradtx(device, compiled=True),
    ),
}


def main(args):
    rows = []
    for name, makers in ROWS.items():
        if args.only in name:
            contestants = [make(args.device) for make in makers[: 2 if args.quick else 3]]
            theirs, mine, *compiled = harness.in_turns(
                contestants, args.device, REPEATS * args.rounds
            )
            row = {"row": name, "gradtx ms": mine, "peer ms": theirs, "speed-up": theirs / mine}
            for time in compiled:
                row |= {"compiled ms": time, "compiled speed-up": theirs / time}
            rows.append(harness.show(row))
    if not args.only:
        harness.save("functional", args.device, rows)
    return rows


if __name__ == "__main__":
    main(harness.options(__doc__))
