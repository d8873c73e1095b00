"""`gx.tree`, against `optax.tree`."""

import inspect
import math
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t
from tests.transforms.catalogue import CATALOGUE, case, running_sum
from tests.transforms.test_contract import train, tree

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True)
def _on_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def drawn(seed, factor=1):
    draw = np.random.default_rng(seed)
    return {"w": draw.normal(size=(2, 3)) * factor, "more": [draw.normal(size=3), None]}


def from_jax(values):
    return jax.tree.map(lambda x: torch.tensor(np.array(x)), values)


def both(source):
    trees = {"x": drawn(0), "y": drawn(1), "z": drawn(2, 1 + 2j)}
    return (
        eval(source, {"o": gx, "n": torch.tensor(3), **from_jax(trees)}),
        eval(source, {"o": optax, "n": jax.numpy.asarray(3), **trees}),
    )


ARITHMETIC = """add(x, y, z); sub(x, y); mul(x, z); div(x, y); scale(2.5, x); add_scale(x, n, y)
conj(z); real(z); clip(x, -0.1, 0.3); clip(x, max_value=0.1); clip(x); where(n > 5, x, y); sum(z)
max(x); min(x); max({}); size(x); vdot(z, x); vdot(x, z); norm(z); norm(x, 1); norm(x, "inf", True)
norm(z, squared=True); allclose(x, y); allclose(x, y, atol=9.0); zeros_like(x); ones_like(z)
full_like(x, 2.5); full_like(x, n); batch_shape(x, (2, 1)); cast(x, None); cast_like(x, z)
update_moment(x, y, 0.9, 3); update_moment_per_elem_norm(z, y, 0.9, 2)
update_infinity_moment(x, y, 0.9, 0.1); bias_correction(x, 0.999, n)"""


def test_arithmetic():
    for source in ARITHMETIC.replace("\n", "; ").split("; "):
        ours, theirs = both(f"o.tree.{source}")
        assert_close(jax.tree.map(torch.as_tensor, ours), from_jax(theirs), 1e-12), source


def test_names_and_arguments():
    names = {n for n, f in vars(optax.tree).items() if callable(f)} - {"unwrap_random_key_data"}
    for name in names:
        ours, theirs = (inspect.signature(getattr(o.tree, name)).parameters for o in (gx, optax))
        assert list(ours) == list(theirs)
        assert getattr(gx.tree_utils, f"tree_{name}") is getattr(gx.tree, name)


def test_none_is_zero_and_other_paths_are_refused():
    params, grads = {"a": t(1), "b": t(2)}, {"b": t(3), "a": None}
    assert gx.tree.add_scale(params, -2, grads) == {"a": t(1), "b": t(-4)}
    assert gx.tree.vdot(grads, params) == 6
    assert gx.tree.update_moment(grads, params, 0.5, 1) == {"a": None, "b": t(2.5)}
    with pytest.raises(ValueError, match="'b'"):
        gx.tree.add(params, {"a": t(1)})


def test_dtypes_and_half_precision():
    half = torch.full((9,), 6e4, dtype=torch.float16)
    assert gx.tree.sum(half) == 54e4 and gx.tree.norm(half) == 18e4
    mixed = [half, t(1)]
    found = [gx.tree.dtype(mixed, how) for how in ("promote", "highest", "lowest")]
    assert found == [torch.float32, torch.float32, torch.float16]
    for tree_, how in (mixed, None), ([half, half.bfloat16()], "lowest"), (mixed, "widest"):
        with pytest.raises(ValueError, match="promote"):
            gx.tree.dtype(tree_, how)


def test_random_like():
    like = {"a": torch.zeros(2000), "b": torch.zeros(2000), "c": None}
    found = gx.tree.random_like(1, like)
    assert_same_bits(found, gx.tree.random_like(1, like))
    assert abs(found["a"].std() - 1) < 0.1 and abs(found["a"] @ found["b"]) < 200
    assert not gx.tree.allclose(found, gx.tree.random_like(2, like))


def test_arithmetic_compiles_and_differentiates(fresh_compiler):
    def size(x):
        return gx.tree.norm(gx.tree.add_scale(x, 2.0, x)) + gx.tree.vdot(x, x)

    x = {"a": t(3), "b": [t(4)]}
    assert torch.compile(size, fullgraph=True, backend="eager")(x) == 40
    assert_close(torch.func.grad(size)(x), {"a": t(7.8), "b": [t(10.4)]})


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("o.adamw(0.1)", "count mu nu"),
        ("o.chain(o.sgd(0.1, momentum=0.5), o.scale_by_schedule(lambda n: n))", "trace count"),
    ],
)
def test_fields_are_optaxs(source, fields):
    (ours, theirs), x, y = both(source), drawn(0), drawn(1)
    state = ours.update(from_jax(y), ours.init(from_jax(x)), from_jax(x))[1]
    expected = theirs.update(y, theirs.init(x), x)[1]
    for name in fields.split():
        value = optax.tree.get(expected, name)
        assert_close(gx.tree.get(state, name), from_jax(value), 1e-12)
        value = jax.tree.map(lambda v: 3 * v, value)
        state = gx.tree.set(state, **{name: from_jax(value)})
        expected = optax.tree.set(expected, **{name: value})
    found = ours.update(from_jax(x), state, from_jax(x))[0]
    assert_close(found, from_jax(theirs.update(x, expected, x)[0]), 1e-12)


@pytest.mark.parametrize("name", list(map(case, CATALOGUE)))
def test_every_field_of_every_transform_carries_over(name):
    tx = CATALOGUE[name]
    _, state = train(tx.step, tx, steps=range(2))
    fresh, saved = tx.init(tree(5)), gx.state_dict(state)
    fields = {re.split("[/.]", key)[1] for key in saved if "/" in key} | {"count", "mu", "nu"}
    for field in sorted(fields - {"lag", "lag_1"}):
        for path, value in gx.tree.get_all_with_path(state, field):
            if "hyperparams" not in path[:1] + path[2:]:
                fresh = gx.tree.set(fresh, lambda p, _, path=path: p == path, **{field: value})
    for key, value in gx.state_dict(fresh).items():
        # These hold a report, or count from its step, which is no field.
        if not re.search("^report/|^flatten/|/lag", key):
            assert_same_bits(value, saved[key])
    ends = [train(tx.step, tx, tree(0), x, [2])[0] for x in (fresh, state)]
    assert_close(*(end.pop("h") for end in ends), 2**-7)  # Its rounding is drawn from that step.
    assert_same_bits(*ends)


def test_none_or_several():
    state = gx.adam(gx.linear_schedule(1.0, 0.0, 4)).init(t(1))
    assert gx.tree.get(state, "trace") is None and gx.tree.get(state, "trace", 5) == 5
    with pytest.raises(KeyError, match=r"multiple.*scale_by_adam\.count"):
        gx.tree.get(state, "count")
    with pytest.raises(KeyError, match="no values matching 'trace'"):
        gx.tree.set(state, trace=t(1))
    state = gx.tree.set(state, count=3)
    state = gx.tree.set(state, lambda path, _: path[-1].tuple_name == "ScaleByAdamState", count=7)
    assert gx.tree.get_all_with_path(state, "count") == [
        (("scale_by_adam", "count"), 7),
        (("scale_by_learning_rate", "count"), 3),
    ]
    assert gx.tree.get(state, "learning_rate") == 0.25
    assert gx.tree.get(state, "ScaleByAdamState").count == 7


def test_hyperparameters():
    params = {"a": t(1), "b": t(1)}
    tx = gx.chain(gx.add_decayed_weights({"a": 0.0, "b": 1.0}), gx.sgd(0.5))
    state = gx.tree.set(tx.init(params), learning_rate=2.0)
    assert gx.tree.get(state, "weight_decay") == {"a": 0, "b": 1}
    assert tx.update(params, state, params)[0] == {"a": t(-2), "b": t(-4)}
    assert gx.tree.get(state, "hyperparams")["learning_rate"] == 2
    with pytest.raises(ValueError, match="at least 0"):
        gx.tree.set(state, learning_rate=-1.0)
    assert gx.tree.get(gx.lbfgs(0.1).init(params), "learning_rate") == 1  # The line search's.


def test_injected_hyperparameters_and_wrapped_schedules():
    rate = gx.linear_schedule(1.0, 0.0, 8)
    tx = gx.inject_hyperparams(gx.sgd)(rate, momentum=0.5)
    state = gx.tree.set(tx.update(t(1), tx.init(t(1)))[1], momentum=0.25)
    assert gx.tree.get(state, "hyperparams") == {"learning_rate": 1, "momentum": 0.25}
    assert tx.update(t(0), state)[0] == -0.25 * 0.875
    tx = gx.chain(gx.MultiSteps(gx.sgd(rate), 2), gx.scale_by_schedule(rate))
    _, state = feed(tx, [t(1)] * 4)
    assert [n for _, n in gx.tree.get_all_with_path(state, "count")] == [2, 4]
    assert [n for _, n in gx.tree.get_all_with_path(gx.tree.set(state, count=7), "count")] == [7, 7]


def test_ties_masks_and_a_parameter_named_like_a_field():
    params = {"mu": t(1), "count": t(2), "frozen": t(3)}
    params["twin"] = params["mu"]
    tx = gx.masked(gx.adam(0.1), ["mu", "twin"])
    state = gx.tree.set(tx.init(params, frozen="frozen"), mu=params)
    found = gx.tree.get(state, "mu")
    assert found == {"mu": 1, "twin": 1, "count": None, "frozen": None}
    assert found["mu"] is found["twin"] and gx.tree.get(state, "count") == 0


def test_get_and_set_share_no_memory():
    tx, mu = gx.chain(gx.adam(0.1), running_sum()), gx.tree.ones_like(tree(0))
    params, state = train(tx.step, tx)
    before = copy_of((state, mu))
    for name in ("count", "mu", "sum"):
        pytree.tree_map(torch.Tensor.zero_, gx.tree.get(state, name))
    new = gx.tree.set(state, mu=mu, sum=mu)
    assert_close(gx.tree.get(new, "sum"), mu)
    tx.step(tree(1), new, params, donate=True)
    assert_same_bits((state, mu), before)
    tx.step(tree(1), state, params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mu": {"w": t(1, 2, 3)}}, r"mu of 'w' must be a tensor of shape \(2,\)"),
        ({"mu": {"v": t(1, 2)}}, "lack 'v'"),
        ({"mu": {"w": None}}, "no value for 'w'"),
        ({"mu": {"w": t(1, 2).requires_grad_() * 2}}, "detach"),
        ({"count": 1.5}, "int64"),
        ({"sum": {}}, "lacks 'sum.w'"),
    ],
)
def test_bad_values(change, message):
    state = gx.chain(gx.adam(0.1), running_sum()).init({"w": t(1, 2)})
    with pytest.raises((ValueError, TypeError), match=message):
        gx.tree.set(state, **change)


class Own(NamedTuple):
    steps: object
    held: object


def test_plain_trees_and_states_within_them():
    plain = {"a": [Own(1, {"x": 2})], "b": Own(3, None)}
    assert gx.tree.get(plain, "x") == 2
    assert gx.tree.set(plain, steps=0, x=5) == optax.tree.set(plain, steps=0, x=5)
    inner = gx.trace(0.5)

    def update(updates, state, params):
        updates, held = inner.update(updates, state.held)
        return updates, Own(state.steps + 1, held)

    tx = gx.GradientTransformation(lambda p: Own(torch.tensor(0), inner.init(p)), update)
    run = gx.tree.set({"state": tx.init({"w": t(1)})}, trace={"w": t(4)}, steps=6)
    updates, state = tx.update({"w": t(1)}, run["state"])
    assert updates == gx.tree.get(state, "trace") == {"w": 3} and gx.tree.get(state, "steps") == 7


def test_map_params():
    def init(params):
        return Own(torch.tensor(1), {name: p + 1 for name, p in params.items()})

    params, by = {"w": t(1)}, {"w": 10}
    found = gx.tree_map_params(init, torch.mul, init(params), by, transform_non_params=torch.neg)
    assert found == Own(-1, {"w": 20})
    tx = gx.chain(gx.scale_by_rss(3.0), gx.GradientTransformation(init, lambda *args: args[:2]))
    state = gx.tree_map_params(tx, torch.mul, tx.init(params), by)
    found = [gx.tree.get(state, name) for name in ("sum_of_squares", "held", "steps")]
    assert found == [{"w": 30}, {"w": 20}, 1]


def test_under_vmap():
    tx = gx.adam(0.1)
    states = torch.func.vmap(lambda w: gx.tree.set(tx.init(w), nu=w * w))(t(1, 2, 3))
    assert torch.func.vmap(lambda s: gx.tree.get(s, "nu"))(states).tolist() == [1, 4, 9]


def test_an_optimizer_is_changed_in_place():
    model = torch.nn.Linear(1, 1)
    optimizer = gx.Optimizer(model, gx.adam(0.1))
    model.weight.grad = torch.ones(1, 1)
    optimizer.step()
    assert gx.tree.get(optimizer, "count") == {"weight": 1, "bias": 0}
    nu = gx.tree.full_like(gx.params(model), math.pi)
    gx.tree.set(optimizer, nu=nu, count={"weight": 4, "bias": 2}, learning_rate=0.5)
    assert_close(gx.tree.get(optimizer, "nu"), nu)
    assert gx.tree.get(optimizer, "count")["bias"] == 2 and optimizer.param_groups[0]["lr"] == 0.5
