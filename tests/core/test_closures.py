"""Gradients of tensors that a user's functions close over, against autograd written out."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.func import vmap

import gradtx as gx
from tests.checks import assert_close, t

F64 = torch.float64
GRADS = t(1, -2, dtype=F64), t(0.5, 3, dtype=F64)


def stateless(function):
    return gx.GradientTransformation(lambda p: (), lambda u, s, p: (function(u), s))


def with_state(start, change):
    return gx.GradientTransformation(start, lambda u, s, p: (u + s, change(s)))


# From a function that gives the tensor: a transform, and its update at the step i by hand.
KINDS = {
    "schedule": lambda a: (gx.scale(lambda i: a() / (1 + i)), lambda g, i: g * a() / (1 + i)),
    "schedule's argument": lambda a: (
        gx.scale(gx.linear_schedule(a(), 0.0, 4)),
        lambda g, i: g * a() * (1 - i / 4),
    ),
    "joined schedule": lambda a: (
        gx.scale(gx.join_schedules([gx.constant_schedule(1.0), lambda i: a()], [1])),
        lambda g, i: g * a() ** i,
    ),
    "fused rule": lambda a: (gx.elementwise(lambda g: g * a().exp()), lambda g, i: g * a().exp()),
    "unfused rule": lambda a: (
        gx.elementwise(lambda g: torch.erf(g * a())),
        lambda g, i: torch.erf(g * a()),
    ),
    "update": lambda a: (stateless(lambda u: u * a()), lambda g, i: g * a()),
    "new state": lambda a: (
        with_state(torch.zeros_like, lambda s: s + a()),
        lambda g, i: g + i * a(),
    ),
    "init": lambda a: (with_state(lambda p: p * 0 + a(), lambda s: s), lambda g, i: g + a()),
}


def train(tx, w, **keywords):
    state = tx.init(w)
    for g in GRADS:
        w, state = tx.step(g.clone(), state, w, **keywords)
    return w.square().sum()


def by_hand(update, w):
    return (w + sum(update(g, i) for i, g in enumerate(GRADS))).square().sum()


def check(run, update, inputs):
    w = t(1, 2, dtype=F64)
    losses = run(w), by_hand(update, w)
    assert_close(*((x, torch.autograd.grad(x, inputs)) for x in losses), rtol=1e-12)


def theta(value=0.3):
    return torch.tensor(value, dtype=F64, requires_grad=True)


@pytest.fixture(params=["aot_eager", "inductor"])
def compiled(request, fresh_compiler):
    return partial(torch.compile, fullgraph=True, backend=request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_eagerly(kind):
    a = theta()
    tx, update = KINDS[kind](lambda: a)
    with torch.no_grad():  # Whatever this leaves behind must not serve the next call.
        train(tx, t(1, 2, dtype=F64))
    check(partial(train, tx), update, a)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "kind", [k if k == "schedule" else pytest.param(k, marks=pytest.mark.sweep) for k in KINDS]
)
def test_compiled(kind, fresh_compiler):
    a = theta()
    tx, update = KINDS[kind](lambda: a)
    check(torch.compile(lambda w: train(tx, w), fullgraph=True, backend="aot_eager"), update, a)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, which it only hides.
def test_a_learned_optimizer_and_a_tensor_that_is_replaced(compiled):
    net, config = torch.nn.Sequential(torch.nn.Linear(2, 2)).double(), SimpleNamespace(box={})

    def update(g, i=0):
        return net(g) * config.box["rate"]

    tx = stateless(update)
    graph = compiled(lambda w: train(tx, w))
    for a in theta(0.3), theta(0.7):
        for run in partial(train, tx), graph:
            config.box["rate"] = 2 * a
            w = t(1, 2, dtype=F64)
            got = torch.autograd.grad(run(w), (a, *net.parameters()), retain_graph=True)
            expected = torch.autograd.grad(by_hand(update, w), (a, *net.parameters()))
            assert_close(got, expected, rtol=1e-12)


@pytest.mark.sweep
def test_what_changes_is_followed_under_vmap(compiled):
    rate, factor = 0.5, torch.tensor(1.0)
    tx, w = gx.sgd(lambda step: rate * factor), torch.ones(1, 1)
    graph, state = compiled(vmap(tx.step)), vmap(tx.init)(w)
    assert graph(w, state, w)[0].item() == 0.5
    factor.fill_(0.5)
    assert graph(w, state, w)[0].item() == 0.75
    rate = 0.25
    assert graph(w, state, w)[0].item() == 0.875


@pytest.mark.parametrize("tracked", [False, True])
def test_a_tensor_that_a_graph_cannot_reach_is_told(tracked, fresh_compiler):
    class Hidden:
        def __getattr__(self, name):
            return a if name == "rate" else object.__getattribute__(self, name)

    a, hidden, w = theta(), Hidden(), t(1.0).requires_grad_(tracked)
    tx = gx.sgd(lambda step: hidden.rate)
    graph = torch.compile(tx.step, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="its gradient would be lost"):
        graph(w, tx.init(w), w)
    with torch.no_grad():
        assert_close(graph(w, tx.init(w), w)[0], t(0.7))


@pytest.mark.parametrize("kind", ["fused rule", "update"])
def test_a_donated_step_refuses_to_drop_a_derivative(kind):
    a, w = theta(), t(1, 2, dtype=F64)
    tx, update = KINDS[kind](lambda: a)
    state = tx.init(w)
    with pytest.raises(ValueError, match="closes over a tensor that requires grad"):
        tx.step(GRADS[0], state, w, donate=True)
    with torch.no_grad():
        tx.step(GRADS[0], state, w, donate=True)
        assert_close(w, t(1, 2) + update(GRADS[0], 0))
    assert not w.requires_grad


def test_parameters_and_detached_tensors_keep_no_graph():
    a, w = theta(), torch.nn.Parameter(t(1, 2))
    tx = gx.GradientTransformation(torch.clone, lambda u, s, p: (u * a.detach() + p, s + p))
    _, state = tx.step(t(10, 10), tx.init(w), w, donate=True)
    assert_close(w.detach(), t(5, 7))
    assert not any(x.requires_grad for x in state._tensors.values())


@dataclass(slots=True)
class Slotted:
    rate: float = 1.0
    mode: str = "plain"

    @property
    def doubled(self):
        return 2 * self.rate


class OnClass:
    rate, mode = 1.0, "plain"


def _helper(config):
    return config.rate


READERS = {
    "slots": (Slotted, lambda c: lambda _: c.rate),
    "a property": (Slotted, lambda c: lambda _: c.doubled / 2),
    "a class attribute": (OnClass, lambda c: lambda _: c.rate),
    "passed on": (Slotted, lambda c: lambda _: _helper(c)),
    "text": (Slotted, lambda c: lambda _: 1.0 if c.mode == "plain" else 0.5),
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", READERS)
def test_a_traced_schedule_follows_its_settings(kind, fresh_compiler):
    config = READERS[kind][0]()
    tx, w = gx.sgd(READERS[kind][1](config)), torch.ones(2, 1)
    step = torch.compile(torch.func.vmap(tx.step), fullgraph=True, backend="aot_eager")
    state = torch.func.vmap(tx.init)(w)
    assert_close(step(w, state, w)[0], 0 * w)
    config.rate, config.mode = (1.0, "halved") if kind == "text" else (0.5, "plain")
    assert_close(step(w, state, w)[0], w / 2)
