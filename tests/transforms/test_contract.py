"""What holds for every transform."""

import inspect
import math
import pickle
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of
from tests.transforms.catalogue import (
    ADAPTERS,
    CATALOGUE,
    LINE_SEARCHES,
    NARROW,
    PARTS,
)

STEPS = 4


# Building kernels takes most of the time. So by default the others run once, on plain torch.
QUICK = "chain", "elementwise", "GradientTransformation", "master_weights", "masked"


@pytest.fixture(
    params=[pytest.param(x, marks=[pytest.mark.sweep] * (x not in QUICK)) for x in CATALOGUE]
)
def tx(request):
    return CATALOGUE[request.param]


def tree(seed):
    draw = torch.Generator().manual_seed(seed)
    w, b, h = (torch.randn(s, generator=draw, device="cpu") for s in [(4, 3), (), (5,)])
    device = torch.get_default_device()
    return {"w": w.T.to(device), "b": b.to(device), "h": h.to(device, torch.bfloat16)}


def told(step, tx, value=2.0):
    """With the loss, if the chain needs it. Other calls stay bare, as those take a faster path."""
    return partial(step, value=value) if tx._chain.needs_value else step


def train(step, tx, params=None, state=None, steps=range(STEPS), **options):
    params = tree(0) if params is None else params
    state = tx.init(params) if state is None else state
    for i in steps:
        params, state = told(step, tx, 2.0 + i % 3)(tree(1 + i), state, params, **options)
    return params, state


def assert_alike(a, b):
    """To float32's rounding, which bfloat16 parameters magnify to one of their own places."""
    for x, y in zip(pytree.tree_leaves(a), pytree.tree_leaves(b), strict=True):
        assert_close(x, y, rtol=2**-7 if x.dtype == torch.bfloat16 else 2e-5, atol=2e-6)


def test_the_catalogue_is_complete():
    public = {name: getattr(part, name) for part in (gx, gx.contrib) for name in part.__all__}
    kinds = gx.GradientTransformation, "GradientTransformation"
    factories = {
        name
        for name, thing in public.items()
        if inspect.isfunction(thing) and thing.__annotations__.get("return") in kinds
    }
    assert factories <= set(CATALOGUE) | LINE_SEARCHES | ADAPTERS | PARTS | NARROW


@pytest.mark.parametrize("name", CATALOGUE)
def test_each_once(name, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    test_a_skip_changes_no_bit(CATALOGUE[name], donate=True)


def test_calls_are_pure_and_keep_the_states_structure(tx):
    params, state = train(tx.step, tx, steps=[0])
    inputs = tree(9), state, params
    before = copy_of(inputs)
    for call in (told(tx.step, tx), told(tx.update, tx)):
        result = call(*inputs)
        assert_same_bits(inputs, before)
        assert_same_bits(call(*inputs), result)
        fresh, (leaves, spec) = pytree.tree_flatten(tx.init(params)), pytree.tree_flatten(result[1])
        assert spec == fresh[1]
        assert [(x.shape, x.dtype) for x in leaves] == [(x.shape, x.dtype) for x in fresh[0]]


def test_autocast_and_the_default_dtype_change_nothing(tx):
    inputs, expected = (
        (tree(1), tx.init(tree(0)), tree(0)),
        told(tx.step, tx)(tree(1), tx.init(tree(0)), tree(0)),
    )
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast("cpu"):
            assert_same_bits(told(tx.step, tx)(*inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_donated_equals_pure(tx):
    params = tree(0)
    donated = train(tx.step, tx, params, donate=True)
    assert_same_bits(donated, train(tx.step, tx))
    assert all(donated[0][name] is params[name] for name in params)


def test_step_equals_update_then_apply(tx):
    params, state = train(tx.step, tx, steps=[0])
    updates, after = told(tx.update, tx)(tree(2), state, params)
    stepped, expected = told(tx.step, tx)(tree(2), state, params)
    applied = gx.apply_updates(params, updates)
    after, expected = gx.state_dict(after), gx.state_dict(expected)
    for saved in after, expected:  # It follows the weight, which only a step rounds at random.
        saved.pop("track_ema/params/h", None)
    assert_same_bits(after, expected)
    # A bfloat16 update is rounded once more than a step is.
    slack = 2**-8 * updates["h"].abs().max().item()
    assert_close(applied.pop("h"), stepped.pop("h"), rtol=2**-7, atol=slack)
    assert_same_bits(applied, stepped)


@pytest.mark.parametrize("donate", [False, True])
def test_a_skip_changes_no_bit(tx, donate):
    tx = tx if "scale_loss" in repr(tx) else gx.chain(gx.check_finite(), tx)
    params, state = train(tx.step, tx)
    before, bad = (copy_of(params), gx.state_dict(state)), tree(7) | {"b": torch.tensor(math.nan)}
    assert not any(u.any() for u in told(tx.update, tx)(bad, state, params, flush=True)[0].values())
    params, state = told(tx.step, tx)(bad, state, params, flush=True, donate=donate)
    assert_same_bits(params, before[0])
    for key, value in gx.state_dict(state).items():
        if not key.startswith(("report/", "scale_loss/")):
            assert_same_bits(value, before[1][key])


def test_back_ends_agree(tx, backend, monkeypatch):
    found = train(tx.step, tx, donate=True)
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    assert_alike(found, train(tx.step, tx))


def test_save_and_load(tx):
    params, state = train(tx.step, tx, steps=range(3))
    loaded = gx.load_state_dict(tx.init(tree(5)), gx.state_dict(state))
    if "track_norms" not in repr(tx):  # Its norms are not saved.
        assert gx.report(loaded) == gx.report(state)
    assert_same_bits(*(train(tx.step, tx, params, s, steps=[3, 4, 5]) for s in (loaded, state)))


def test_pickling(tx):
    if "running_sum" in repr(tx):
        tx = gx.trace(0.5)  # A local function cannot be pickled, here or anywhere.
    params, state = train(tx.step, tx, steps=[0])
    twin, twins = pickle.loads(pickle.dumps((tx, state)))
    found = train(twin.step, twin, params, twins, [1])
    assert_same_bits(found, train(tx.step, tx, params, state, [1]))


def test_vmap(tx):
    def stacked(*trees):
        return pytree.tree_map(lambda *leaves: torch.stack(leaves), *trees)

    params = stacked(tree(0), tree(20))
    state = torch.func.vmap(tx.init)(params)
    for i in range(STEPS):
        step = torch.func.vmap(told(tx.step, tx, 2.0 + i % 3))
        params, state = step(stacked(tree(1 + i), tree(22 + i)), state, params)
    members = train(tx.step, tx), train(tx.step, tx, tree(20), steps=range(21, 21 + STEPS))
    for i, (expected, alone) in enumerate(members):
        found, member = pytree.tree_map(lambda x, i=i: x[i], (params, state))
        assert_alike((found, gx.state_dict(member)), (expected, gx.state_dict(alone)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("size", [1e-4, 0.0])
def test_derivatives_are_finite_at_small_and_zero_gradients(tx, size, dtype):
    """A dead neuron has a row of zeros, and an unused layer has nothing else."""
    if dtype.is_complex and any(name in repr(tx) for name in ("running_sum", "add_noise")):
        pytest.skip("for real leaves only")
    shapes = {"w": (4, 3), "b": (3,), "h": (5, 2)}
    params, *grads = ({k: torch.randn(x, dtype=dtype) for k, x in shapes.items()} for _ in range(8))
    for g in grads:
        for part in g["w"][0], g["b"][0], g["h"]:
            part.mul_(size)
    try:
        state = tx.init(params)
    except TypeError as error:
        assert dtype.is_complex and "complex" in str(error)
        return
    inputs = [x.requires_grad_() for each in (params, *grads) for x in each.values()]
    for g in grads:
        params, state = told(tx.step, tx)(g, state, params)
    loss = sum((x * torch.randn_like(x)).real.sum() for x in params.values())
    slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
    assert all(x.isfinite().all() for x in (loss, *slopes))


def test_fullgraph(tx, fresh_compiler):
    step = torch.compile(tx.step, fullgraph=True, backend="aot_eager")
    assert_same_bits(train(step, tx, donate=True), train(tx.step, tx))


def test_master_weights_give_the_run_of_float32_weights(tx, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")

    def widened(tree):
        return {key: x.float() for key, x in tree.items()}

    mastered = gx.chain(tx, gx.master_weights())
    params, state = train(mastered.step, mastered)
    expected = train(lambda g, *rest, **k: tx.step(widened(g), *rest, **k), tx, widened(tree(0)))[0]
    assert_alike(
        params | {"h": gx.state_dict(state)[f"{state._plan.names[-1]}/params/h"]}, expected
    )
