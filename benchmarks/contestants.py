"""Unscale, check, clip and AdamW, in each library at its best settings.

Each returns a function that makes gradients at new addresses and returns the step to time.
"""

from functools import partial

import torch

import gradtx as gx
from benchmarks import shapes

SCALE, RATE, DECAY = 2.0**16, 1e-4, 1e-2


def fresh_gradients(sizes, device, scale=SCALE, **layout):
    master, held = shapes.tree(sizes, device, scale=1e-3 * scale, **layout), []

    def make():
        # The last set lives until the next exists, so no address repeats from step to step.
        held[:] = [{name: grad.clone() for name, grad in master.items()}]
        return held[0]

    return make


def chain(optimizer=None):
    return gx.chain(
        gx.scale_loss(SCALE),
        gx.unscale(),
        gx.check_finite(),
        gx.clip_by_global_norm(1.0),
        optimizer or gx.adamw(RATE, weight_decay=DECAY),
    )


def gradtx(
    sizes, device, optimizer=None, donate=True, compiled=False, extra=None, missing=None, **layout
):
    tx, gradients = chain(optimizer), fresh_gradients(sizes, device, **layout)
    carried = [shapes.tree(sizes, device, **layout)]
    carried.append(tx.init(carried[0]))
    step = torch.compile(tx.step, fullgraph=True) if compiled else tx.step
    extra, absent = extra or {}, {missing: None} if missing else {}

    def work(grads):
        carried[:] = step(grads, carried[1], carried[0], donate=donate, **extra)

    return lambda: partial(work, gradients() | absent)


def rates_for(sizes, count):
    """A rate for each name, as layer-wise decay gives."""
    return {name: RATE * 0.98 ** (i * count // len(sizes)) for i, name in enumerate(sizes)}


def groups_of(params, rates):
    members = {}
    for param, rate in zip(params, rates.values(), strict=True):
        members.setdefault(rate, []).append(param)
    return [{"params": some, "lr": rate} for rate, some in members.items()]


def partitioned(sizes, device, rates):
    labels = rates_for(sizes, rates)
    parts = {rate: gx.adamw(rate, weight_decay=DECAY) for rate in labels.values()}
    return gradtx(sizes, device, gx.partition(parts, labels))


def through_optimizer(sizes, device, rates=1):
    model = torch.nn.ParameterList(shapes.tree(sizes, device).values())
    trained = model if rates == 1 else groups_of(model, rates_for(sizes, rates))
    optimizer = gx.Optimizer(trained, chain(), own_loop=True)
    gradients, loss = fresh_gradients(sizes, device), torch.ones((), device=device)

    def prepare():
        optimizer.scaled(loss)
        for param, grad in zip(model, gradients().values(), strict=True):
            param.grad = grad
        return optimizer.step

    return prepare


def stock(sizes, device, scaling=True, rates=1):
    params = [torch.nn.Parameter(p) for p in shapes.tree(sizes, device).values()]
    groups = groups_of(params, rates_for(sizes, rates))
    optimizer = torch.optim.AdamW(groups, RATE, weight_decay=DECAY, fused=True)
    scaler = torch.amp.GradScaler(torch.device(device).type, SCALE, enabled=scaling)
    scaler.scale(torch.ones((), device=device))
    gradients = fresh_gradients(sizes, device, SCALE if scaling else 1)

    def work():
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    def prepare():
        for param, grad in zip(params, gradients().values(), strict=True):
            param.grad = grad
        return work

    return prepare


def written_out(sizes, device):
    """As two graphs. In one, Inductor puts the powers inside the loops, and is 3 times slower."""
    params = list(shapes.tree(sizes, device).values())
    mus, nus = ([torch.zeros_like(p) for p in params] for _ in range(2))
    count, gradients = torch.zeros((), device=device), fresh_gradients(sizes, device)

    @torch.compile(fullgraph=True)
    def measure(grads):
        norm = torch.stack([g.square().sum() for g in grads]).sum().sqrt() / SCALE
        count.add_(norm.isfinite())
        first, second = 1 / (1 - 0.9**count), 1 / (1 - 0.999**count)
        return norm.isfinite(), (1 / norm).clamp(max=1) / SCALE, first, second

    @torch.compile(fullgraph=True)
    def update(grads, ok, factor, first, second):
        for p, g, m, v in zip(params, grads, mus, nus, strict=True):
            g = g * factor
            m.copy_(torch.where(ok, 0.9 * m + 0.1 * g, m))
            v.copy_(torch.where(ok, 0.999 * v + 0.001 * g * g, v))
            new = p - RATE * (m * first / ((v * second).sqrt() + 1e-8) + DECAY * p)
            p.copy_(torch.where(ok, new, p))

    def work(grads):
        update(grads, *measure(grads))

    return lambda: partial(work, list(gradients().values()))


def optax(sizes, device):
    import jax
    import optax

    if (jax.default_backend() == "cpu") != (device == "cpu"):
        raise ImportError("this jax does not run on the device")
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=DECAY))
    tx = optax.chain(optax.scale(1 / SCALE), optax.apply_if_finite(inner, 10))
    params, master = (
        {k: jax.numpy.array(v.numpy()) for k, v in shapes.tree(sizes, "cpu", scale=s).items()}
        for s in (0.02, 1e-3 * SCALE)
    )
    carried = [params, tx.init(params)]

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def work(grads):
        carried[:] = jax.block_until_ready(step(*carried, grads))

    return lambda: partial(work, jax.block_until_ready(jax.tree.map(jax.numpy.copy, master)))


def torchopt(sizes, device):
    """It has no loss scale and no check, so it does less than the others."""
    import torchopt

    fast = torchopt.accelerated_op_available(torch.device(device))
    adamw = torchopt.adamw(RATE, weight_decay=DECAY, use_accelerated_op=fast)
    tx, gradients = (
        torchopt.chain(torchopt.clip_grad_norm(1.0), adamw),
        fresh_gradients(sizes, device, 1),
    )
    carried = [shapes.tree(sizes, device)]
    carried.append(tx.init(carried[0]))

    def work(grads):
        updates, state = tx.update(grads, carried[1], params=carried[0], inplace=False)
        carried[:] = torchopt.apply_updates(carried[0], updates, inplace=False), state

    return lambda: partial(work, gradients())


def streaming(sizes, device):
    """The step's 32 bytes a parameter with next to no arithmetic: five reads and three writes."""
    elements = sum(torch.Size(shape).numel() for shape in sizes.values())
    g, p, m, v = (torch.ones(elements, device=device) for _ in range(4))
    return lambda: lambda: (g.sum(), p.add_(g), m.neg_(), v.neg_())
