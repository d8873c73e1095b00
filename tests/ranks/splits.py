"""One training run under each way of splitting it, against torch.optim on one big float64 batch."""

import fnmatch
import functools
import math
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import gradtx as gx
from gradtx.runtime.executors import routes
from tests.ranks import transformer as net
from tests.ranks.pool import mesh_of, run

STEPS, WINDOW, BAD_STEP, MAX_NORM = 20, 2, 7, 0.5
ADAMW = {"eps": 1e-6, "weight_decay": 0.1}
SPLITS = {
    "DP=2": ({"dp": 2}, {"scatter": False}),
    "DP=4": ({"dp": 4}, {"scatter": False}),
    "ZeRO=2": ({"dp": 2}, {}),
    "ZeRO=4": ({"dp": 4}, {}),
    "ZeRO-2=2": ({"dp": 2}, {"window_last": True}),
    "TP=2": ({"tp": 2}, {}),
    "TP=4": ({"tp": 4}, {}),
    "DP=2 x TP=2": ({"dp": 2, "tp": 2}, {}),
    "PP=2": ({"pp": 2}, {}),
    "PP=2 x DP=2": ({"pp": 2, "dp": 2}, {}),
    "EP=2": ({"ep": 2}, {}),
    "DP=2 x EP=2": ({"dp": 2, "ep": 2}, {}),
    "FSDP2=2": ({"dp": 2}, {"fsdp": True}),
    "FSDP2=4": ({"dp": 4}, {"fsdp": True}),
}
CASES = [
    (name, experts) for name in SPLITS for experts in (False, True) if experts or "EP" not in name
]
OPTIMIZERS = {
    "adafactor": gx.adafactor(1e-2, 4),
    "muon": gx.muon(1e-2, "polar_express", eps=1e-6, layout="torch"),
    "normuon": gx.normuon(1e-2, eps=1e-6, layout="torch"),
    "soap": gx.soap(1e-2, eps=1e-6, precondition_frequency=5, layout="torch"),
    "cautious": gx.chain(
        gx.scale_by_adam(eps=1e-6),
        gx.cautious(),
        gx.add_decayed_weights(0.1, cautious=True),
        gx.scale_by_learning_rate(1e-2),
        gx.track_norms(),
    ),
}


@functools.cache
def reference(experts):
    params = {
        k: v.requires_grad_()
        for k, v in net.parameters(experts, torch.float64).items()
        if k != "head"
    }
    optimizer, norms = torch.optim.AdamW(params.values(), 1e-2, **ADAMW), []
    for step in sorted(set(range(STEPS)) - {BAD_STEP}):
        calls = [net.batch(WINDOW * step + i) for i in range(WINDOW)]
        tokens, targets = map(torch.cat, zip(*calls, strict=True))
        optimizer.zero_grad()
        loss = net.forward(params | {"head": params["embed"]}, tokens, targets)
        (loss / (targets >= 0).sum()).backward()
        norm = torch.cat([p.grad.flatten() for p in params.values()]).norm().item()
        for param in params.values():
            param.grad *= min(1, MAX_NORM / norm)
        optimizer.step()
        norms.append(norm)
    assert min(norms) > MAX_NORM
    return {k: v.detach() for k, v in params.items()} | {"head": params["embed"].detach()}, norms


class Sharded(torch.nn.Module):
    def __init__(self, params):
        super().__init__()
        self.names = [name for name in params if name != "head"]
        self.values = torch.nn.ParameterList(params[name].clone() for name in self.names)

    def named(self):
        return dict(zip(self.names, self.values, strict=True))

    def forward(self, tokens, targets):
        return net.forward(self.named() | {"head": self.values[0]}, tokens, targets)


class Training:
    """This rank's part of the run."""

    def __init__(
        self, experts, dtype, sizes, scatter=True, fsdp=False, window_last=False, optimizer=None
    ):
        self.experts, self.sizes, self.mesh = experts, sizes, mesh_of(**sizes) if sizes else None
        self.dtype = dtype
        self.data = [dim for dim in sizes if dim in ("dp", "ep")]
        self.groups = {dim: self.mesh.get_group(dim) for dim in ("tp", "ep") if dim in sizes}
        self.placements = net.placements(experts, sizes)
        front = [gx.accumulate(WINDOW)]
        front += (
            [gx.shard_reduce(self.data, scatter=scatter, bucket_bytes=4096)] if self.data else []
        )
        self.tx = gx.chain(
            gx.scale_loss(1024.0),
            *(front[::-1] if window_last else front),
            gx.unscale(),
            gx.check_finite(),
            gx.clip_by_global_norm(MAX_NORM),
            OPTIMIZERS[optimizer] if optimizer else gx.adamw(1e-2, **ADAMW),
        )
        self.module = (
            fully_shard(Sharded(net.parameters(experts, dtype)), mesh=self.mesh) if fsdp else None
        )
        self.params = self.module.named() if fsdp else self.local(net.parameters(experts, dtype))
        options = {"pipeline": "pp", "ties": [("embed", "head")]} if "pp" in sizes else {}
        self.state = self.tx.init(
            self.params, mesh=self.mesh, placements=self.placements, **options
        )

    def local(self, whole):
        pieces = dict(whole)
        if "pp" in self.sizes:
            own = ("embed", "0.") if self.mesh.get_local_rank("pp") == 0 else ("head", "1.")
            pieces = {name: value for name, value in pieces.items() if name.startswith(own)}
        for glob, by_dim in self.placements.items():
            ((dim, placement),) = by_dim.items()
            for name in fnmatch.filter(pieces, glob) if placement.is_shard() else ():
                parts = pieces[name].tensor_split(self.sizes[dim], placement.dim)
                pieces[name] = parts[self.mesh.get_local_rank(dim)].clone()
        return pieces

    def gradients(self, tokens, targets):
        if self.module:
            self.module.zero_grad()
            gx.scaled(self.module(tokens, targets), self.state).backward()
            return {name: param.grad for name, param in self.params.items()}
        if "pp" not in self.sizes:
            differentiate = gx.grad_and_value(net.forward, self.state)
            return differentiate(self.params, tokens, targets, **self.groups)[0]
        params = {name: value.detach().requires_grad_() for name, value in self.params.items()}
        group, x = (
            self.mesh.get_group("pp"),
            torch.empty(*tokens.shape, net.WIDTH, dtype=self.dtype),
        )
        if group.rank() == 0:
            out = net.block(params, 0, params["embed"][tokens])
            dist.send(out.detach(), group=group, group_dst=1)
            dist.recv(x, group=group, group_src=1)
            out.backward(x)
        else:
            dist.recv(x, group=group, group_src=0)
            loss = net.summed_loss(params, net.block(params, 1, x.requires_grad_()), targets)
            gx.scaled(loss, self.state).backward()
            dist.send(x.grad, group=group, group_dst=0)
        return {name: param.grad for name, param in params.items()}

    def loss(self, params, tokens, targets, spoiled):
        """For `grad_step`. Pipeline stages pass their gradients on from hooks."""
        if spoiled:
            leaf = params[min(name for name in params if name.endswith("qkv"))]
            if self.module:  # FSDP2 sets `.grad` itself.
                hook = leaf.register_post_accumulate_grad_hook(
                    lambda x: (self.spoil(x.grad), hook.remove())[1]
                )
            else:
                hook = leaf.register_hook(lambda grad: hook.remove() or self.spoil(grad.clone()))
        if self.module:
            return self.module(tokens, targets)
        if "pp" not in self.sizes:
            return net.forward(params, tokens, targets, **self.groups)
        group = self.mesh.get_group("pp")
        x = torch.empty(*tokens.shape, net.WIDTH, dtype=self.dtype)
        if group.rank() == 0:
            out = net.block(params, 0, params["embed"][tokens])
            dist.send(out.detach(), group=group, group_dst=1)
            out.register_hook(lambda _: (dist.recv(x, group=group, group_src=1), x)[1])
            return out.sum()
        dist.recv(x, group=group, group_src=0)
        x = x + 0 * params["head"].sum()  # So that backward reaches it.
        x.register_hook(lambda grad: dist.send(grad.contiguous(), group=group, group_dst=0))
        return net.summed_loss(params, net.block(params, 1, x), targets)

    def spoil(self, grad):
        (grad.to_local() if self.module else grad)[0, 0, 0, 0] = math.nan
        return grad

    def train(self, calls, streams=False):
        norms = []
        for call in calls:
            tokens, targets = net.batch(call)
            for dim in self.data:
                rank = self.mesh.get_local_rank(dim)
                tokens, targets = (x.chunk(self.sizes[dim])[rank] for x in (tokens, targets))
            spoiled = call == WINDOW * BAD_STEP and (not self.sizes or dist.get_rank() == 1)
            options = {"count": (targets >= 0).sum(), "donate": True}
            if streams:
                inputs = self.state, self.params, tokens, targets, spoiled
                self.params, self.state, _ = self.tx.grad_step(
                    self.loss, *inputs, module=self.module, **options
                )
            else:
                grads = self.gradients(tokens, targets)
                if spoiled:
                    self.spoil(grads[min(name for name in grads if name.endswith("qkv"))])
                self.params, self.state = self.tx.step(grads, self.state, self.params, **options)
            if (report := gx.report(self.state)).applied:
                norms.append(report.grad_norm)
        return norms

    def differences(self, norms):
        """The largest relative difference in the last norms, and absolute one in the parameters."""
        params, expected = reference(self.experts)
        found = {k: v.full_tensor() if self.module else v for k, v in self.params.items()}
        params = self.local(params)
        return (
            max(abs(a / b - 1) for a, b in zip(norms, expected[-len(norms) :], strict=True)),
            max((found[name] - params[name]).abs().max().item() for name in found),
        )


def train_split(name, experts, dtype, streams):
    training = Training(experts, dtype, SPLITS[name][0], **SPLITS[name][1])
    with patch.object(routes, "PARCEL_BYTES", 1000):  # So that this small model is streamed too.
        norms = training.train(range(STEPS * WINDOW), streams)
    report = gx.report(training.state)
    assert (report.step, report.skipped, report.loss_scale, report.bad_ranks) == (19, 1, 512, (1,))
    copies = [
        training.params[name].tolist()
        for name in ("embed", "head")
        if name in training.params and not training.module
    ]
    return training.differences(norms), norms, copies


def largest_differences(name, experts, dtype, streams=False):
    results = run(math.prod(SPLITS[name][0].values()), train_split, name, experts, dtype, streams)
    assert all(norms == results[0][1] for _, norms, _ in results), "ranks differ in their norms"
    copies = [copy for _, _, found in results for copy in found]
    assert all(copy == copies[0] for copy in copies), "copies of the tied weight differ"
    return tuple(map(max, zip(*(differences for differences, _, _ in results), strict=True)))


def _with_optimizer(name, optimizer):
    sizes, options = SPLITS[name]
    alone = Training(False, torch.float64, {}, optimizer=optimizer)
    split = Training(False, torch.float64, sizes, **options, optimizer=optimizer)
    for training in alone, split:
        training.train(range(STEPS * WINDOW))
    found = {k: v.full_tensor() if split.module else v for k, v in split.params.items()}
    expected = split.local(alone.params)
    return max((x - expected[k]).abs().max().item() for k, x in found.items())


def optimizers_difference(name, optimizer):
    """In the final parameters, from the same chain in one process."""
    return max(run(math.prod(SPLITS[name][0].values()), _with_optimizer, name, optimizer))
