"""`leafwise` and `matrixwise` in one process."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed
from tests.kernels.test_replay import Loop, operations
from tests.transforms.catalogue import ROWS, rows
from tests.transforms.shaped_rules import RULES, SHAPES, STEPS, by_loop, chain_of, drawn

on_numba = pytest.mark.parametrize("backend", ["numba"], indirect=True)
on_torch = pytest.mark.parametrize("backend", ["torch"], indirect=True)


def trained(name, shapes=SHAPES, arranged=lambda x: x):
    tx, params = chain_of(name), pytree.tree_map(arranged, drawn(0, shapes))
    state = tx.init(params)
    for seed in range(1, STEPS + 1):
        params, state = tx.step(drawn(seed, shapes), state, params, donate=seed != 4)
        if seed == 3:
            state = gx.load_state_dict(tx.init(params), gx.state_dict(state))
    return params


@pytest.mark.many_steps
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * (x in ("columns", "by shape"))) for x in RULES],
)
def test_against_a_float64_loop(backend, name):
    assert_close(trained(name), by_loop(name), 1e-9, 1e-11)


@pytest.mark.sweep
@pytest.mark.many_steps
@pytest.mark.parametrize("name", ["columns", "by shape", "matrix"])
def test_any_memory_order(backend, name):
    def reversed_dims(x):
        dims = list(range(x.ndim))[::-1]
        return x.permute(dims).contiguous().permute(dims)

    assert_close(trained(name, arranged=reversed_dims), by_loop(name), 1e-9, 1e-11)


@pytest.mark.sweep
@pytest.mark.many_steps
@pytest.mark.parametrize("name", ["rows", "columns"])
def test_leaves_of_many_blocks(backend, name):
    n = 140_001 if backend != "triton" else 9001
    shapes = {"long": (n, 2), "wide": (2, n), "vector": (n,)}
    assert_close(trained(name, shapes), by_loop(name, shapes), 1e-9, 1e-11)


def test_explain_says_why_a_rule_is_not_fused():
    fused, other = (str(gx.explain(chain_of(x).init(drawn(0)))) for x in ("rows", "unfused"))
    assert "not fused" not in fused and "no kernel has std" in other


@pytest.mark.parametrize("size", [1.0, 1e200, 1e-200])
def test_norms_of_whole_leaves_share_a_pass_and_do_not_overflow(backend, size):
    def rule(g, *, param):
        return g * (param.norm() / g.norm()) if g.ndim > 1 else g / g.norm(dim=-1, keepdim=True)

    w, g = (drawn(seed, {"a": (3, 4), "b": (5,), "c": (2, 1, 2)}) for seed in (0, 1))
    tx = gx.leafwise(rule)
    found, state = tx.update({k: size * x for k, x in g.items()}, tx.init(w), w)
    assert_close(found, {k: rule(g[k], param=w[k]) for k in w}, 1e-12)
    assert "A step: 2 passes" in str(gx.explain(state))


def many(count):
    return [torch.randn(130 + 2 * (i % 3), 128) for i in range(count)]


@pytest.mark.sweep
@on_numba
@pytest.mark.parametrize("tx", [gx.adafactor(0.1), gx.sm3(0.1), chain_of("rows")], ids=range(3))
def test_a_step_of_many_leaves_is_few_operations(backend, tx):
    loop = Loop(tx, many(100), many(100))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as seen:
        loop.step()
    assert len(operations(loop.step)) <= 12
    # The summaries of all leaves together, and no temporary for each.
    assert max(x.cpu_memory_usage for x in seen.events()) < 100 * 140 * 8


@on_numba
def test_more_matrices_are_no_more_operations(backend):
    counts = []
    for n in 4, 100:
        loop = Loop(chain_of("matrix"), list(torch.randn(n, 6, 5)), list(torch.randn(n, 6, 5)))
        counts.append(len(operations(loop.step)))
    assert counts[0] == counts[1]


@on_torch
def test_count_saves_the_work(backend):
    calls = []

    def rule(g, kept, *, count):
        calls.append(count)
        return g, kept + 1 if count % 3 == 0 else kept

    tx, w = gx.matrixwise(rule, {"kept": lambda p: p.new_zeros(5)}, name="rule"), [torch.ones(2, 2)]
    state = tx.init(w)
    for _ in range(7):
        _, state = tx.step([torch.ones(2, 2)], state, w, donate=True)
    assert calls == [*range(1, 8)] and {type(x) for x in calls} == {int}
    assert gx.state_dict(state)["rule/kept/0"].tolist() == [2] * 5


@on_torch
def test_a_matrix_rule_may_branch_on_values_and_refuses_vectors(backend):
    tx = gx.matrixwise(lambda g: g if g.sum() > 0 else -g)
    assert_close(feed(tx, [[torch.ones(2, 2), -torch.ones(2, 2)]])[0][0], [torch.ones(2, 2)] * 2)
    with pytest.raises(ValueError, match=r"'bias'.*not a matrix"):
        tx.init({"w": torch.ones(2, 2), "bias": torch.ones(2)})


@pytest.mark.parametrize("maker", [gx.elementwise, gx.leafwise, gx.matrixwise])
def test_grad_is_the_gradient_before_the_optimizer(maker):
    front = gx.clip_by_global_norm(1.0), gx.scale_by_adam()
    tx, g = gx.chain(*front, maker(lambda u, *, grad: grad + 0 * u)), torch.randn(3, 4) * 9
    assert_close(feed(tx, [g])[0][0], g / g.norm())


@on_torch
@pytest.mark.parametrize("name", ["rows", "matrix"])
def test_derivatives_through_a_step(backend, name):
    shapes = {"a": (3, 4), "b": (3, 4)}

    def loss(beta):
        tx, params = chain_of(name), drawn(0, shapes)
        state = gx.set_hyperparams(tx.init(params), beta=beta)
        for seed in 3, 4, 5:
            params, state = tx.step(drawn(seed, shapes), state, params)
        return params["a"].square().sum()

    assert torch.autograd.gradcheck(loss, torch.tensor(0.8, dtype=torch.float64).requires_grad_())


@pytest.mark.parametrize("name", ["rows", "matrix"])
def test_a_parameter_without_a_gradient_rests(name):
    model = torch.nn.ParameterDict({k: drawn(0)[k] for k in "ab"})
    optimizer = gx.Optimizer(model, chain_of(name))
    for seed in 1, 3, 4, 5, 6:
        model["a"].grad, model["b"].grad = drawn(seed)["a"], None if seed > 1 else drawn(1)["b"]
        optimizer.step()
        if seed == 1:
            before = copy_of(gx.params(model)), gx.state_dict(optimizer)
    assert_close(model["a"].detach(), by_loop(name)["a"], 1e-9)
    assert_same_bits(model["b"].detach(), before[0]["b"])
    own = [key for key in before[1] if key.endswith("/b") and "count" not in key]
    assert own and all(torch.equal(gx.state_dict(optimizer)[k], before[1][k]) for k in own)


def test_a_moment_of_the_leafs_shape_can_be_narrow():
    wide = gx.leafwise(rows, ROWS, beta=0.9, name="rows")
    gradients = [torch.randn(16, 64) for _ in range(3)]
    (found, state), expected = feed(gx.store_moments(wide, 16), gradients), feed(wide, gradients)[0]
    assert sum(x.nbytes for x in pytree.tree_leaves(state)) < 0.7 * gradients[0].nbytes
    assert_close(found, expected, 0, 2e-3)


def test_a_users_untouched_state_is_not_copied():
    tx = gx.GradientTransformation(lambda p: torch.ones(1 << 20), lambda u, s, p=None: (u, s))
    loop = Loop(tx, [torch.ones(2)], [torch.ones(2)])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as seen:
        loop.step()
    assert max(x.cpu_memory_usage for x in seen.events()) < 1 << 16


def test_a_hyperparameter_is_no_index():
    tx, g = gx.matrixwise(lambda g, *, rank: g[:, :rank] @ g[:rank], rank=1), torch.ones(2, 2)
    with pytest.raises(TypeError, match="gets rank as tensors"):
        tx.update(g, tx.init(g))
