"""The moments of a matrix rule: where they lie, and how they are written batch by batch."""

import signal
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.runtime.executors import proposals
from tests.checks import assert_close, assert_same_bits, copy_of, feed
from tests.transforms import test_shaped_rules as shaped
from tests.transforms.shaped_rules import by_loop, chain_of, drawn

on_the_cpu = pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)


@pytest.fixture
def nothing_held(monkeypatch):
    """Small matrices are then written as a large model's are."""
    monkeypatch.setattr(proposals, "HELD_BYTES", 0)


def momentum(g, m):
    return 0.5 * m + g, 0.5 * m + g


def in_place(g, m):
    return m.mul_(0.5).add_(g), m


@on_the_cpu
def test_against_a_float64_loop_with_skips_and_resumes(backend, nothing_held):
    assert_close(shaped.trained("matrix"), by_loop("matrix"), 1e-9, 1e-11)


def test_derivatives_and_missing_gradients(nothing_held):
    shaped.test_derivatives_through_a_step("torch", "matrix")
    shaped.test_a_parameter_without_a_gradient_rests("matrix")


@pytest.mark.parametrize(("side", "batches"), [(4, [5]), (1000, [2, 2, 1])])
def test_a_batch_is_bounded_with_its_moments(side, batches):
    seen = []

    def rule(g, left):
        seen.append(torch.func.debug_unwrap(g).numel() // g.numel())
        return g, left

    tx = gx.matrixwise(rule, {"left": lambda p: p.new_zeros(side, side)}, name="rule")
    feed(tx, [[torch.ones(4, 4) for _ in range(5)]])
    assert seen == batches


@on_the_cpu
def test_a_donated_step_holds_no_copy_of_the_state(backend):
    made, most = [], []

    def rule(g, m, left):
        most.append(sum(x().nbytes() for x in made if x() is not None))
        new = m + g, left + 1
        made.extend(weakref.ref(x.untyped_storage()) for x in new)
        return g, *new

    tx = gx.matrixwise(rule, {"m": 0.0, "left": lambda p: p.new_zeros(600, 600)}, name="rule")
    w = [torch.ones(512, 512) for _ in range(24)]
    state = tx.init(w)
    places = [x.data_ptr() for x in pytree.tree_leaves(state)]
    _, state = tx.step(copy_of(w), state, w, donate=True)
    assert 0 < max(most) <= proposals.HELD_BYTES < 0.15 * 24 * 4 * (512**2 + 600**2)
    assert [x.data_ptr() for x in pytree.tree_leaves(state)] == places
    assert all(x.eq(1).all() for name in ("m", "left") for x in gx.tree.get(state, name))


@pytest.mark.parametrize("rule", [momentum, in_place])
@pytest.mark.parametrize("options", [{}, {"layout": "torch"}, {"split": {"*": 2}}], ids=range(3))
def test_a_moment_like_the_leaf_is_saved_in_its_shape_and_any_format(nothing_held, rule, options):
    shape = (4, 3, 2, 2) if "layout" in options else (3, 4)
    g = {key: torch.randint(8, shape).float() for key in "ab"}  # Exact in bfloat16.
    wide = gx.matrixwise(rule, ["m"], name="rule", **options)
    first, state = feed(wide, [g])[0][0], wide.update(g, wide.init(g))[1]
    before = copy_of(gx.state_dict(state))
    assert_same_bits((first, gx.tree.get(state, "m")), (g, g))
    for tx in gx.store_moments(wide, 16), wide:
        loaded = gx.load_state_dict(tx.init(g), gx.state_dict(state))
        updates, loaded = tx.update(g, loaded, donate=True)
        assert_same_bits(updates, {key: 1.5 * x for key, x in g.items()})
        assert_same_bits(
            gx.tree.get(gx.load_state_dict(state, gx.state_dict(loaded)), "m"), updates
        )
    wide.update(g, state)
    assert_same_bits(gx.state_dict(state), before)


def test_moments_may_trade_places(nothing_held):
    tx = gx.matrixwise(lambda g, a, b: (a, b, a), {"a": 1.0, "b": 2.0})
    state, seen = tx.init(torch.ones(2, 2)), []
    for _ in range(3):
        update, state = tx.update(torch.ones(2, 2), state, donate=True)
        seen.append(update[0, 0].item())
    assert seen == [1, 2, 1]


def failing(fault):
    def rule(g, m):
        if g.shape == (2, 2):  # The cheaper batch comes last.
            fault()
        return g, m + g

    model = torch.nn.ParameterDict({"large": torch.ones(3, 3), "small": torch.ones(2, 2)})
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    return model, gx.Optimizer(model, gx.chain(gx.matrixwise(rule, ["m"], name="rule"), gx.sgd(1)))


def sums(model, optimizer):
    moments = gx.state_dict(optimizer)
    return [(x.sum().item(), moments[f"rule/m/{k}"].sum().item()) for k, x in model.items()]


def test_a_small_step_that_fails_has_written_nothing(caplog):
    model, optimizer = failing(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert sums(model, optimizer) == [(9, 0), (4, 0)] and not caplog.text


def test_a_large_step_that_fails_names_the_moments_that_it_wrote(nothing_held, caplog):
    model, optimizer = failing(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert sums(model, optimizer) == [(9, 9), (4, 0)] and "moments of 'large'" in caplog.text


def test_ctrl_c_between_batches_waits_for_the_step(nothing_held):
    model, optimizer = failing(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert sums(model, optimizer) == [(0, 9), (0, 4)]


def test_a_refused_graph_has_written_nothing(nothing_held):
    learned, w = torch.ones((), requires_grad=True), torch.ones(2, 2)
    tx = gx.matrixwise(lambda g, m: (g * learned, m + 1), ["m"])
    state = tx.init(w)
    with pytest.raises(Exception, match="donat"):
        tx.step(w.clone(), state, w, donate=True)
    assert not gx.tree.get(state, "m").any()


def test_a_parameters_entries_in_the_optimizer_can_be_zeroed_or_removed():
    model = torch.nn.ParameterDict({key: torch.zeros(2, 2) for key in "abc"})
    optimizer = gx.Optimizer(model, gx.matrixwise(momentum, ["m"], name="rule"))
    for p in model.parameters():
        p.grad = torch.ones(2, 2)
    optimizer.step()
    optimizer.state[model["a"]]["rule/m"].zero_()
    del optimizer.state[model["b"]]
    optimizer.step()
    assert [p[0, 0].item() for p in model.values()] == [2, 2, 2.5]


def test_a_compiled_step_writes_the_moments(nothing_held, fresh_compiler):
    tx, params = chain_of("matrix"), drawn(0)
    state = tx.init(params)
    step = torch.compile(lambda *x: tx.step(*x, donate=True), backend="aot_eager", fullgraph=True)
    for seed in range(1, 7):
        params, state = step(drawn(seed), state, params)
    assert_close(params, by_loop("matrix"), 1e-9, 1e-11)
