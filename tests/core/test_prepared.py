"""One prepared call serves what changes from step to step, and Ctrl-C loses nothing."""

import gc
import itertools
import math
import signal
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.runtime import call
from tests.bridge.test_state_dicts import interrupted
from tests.checks import assert_close, assert_same_bits, copy_of, feed, python, t

TX = gx.chain(gx.accumulate(2), gx.check_finite(), gx.adam(0.1))


@pytest.fixture
def preparations(monkeypatch):
    made, real = [], call.Call.__init__
    monkeypatch.setattr(call.Call, "__init__", lambda *args: made.append(1) or real(*args))
    return made


def test_weights_schedules_and_missing_gradients_are_inputs(preparations):
    tx = gx.chain(gx.accumulate(1), gx.sgd(lambda step: 1 / (1 + step)))
    params = {name: torch.zeros(7, 1) for name in "abcd"}
    state, expected = tx.init(params), dict.fromkeys(params, 0.0)
    for i, there in enumerate(itertools.product([True, False], repeat=4)):
        grads = {k: torch.ones(7, 1) if x else None for k, x in zip(params, there, strict=True)}
        params, state = tx.step(grads, state, params, donate=True, weight=1 + i)
        expected = {k: x - (grads[k] is not None) / (1 + i) for k, x in expected.items()}
    assert {k: x[0].item() for k, x in params.items()} == pytest.approx(expected)
    assert len(preparations) <= 2


def test_a_guard_with_missing_gradients_refuses_a_wrong_one():
    tx, params = gx.sgd(1.0), [t(1, 2), t(3)]
    state = tx.step([None, t(1)], tx.init(params), params)[1]
    with pytest.raises(ValueError, match="has the shape"):
        tx.step([t(1), None], state, params)
    freed = t(1, 2).clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        tx.step([freed, None], state, params)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (lambda step: 1.0 * ~(0.5 * step > 0.7), [1, 1, 0, 0]),
        (lambda step: min(step**-0.5, step * 1.0), [0, 1, 2**-0.5, 3**-0.5]),
        (lambda step: math.cos(step / 3), [math.cos(n / 3) for n in range(4)]),
        (lambda step: step.clamp(max=2) / 3, [0, 1 / 3, 2 / 3, 2 / 3]),
    ],
)
def test_a_schedule_means_the_same_on_a_number_as_on_a_tensor(schedule, rates):
    updates = feed(gx.sgd(schedule), [t(-1, dtype=torch.float64)] * 4)[0]
    assert [x.item() for x in updates] == pytest.approx(rates, rel=1e-12)


FACTOR = 2.0


def scaled_by_a_global(g):
    return FACTOR * torch.tanh(g)


def test_a_rule_is_traced_again_only_if_what_it_refers_to_has_changed(monkeypatch):
    tx, traces = gx.elementwise(scaled_by_a_global), []
    state, stage = tx.init(t(0)), tx._stages[0]
    tx.update(t(1), state)
    monkeypatch.setitem(vars(stage), "_trace", lambda real=stage._trace: traces.append(1) or real())
    for factor in 2.0, 3.0:
        monkeypatch.setitem(globals(), "FACTOR", FACTOR if factor == 2 else factor)
        for _ in range(3):
            assert_close(tx.update(t(1), state)[0], factor * t(1).tanh())
    assert len(traces) == 1


@pytest.mark.parametrize("holder", ["variable", "attribute"])
def test_a_number_that_changes_becomes_an_input(holder):
    def by_variable(g, m):
        return beta * m + g, beta * m + g

    def by_attribute(g, m):
        return config.beta * m + g, config.beta * m + g

    beta, config = 0.3, SimpleNamespace(beta=0.3)
    tx = gx.elementwise(by_variable if holder == "variable" else by_attribute, ["m"])
    state, expected = tx.init(torch.zeros(11)), 0
    before = len(state._plan.programs)
    for i in range(8):
        beta = config.beta = 0.3 + i / 20
        update, state = tx.update(torch.ones(11), state)
        assert update[0].item() == pytest.approx(expected := beta * expected + 1)
    assert len(state._plan.programs) - before <= 2


@pytest.mark.filterwarnings("ignore:.*will not be fused")
def test_a_rule_that_draws_numbers_draws_on_every_step():
    tx = gx.elementwise(lambda g: g * float(torch.rand(())))
    assert len({x.item() for x in feed(tx, [t(1)] * 5)[0]}) == 5


def test_a_conditional_transform_runs_only_when_it_is_due(backend):
    calls = []
    watch = gx.monitor({"size": lambda g: calls.append(1) or g.sum()})
    tx = gx.conditionally_transform(watch, lambda step: step % 3 == 0)
    state = tx.init(t(0))
    calls.clear()
    for i in range(6):
        update, state = tx.update(t(i + 1), state)
        assert (update.item(), gx.tree.get(state, "size").item()) == (i + 1, i // 3 * 3 + 1)
    assert len(calls) == 2


def trained(steps, step=TX.step):
    first = state = TX.init(w := t(1, 2))
    for _ in range(steps):
        state = step(w * w, state, w, donate=True)[1]
    return w, first, state


@pytest.mark.parametrize("compiled", [False, True])
def test_latest_gives_the_live_state_and_holds_none_in_between(compiled, fresh_compiler):
    step = torch.compile(TX.step, fullgraph=True, backend="aot_eager") if compiled else TX.step
    w, first, state = trained(3, step)
    between = weakref.ref(state._tensors["numbers"])
    state = gx.set_hyperparams(state, learning_rate=0.2)
    for _ in range(2):
        state = step(w * w, state, w, donate=True)[1]
    gc.collect()
    assert between() is None and gx.latest(state) is state
    with pytest.raises(RuntimeError, match=r"gx\.latest"):
        gx.report(first)
    assert_same_bits(TX.step(w, gx.latest(first), w), TX.step(w, state, w))
    TX.step(w * w, gx.latest(first), w, donate=True)
    with pytest.raises(RuntimeError, match="used up"):
        gx.report(state)


def test_a_copy_has_successors_of_its_own():
    w, first, state = trained(1)
    TX.step(w * w, pytree.tree_map(torch.clone, state), w.clone(), donate=True)
    assert_same_bits(gx.latest(first), state)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize("done", [1, 2], ids=["closing", "held"])
def test_ctrl_c_in_a_functional_loop_loses_nothing(backend, done):
    def seen(w, state):
        """The pair, and where the next two calls take it."""
        now = copy_of((w, gx.state_dict(state)))
        for _ in range(2):
            state = TX.step(w * w, state, w, donate=True)[1]
        return now, w, gx.state_dict(state)

    pairs = [seen(*trained(steps)[::2]) for steps in (done, done + 1)]
    found = set()
    for line in itertools.count():
        w, _, state = trained(done)
        version = w._version
        finished = not interrupted(lambda w=w, s=state: TX.step(w * w, s, w, donate=True), line)
        state = gx.latest(state)
        found.add(ran := state._position != done % 2)
        assert w._version > version or w.equal(pairs[0][0][0])
        assert_same_bits(seen(w, state), pairs[ran])
        if finished:
            break
    assert found == {False, True}


def test_a_held_call_reads_the_parameters_only_if_its_chain_does(backend):
    decaying = gx.chain(gx.add_decayed_weights(1.0), gx.accumulate(3), gx.sgd(1.0))
    state = decaying.init(t(0))
    for w in 3, 6, 9:
        new, state = decaying.step(t(0), state, t(w), donate=True)
    assert new == 9 - 6
    plain = gx.chain(gx.accumulate(3), gx.sgd(1.0))
    state = plain.init(t(0))
    for w in t(0), t(0, 0):
        _, state = plain.step(t(3), state, w, donate=True)
    with pytest.raises(ValueError, match="shape"):
        plain.step(t(3), state, t(0, 0), donate=True)
    assert plain.step(t(3), state, t(0), donate=True)[0] == -3


def test_a_step_runs_in_a_thread_and_leaves_the_handler_of_ctrl_c():
    ends, handler = [], signal.getsignal(signal.SIGINT)
    (thread := threading.Thread(target=lambda: ends.append(trained(2)[0]))).start()
    thread.join()
    assert_same_bits(ends[0], trained(2)[0])
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_groups_tensor_rate_is_followed_beside_others(backend):
    a, b, rate = t(0).requires_grad_(), t(0).requires_grad_(), torch.tensor(1.0)
    optimizer = gx.Optimizer([{"params": [a], "lr": rate}, {"params": [b]}], gx.sgd(0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    a.grad, b.grad = t(1), t(1)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    optimizer.param_groups[0]["lr"] = 0.125
    optimizer.step()
    assert (a.item(), b.item()) == (-1.875, -0.9375)


def test_importing_installs_no_hook_and_leaves_dynamo_unloaded():
    script = """if True:
        import sys, torch
        hooks = list(sys.meta_path)
        import gradtx as gx
        assert sys.meta_path == hooks
        tx = gx.adam(0.1)
        tx.step(torch.ones(1), tx.init(torch.ones(1)), torch.ones(1))
        print("torch._dynamo" in sys.modules, "gradtx.dynamo" in sys.modules)
    """
    assert python("-c", script).split() == ["False", "False"]


def test_donated_inputs_of_a_graph_are_static(fresh_compiler):
    def backend(graph, _):
        marks = (x.meta["tensor_dict"] for x in graph.graph.find_nodes(op="placeholder"))
        static.append(sum("_dynamo_static_input_type" in own for own in marks))
        return graph

    static, tx = [], gx.adam(0.1)
    for donate in False, True:
        state = tx.init(w := t(1, 2))
        torch.compile(tx.step, fullgraph=True, backend=backend)(t(1, 1), state, w, donate=donate)
    assert static == [0, 1 + len(pytree.tree_leaves(state))]


def test_if_dynamos_private_api_changes_only_building_in_a_graph_fails(fresh_compiler, monkeypatch):
    from torch._dynamo.comptime import ComptimeContext

    monkeypatch.delattr(ComptimeContext, "_i_will_not_complain_if_bc_breaks_InstructionTranslator")
    step = torch.compile(TX.step, fullgraph=True, backend="aot_eager")
    assert_same_bits(trained(2, step)[0], trained(2)[0])
    with pytest.raises(Exception, match="call init outside the compiled function"):
        torch.compile(TX.init, fullgraph=True, backend="aot_eager")(t(1))


def test_every_public_factory_is_marked():
    public = [getattr(part, name) for part in (gx, gx.contrib) for name in part.__all__]
    kinds = gx.GradientTransformation, "GradientTransformation"
    factories = [x for x in public if getattr(x, "__annotations__", {}).get("return") in kinds]
    assert factories and all(x.__code__ is gx.chain.__code__ for x in factories)
