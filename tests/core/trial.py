"""A chain and the plain model side by side, compared after every call."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close
from tests.core.model import Model

STAGES = ("scale", "accumulate", "reduce", "unscale", "check", "clip", "adam")
TILES, BLOCKS = (512, 1024, 2048), (2**13, 2**14, 2**16)


def build(order, every=2, max_norm=1.0, ord=2, bucket_bytes=64):
    stages = {
        "scale": lambda: gx.scale_loss(16.0, growth_interval=2, min_scale=1.0, max_scale=64.0),
        "accumulate": lambda: gx.accumulate(every),
        "reduce": lambda: gx.shard_reduce(bucket_bytes=bucket_bytes),
        "unscale": gx.unscale,
        "check": gx.check_finite,
        "clip": lambda: gx.clip_by_global_norm(max_norm, ord=ord),
        "adam": lambda: gx.adamw(0.1, eps=1e-2, weight_decay=0.5),
    }
    return gx.chain(*(stages[name]() for name in order))


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    tied: bool = False
    layout: str = "contiguous"


def laid_out(values, layout):
    """The same values in another memory order. The first dim counts the members, and stays."""
    dims = list(range(values.ndim))
    if layout == "transposed":
        dims[1:] = dims[:0:-1]
    elif layout == "channels_last" and values.ndim > 3:
        dims.append(dims.pop(2))
    return values.permute(dims).contiguous().permute([dims.index(i) for i in range(values.ndim)])


def around(*edges):
    """Leaves that end just before, on and just after each edge."""
    return [Leaf((edge + offset,)) for edge in edges for offset in (-1, 0, 1)]


def flat(leaves):
    return torch.cat([leaf.double().flatten() for leaf in leaves])


class Trial:
    """With `members`, that many runs go through `vmap` together, each with a model of its own."""

    def __init__(self, order, leaves, bucket_bytes, *, members=None, compiled=False, **settings):
        torch.manual_seed(0)
        self.order, self.settings, self.members = order, settings, members
        self.leaves, self.compiled = [Leaf((4,)), *leaves], compiled
        self.names = [[f"w{i}", f"w{i}_tied"][: 1 + x.tied] for i, x in enumerate(self.leaves)]
        self.params, self.random = {}, random.Random(0)
        for names, leaf in zip(self.names, self.leaves, strict=True):
            weight = self._noise(leaf, leaf.layout)
            self.params |= dict.fromkeys(names, weight if members else weight[0])
        self._rebuild(bucket_bytes)
        self.models = [Model(order, flat(self.weights(m)), **settings) for m in range(members or 1)]

    def _rebuild(self, bucket_bytes):
        tx = build(self.order, bucket_bytes=bucket_bytes, **self.settings)
        ties = [names for names in self.names if len(names) > 1]

        def batched(grads, state, params, *, donate, flush, **extra):
            """vmap takes no None, and cannot donate."""

            def member(given, state, params, extra):
                return tx.step(dict.fromkeys(params) | given, state, params, flush=flush, **extra)

            given = {name: grad for name, grad in grads.items() if grad is not None}
            return torch.func.vmap(member)(given, state, params, extra)

        if self.members:
            self.state = torch.func.vmap(lambda params: tx.init(params, ties=ties))(self.params)
        else:
            self.state = tx.init(self.params)
        step = batched if self.members else tx.step
        self.step = torch.compile(step, fullgraph=True, dynamic=False) if self.compiled else step

    def _noise(self, leaf, layout, scales=None):
        scales = scales or [1.0] * (self.members or 1)
        values = torch.stack([torch.randn(leaf.shape) * scale for scale in scales])
        return laid_out(values.to(leaf.dtype), layout)

    def member(self, tree, m):
        return pytree.tree_map(lambda x: x[m], tree) if self.members else tree

    def weights(self, m):
        return [self.member(self.params[names[0]], m) for names in self.names]

    def _spoil(self, grads, fault):
        """In the last member only: at an end of a leaf, or beside an edge within it."""
        grad = self.random.choice([grad[-1] for grad in grads.values() if grad.numel()])
        places = [0, grad.numel() - 1, *(e + d for e in TILES + BLOCKS for d in (-1, 0))]
        place = self.random.choice([place for place in places if place < grad.numel()])
        grad[torch.unravel_index(torch.tensor(place), grad.shape) if grad.ndim else ()] = fault

    def call(
        self,
        fault=None,
        n=None,
        keyword="weight",
        flush=False,
        donate=False,
        missing=False,
        layout=None,
    ):
        """`layout` is the gradients' memory order, where it is not their parameters'."""
        scales = [model.scale for model in self.models]
        grads = {
            name: self._noise(leaf, layout or leaf.layout, scales)
            for names, leaf in zip(self.names, self.leaves, strict=True)
            for name in names
        }
        if missing and len(grads) > 1:
            grads.popitem()
        # Without a check, a fault would only fill both sides with NaN.
        if fault is not None and ("check" in self.order or n == 0):
            self._spoil(grads, fault)
        counts = [1 if n is None else n * (m + 1) for m in range(len(self.models))]
        reasons = []
        for m, (model, count) in enumerate(zip(self.models, counts, strict=True)):
            g = flat(
                sum((grads[k][m].double() for k in names if k in grads), torch.zeros(leaf.shape))
                for names, leaf in zip(self.names, self.leaves, strict=True)
            )
            reasons.append(model.call(g / (count or 1) if keyword == "count" else g, count, flush))

        if self.members:
            n = n if n is None else torch.tensor(counts)
        else:
            grads = {name: grad[0] for name, grad in grads.items()}
            n = torch.tensor(n) if self.compiled and n is not None else n
        grads, extra = dict.fromkeys(self.params) | grads, {} if n is None else {keyword: n}
        self.params, self.state = self.step(
            grads, self.state, self.params, donate=donate, flush=flush, **extra
        )
        for m, reason in enumerate(reasons):
            self._compare(m, reason)

    def _compare(self, m, reason):
        model, state, weights = self.models[m], self.member(self.state, m), self.weights(m)
        report = gx.report(state)
        found = report.reason, report.step, report.skipped, report.skipped_in_a_row
        assert found == (reason, model.step, model.skipped, model.streak)
        assert report.loss_scale == (model.scale if "scale" in self.order else None)
        assert report.grad_norm == (model.norm and pytest.approx(model.norm, rel=2e-5, nan_ok=True))
        expected = model.params.split([weight.numel() for weight in weights])
        for names, weight, values in zip(self.names, weights, expected, strict=True):
            first, last = self.params[names[0]], self.params[names[-1]]
            if self.members:  # vmap wraps each of its results anew.
                assert torch.equal(first, last)
            else:
                assert first is last or not weight.numel()
            assert_close(weight.flatten().double(), values, torch.finfo(weight.dtype).eps, 2e-5)
        # A large leaf's clipped gradient is too small to show in the parameters.
        if "adam" in self.order:
            saved = gx.state_dict(state, full=True)
            for moment, values in (("mu", model.mu), ("nu", model.nu)):
                found = flat(saved[f"scale_by_adam/{moment}/{names[0]}"] for names in self.names)
                assert_close(found, values, 0, 2e-5 * values.abs().max().item())
        model.params = flat(weights)  # Both go on from the rounded parameters.

    def save_and_load(self, bucket_bytes):
        saved = gx.state_dict(self.state)
        self._rebuild(bucket_bytes)
        self.state = gx.load_state_dict(self.state, saved)

    def drill(self, calls=6, **fixed):
        """A good window of two, one with a fault, and more good ones. `fixed` goes to all calls."""
        script = [
            {"n": 4},
            {"n": 1, "donate": True},
            {"n": 1, "fault": math.nan, "donate": True},
            {"n": 2},
            {"n": 4, "keyword": "count", "missing": True, "donate": True},
            {"n": 3, "layout": "contiguous"},
        ]
        for i in range(calls):
            self.call(**script[i % len(script)] | fixed)
