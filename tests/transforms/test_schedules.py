"""Schedules are compiled in, and take batched and differentiable arguments."""

import pytest
import torch

import gradtx as gx
from gradtx.core.hyperparams import NON_NEGATIVE, compilable
from tests.checks import assert_close

s = gx.schedules
# Each with values for its arguments. Those that are whole count steps, and have no derivative.
CASES = {
    "constant_schedule": (s.constant_schedule, 0.3),
    "linear_schedule": (s.linear_schedule, 0.9, 0.2, 4, 1),
    "polynomial_schedule": (s.polynomial_schedule, 0.9, 0.2, 0.5, 4, 1),
    "exponential_decay": (lambda *a: s.exponential_decay(*a[:4], False, a[4]), 0.9, 2, 0.6, 1, 0.4),
    "cosine_decay_schedule": (s.cosine_decay_schedule, 0.9, 4, 0.2, 0.7),
    "join_schedules": (
        lambda a, b, n: s.join_schedules(
            [s.constant_schedule(a), lambda t: b / (t + 1).double()], [n]
        ),
        *(0.9, 0.5, 2),
    ),
    "warmup_constant_schedule": (s.warmup_constant_schedule, 0.1, 0.9, 3),
    "warmup_cosine_decay_schedule": (s.warmup_cosine_decay_schedule, 0.1, 0.9, 2, 5, 0.2, 1.5),
    "warmup_exponential_decay_schedule": (s.warmup_exponential_decay_schedule, 0.1, 0.9, 2, 3, 0.6),
    "sgdr_schedule": (
        lambda peak, n: s.sgdr_schedule(
            [{"init_value": 0.1, "peak_value": peak, "warmup_steps": 1, "decay_steps": n}] * 2
        ),
        *(0.9, 3),
    ),
    "piecewise_constant_schedule": (
        lambda a, n, x: s.piecewise_constant_schedule(a, {n: x, 5: 0.5}),
        *(0.9, 2, 0.6),
    ),
    "piecewise_interpolate_schedule": (
        lambda a, n, x: s.piecewise_interpolate_schedule("cosine", a, {n: x, 5: 0.5}),
        *(0.9, 2, 0.6),
    ),
    "linear_onecycle_schedule": (s.linear_onecycle_schedule, 5, 0.9, 0.45, 0.7, 3.0, 2.0),
    "cosine_onecycle_schedule": (s.cosine_onecycle_schedule, 5, 0.9, 0.45, 3.0, 2.0),
}
every_schedule = pytest.mark.parametrize("name", CASES)
STEPS = range(7)


def descend(schedule):
    """Where a unit gradient has led after each step."""
    tx, w, path = gx.sgd(schedule), torch.zeros((), dtype=torch.float64), []
    state = tx.init(w)
    for _ in STEPS:
        w, state = tx.step(torch.ones_like(w), state, w)
        path.append(w)
    return torch.stack(path)


def expected(make, args):
    return -torch.tensor(make(*args)(list(STEPS)), dtype=torch.float64).cumsum(0)


def test_every_schedule_has_a_case():
    assert set(CASES) == {n for n in s.__all__ if n.endswith(("_schedule", "_schedules", "_decay"))}


@every_schedule
def test_numbers_are_compiled_in(name):
    make, *args = CASES[name]
    assert compilable(make(*args), NON_NEGATIVE) == (name != "join_schedules")
    assert_close(descend(make(*args)), expected(make, args), 1e-14)


@every_schedule
def test_batched_arguments(name):
    make, *args = CASES[name]
    members = [args, [x + 1 if isinstance(x, int) else 0.8 * x for x in args]]
    batch = [
        torch.tensor(pair, dtype=None if isinstance(pair[0], int) else torch.float64)
        for pair in zip(*members, strict=True)
    ]
    alone = torch.stack([expected(make, member) for member in members])
    assert_close(torch.func.vmap(lambda *a: descend(make(*a)))(*batch), alone, 1e-6)
    assert_close(torch.func.vmap(lambda *a: make(*a)(0))(*batch), -alone[:, 0], 1e-6)


@every_schedule
def test_derivatives_through_steps(name):
    make, *args = CASES[name]
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in args]
    found = torch.autograd.grad(descend(make(*tensors))[-1], tensors, materialize_grads=True)
    assert all(slope.isfinite() for slope in found)
    for i in (i for i, x in enumerate(args) if isinstance(x, float)):
        up, down = (expected(make, [*args[:i], args[i] + h, *args[i + 1 :]]) for h in (1e-6, -1e-6))
        assert_close(found[i], (up - down)[-1] / 2e-6, 1e-6, 1e-8)


def test_members_of_a_batch_take_their_own_branches():
    def at_nine(peak, warmup, rate):
        cosine = s.warmup_cosine_decay_schedule(0.0, peak, warmup, 20, 0.1)
        return [cosine(9), s.exponential_decay(1.0, 3, rate, end_value=0.5 * rate)(9)]

    members = [(0.0, 0, 0.5), (1.0, 0, 4.0), (1.0, 12, 1.0)]
    found = torch.func.vmap(at_nine)(*map(torch.tensor, zip(*members, strict=True)))
    assert_close(torch.stack(found, 1), torch.tensor([at_nine(*x) for x in members]))


def test_phases_that_end_on_one_step_keep_both_scales():
    rate = s.linear_onecycle_schedule(10, 1.0, 0.5, 1.0, 4.0, 10.0)
    assert rate([0, 5, 10]) == pytest.approx([0.25, 1.0, 0.025])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: s.piecewise_constant_schedule(1.0, {3: -1.0}), "scale must be"),
        (lambda: s.piecewise_interpolate_schedule("cubic", 1.0), "interpolate_type"),
        (lambda: s.cosine_onecycle_schedule(0, 1.0), "transition_steps"),
        (lambda: s.warmup_cosine_decay_schedule(0.0, 1.0, 5, 5), "above warmup_steps"),
        (lambda: s.cosine_decay_schedule(1.0, torch.tensor(0)), "decay_steps"),
        (lambda: s.sgdr_schedule([]), "at least one"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
