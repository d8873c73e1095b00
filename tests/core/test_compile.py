"""Under torch.compile(fullgraph=True)."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from tests.checks import assert_close, copy_of, t
from tests.core.test_inputs import Layer

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def full_chain(every):
    return gx.chain(
        gx.scale_loss(4.0, growth_interval=2),
        gx.accumulate(every),
        gx.shard_reduce(),
        gx.unscale(),
        gx.check_finite(),
        gx.clip_by_global_norm(0.5),
        gx.adamw(gx.linear_schedule(0.1, 0.01, 4), mask="*.weight"),
    )


@pytest.mark.sweep
@pytest.mark.parametrize("donate", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_a_whole_training_step_with_inductor(donate):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
    model[1].weight, tx = model[0].weight, full_chain(3)

    def loss_fn(params, x, poison):
        return (
            torch.nn.functional.cross_entropy(torch.func.functional_call(model, params, x), x)
            * poison
        )

    def train(params, state, x, poison):
        grads, loss = gx.grad_and_value(loss_fn, state)(params, x, poison)
        return *tx.step(grads, state, params, donate=donate), loss

    counter, results = CompileCounterWithBackend("inductor"), []
    for step in (train, torch.compile(train, fullgraph=True, backend=counter)):
        weight = model[0].weight.detach().clone()
        params = {"0.weight": weight, "1.weight": weight, "1.bias": torch.zeros(5)}
        state = tx.init(params)
        for i in range(12):
            state = gx.set_hyperparams(state, max_norm=0.5 + i / 100)
            params, state, loss = step(
                params, state, torch.arange(5), torch.tensor(math.nan if i == 4 else 1.0)
            )
        assert params["0.weight"] is params["1.weight"] and (params["0.weight"] is weight) == donate
        results.append((params, gx.state_dict(state), loss))
    assert_close(*results, rtol=1e-5, atol=1e-7)
    assert (gx.report(state).skipped, gx.report(state).loss_scale, counter.frame_count) == (1, 4, 3)


@pytest.mark.sweep
@pytest.mark.parametrize("call", ["update", "step"])
@pytest.mark.parametrize("donate", [False, True])
def test_graphs_do_not_grow_with_windows_weights_flushes_or_new_states(call, donate):
    tx, counter = full_chain(5), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(tx, call), fullgraph=True, backend=counter)
    for _ in range(2):
        params = {"a.weight": t(1, 2), "n": torch.tensor(1)}
        state = tx.init(params)
        for i in range(14):
            grads, extra = (
                {"a.weight": torch.randn(2), "n": None},
                {"weight": i % 4, "flush": i in (7, 8)},
            )
            leaves, after = getattr(tx, call)(grads, state, params, **extra)
            expected = leaves, copy_of(gx.state_dict(after))
            result, state = compiled(grads, state, copy_of(params), donate=donate, **extra)
            assert_close((result, gx.state_dict(state)), expected)
    assert counter.frame_count <= 4


def test_update_without_parameters_then_apply_and_norm():
    rates, params = t(0.1, 0.2), {"a": t(1), "b": [t(2)]}
    tx = gx.adam(lambda step: rates[step])

    def train(grads, state):
        updates, state = tx.update(grads, state)
        return gx.apply_updates(params, updates), gx.global_norm(updates), gx.metrics(state)["step"]

    for grads in (params, {"a": t(1), "b": None}):
        compiled = torch.compile(train, fullgraph=True, backend="aot_eager")
        assert_close(compiled(grads, tx.init(params)), train(grads, tx.init(params)))


def test_a_state_donated_in_a_graph_is_refused_afterwards():
    tx, param = gx.adam(0.1), t(1)
    state = tx.init(param)
    torch.compile(tx.step, fullgraph=True, backend="aot_eager")(t(1), state, param, donate=True)
    with pytest.raises(RuntimeError, match="donate=True"):
        tx.step(t(1), state, param)


def test_an_ensemble_compiles():
    tx, params = gx.chain(gx.check_finite(), gx.adam(0.1)), torch.ones(2, 3)
    step, inputs = (
        torch.func.vmap(tx.step),
        (torch.randn(2, 3), torch.func.vmap(tx.init)(params), params),
    )
    assert_close(
        torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs)[0], step(*inputs)[0]
    )


def test_inductor_keeps_the_members_of_a_batch_apart():
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0))
    grads = torch.tensor([[3, 4], [6, 8], [math.nan, 0]])
    update = torch.compile(torch.func.vmap(tx.update), fullgraph=True)
    updates, state = update(grads, torch.func.vmap(tx.init)(torch.zeros(3, 2)))
    assert_close(updates, torch.tensor([[0.6, 0.8], [0.6, 0.8], [0, 0]]))
    assert_close(gx.metrics(state)["grad_norm"], t(5, 10, math.nan))
    assert gx.metrics(state)["applied"].tolist() == [True, True, False]


@pytest.mark.sweep
def test_the_operators_pass_opcheck_and_stay_out_of_cuda_graphs(backend):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "gradtx":
                calls.append((func, copy_of(args)))
            return func(*args, **(kwargs or {}))

    tx, params = full_chain(1), {"a.weight": torch.ones(8), "b": torch.ones(2, 4).T}
    state = tx.init(params)
    with Record():
        tx.step(copy_of(params), state, params)
        tx.step(copy_of(params), state, params, donate=True)
        gx.global_norm(params)
    names = [op.name() for op, _ in calls]
    assert names == ["gradtx::step", "gradtx::donated_step", "gradtx::statistics"]
    for op, args in calls:
        assert torch.Tag.cudagraph_unsafe in op.tags
        torch.library.opcheck(op, args)


def test_ties_and_named_tuples_survive_update_then_apply():
    def train(grads, state, params):
        return gx.apply_updates(params, tx.update(grads, state, params)[0])

    tx, weight = gx.sgd(1.0), t(0)
    params = Layer(weight, weight)
    new = torch.compile(train, fullgraph=True, backend="aot_eager")(
        Layer(t(1), t(2)), tx.init(params), params
    )
    assert new.weight is new.bias and new.bias.item() == -3
