"""Every transform, through every pair of ways that must agree. A refusal is named here."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import gradtx as gx
from tests.bridge.twins import through_a_file
from tests.checks import assert_close
from tests.transforms.catalogue import CATALOGUE, case

pytestmark = pytest.mark.usefixtures("plain_torch")
each_transform = pytest.mark.parametrize("name", [case(name) for name in CATALOGUE])
STEPS = 6


class Model(nn.Module):
    """Its leaves have the names that the catalogue's masks use. A square reads alike both ways."""

    def __init__(self, order="wbh"):
        super().__init__()
        for name in order:
            draw = torch.Generator().manual_seed(ord(name))
            value = torch.randn((3, 3) if name == "w" else 3, generator=draw, dtype=torch.float64)
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, x):
        return ((x @ self.w + self.b).tanh() * self.h - x).square().mean()


def batch(step):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def loss_of(params, x):
    return functional_call(Model(), params, x)


def told(tx, loss):
    return {"value": loss} if tx._chain.needs_value else {}


def functional(tx, way):
    params = gx.params(Model())
    state = tx.init(params)
    for x in map(batch, range(STEPS)):
        grads, loss = gx.grad_and_value(loss_of, state)(params, x)
        if way == "step":
            params, state = tx.step(grads, state, params, **told(tx, loss))
        elif way == "update":
            updates, state = tx.update(grads, state, params, **told(tx, loss))
            params = gx.apply_updates(params, updates)
        else:
            params, state, _ = tx.grad_step(loss_of, state, params, x, donate=True)
    return params


def optimizer_for(model, tx):
    return gx.Optimizer(model, tx, own_loop=True)


def train(model, optimizer, tx, steps=range(STEPS), way="grad", scheduler=None):
    for x in map(batch, steps):

        def closure(x=x):
            optimizer.zero_grad()
            optimizer.scaled(loss := model(x)).backward()
            return loss

        if way == "closure":
            optimizer.step(closure)
        elif way == "backward":
            optimizer.backward(model(x))
            optimizer.step()
        else:
            optimizer.step(**told(tx, closure().detach()))
        if scheduler:
            scheduler.step()
    return gx.params(model)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-9, atol=1e-12)


# It reads a `gx.Optimizer`'s weights by rows, as torch stores them, and other trees by columns.
BY_MODULE = {"adaptive_grad_clip": gx.adaptive_grad_clip(0.1, layout="torch")}


@each_transform
def test_every_way_to_call_it(name):
    tx = BY_MODULE.get(name, CATALOGUE[name])
    expected = functional(tx, "step")
    for way in "update", "grad_step":
        assert_same(functional(tx, way), expected)
    for way in "grad", "closure", "backward":
        model = Model()
        assert_same(train(model, optimizer_for(model, tx), tx, way=way), expected)


# The chain has no `lr` that a scheduler could set, or has a schedule of its own.
REFUSALS = "no stage for these parameters answers|its own schedule|by a schedule too"


@each_transform
def test_one_group_and_two(name):
    def run(parts, scheduled):
        model = Model()
        groups = [{"params": [(x, model.get_parameter(x)) for x in part]} for part in parts]
        optimizer = optimizer_for(groups, CATALOGUE[name])
        scheduler = scheduled and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return train(model, optimizer, CATALOGUE[name], scheduler=scheduler)

    unscheduled = run(["wbh"], False)
    assert_same(run(["w", "bh"], False), unscheduled)
    try:
        expected = run(["wbh"], True)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=REFUSALS):
            run(["w", "bh"], True)
    else:
        assert_same(run(["w", "bh"], True), expected)
        assert not all(torch.equal(expected[key], unscheduled[key]) for key in expected)


def takes_a_rate():
    for name, factory in (vars(gx) | vars(gx.contrib)).items():
        code = getattr(getattr(factory, "__wrapped__", factory), "__code__", None)
        if code and code.co_varnames[:1] == ("learning_rate",) and name in CATALOGUE:
            yield name, factory


# As in optax, their average weighs a step by the next value of a schedule in the chain. Under a
# scheduler it is weighed by its own rate, as in the paper.
AHEAD = {"schedule_free_sgd", "schedule_free_adamw"}
# The first takes no schedule: its rate is where a moment starts. The second refuses a scheduler.
NO_SCHEDULE = {"rprop", "optimistic_adam"}
WITH_A_RATE = {k: x for k, x in takes_a_rate() if k not in AHEAD | NO_SCHEDULE}


@pytest.mark.parametrize("name", [case(name) for name in WITH_A_RATE])
def test_a_schedule_and_a_scheduler(name):
    options = {"lbfgs": {"linesearch": None}}.get(name, {})
    constant = WITH_A_RATE[name](0.1, **options)
    scheduled = WITH_A_RATE[name](gx.exponential_decay(0.1, 1, 0.5), **options)
    model, other = Model(), Model()
    optimizer = optimizer_for(model, constant)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    expected = train(other, optimizer_for(other, scheduled), scheduled)
    assert_same(train(model, optimizer, constant, scheduler=scheduler), expected)


def frozen(model):
    model.h.requires_grad_(False)
    model.h.grad = None


def moved(model):
    model.w = vars(model)["_parameters"].pop("w")


@each_transform
@pytest.mark.parametrize("change", [moved, frozen])
def test_a_run_that_is_saved_in_each_form(name, change):
    tx, model = CATALOGUE[name], Model()
    optimizer = optimizer_for(model, tx)
    train(model, optimizer, tx, range(3))
    change(model)
    forms = through_a_file(optimizer.state_dict()), through_a_file(gx.state_dict(optimizer))
    weights, twin = copy.deepcopy(model.state_dict()), copy.deepcopy((model, optimizer))
    expected = train(model, optimizer, tx, range(3, STEPS))
    assert_same(train(*twin, tx, range(3, STEPS)), expected)
    for saved in forms:
        resumed = optimizer_for(other := Model("hbw"), tx)
        if "state" in saved:
            resumed.load_state_dict(saved)
        else:
            gx.load_state_dict(resumed, saved)
        other.load_state_dict(weights)
        change(other)
        assert_same(train(other, resumed, tx, range(3, STEPS)), expected)


@each_transform
def test_a_rebuild_for_an_inserted_layer_changes_nothing(name):
    tx, model, other = CATALOGUE[name], Model(), Model()
    optimizer = optimizer_for(model, tx)
    train(model, optimizer, tx, range(3))
    model.a = nn.Linear(1, 1).requires_grad_(False)
    assert_same(
        train(model, optimizer, tx, range(3, STEPS)), train(other, optimizer_for(other, tx), tx)
    )
