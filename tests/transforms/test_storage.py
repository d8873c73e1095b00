"""Narrow moments and split weights give float32's results on average."""

import io
import math
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from benchmarks.backward import peak
from benchmarks.storage import adamw, nbytes
from tests.checks import assert_close, assert_same_bits, copy_of, not_in_oldest_torch
from tests.transforms.catalogue import CATALOGUE

BF16, N = torch.bfloat16, 4096
FORMATS = [(16, 16), (8, 8), (8, 0)]
WIDE = None, None


def tree(seed):
    """Leaves of whole spans and not, of either dtype, one of them transposed."""
    draw = torch.Generator().manual_seed(seed)
    shapes = {"a": (3, 64), "b": (45, 7), "c": (), "d": (70,), "e": (0,)}
    leaves = {k: torch.randn(s, generator=draw, device="cpu") for k, s in shapes.items()}
    leaves = {k: x.to(torch.get_default_device()) for k, x in leaves.items()}
    return {k: x if k == "d" else x.to(BF16) for k, x in (leaves | {"b": leaves["b"].T}).items()}


def train(tx, steps=range(4), start=None, step=None, **options):
    params, state = start or (tree(0), tx.init(tree(0)))
    for i in steps:
        params, state = (step or tx.step)(tree(1 + i), state, params, **options)
    return params, state


def repeat(tx, grads, params, times, state=None):
    state = state or tx.init(params)
    for _ in range(times):
        params, state = tx.step(grads, state, params, donate=True)
    return params, state


@pytest.mark.parametrize(("format", "most"), list(zip(FORMATS, (6.05, 3.2, 2.2), strict=True)))
def test_bytes_in_memory_and_in_a_file(format, most):
    params = {"w": torch.zeros(1000, 1000, dtype=BF16), "b": torch.zeros(1000, dtype=BF16)}
    state = adamw(*format).init(params)
    optimizer = gx.Optimizer([x.requires_grad_() for x in params.values()], adamw(*format))
    assert nbytes(state) <= most * 1e6
    for saved in gx.state_dict(state), optimizer.state_dict():
        torch.save(saved, file := io.BytesIO())
        assert file.tell() <= most * 1e6
    assert f"{nbytes(state) / 1.001e6:.3g} bytes a parameter" in str(state)


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
def test_init_saving_and_loading_widen_little_at_a_time(format):
    """A float32 copy of even one moment would add 4 bytes a parameter to the result's own."""
    tx, params = adamw(*format), {str(i): torch.ones(256, 256, dtype=BF16) for i in range(64)}
    state = tx.init(params)
    saved = [gx.state_dict(x) for x in (state, adamw(*WIDE).init(params))]
    loads = (partial(gx.load_state_dict, state, x) for x in saved)
    for work in partial(tx.init, params), partial(gx.state_dict, state), *loads:
        assert peak(work) * 1e6 < nbytes(state) + 64 * 256 * 256


@pytest.mark.sweep
@pytest.mark.many_steps
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("unit", "neighbour"), [(1, 0.01), (2.0**-60, 0.01), (1, 1)])
def test_a_slow_average_does_not_stall(backend, bits, unit, neighbour):
    tx, y = gx.store_moments(gx.ema(0.999, False), bits), torch.full((N,), 0.01 * unit)
    y[::32] = neighbour * unit
    state = gx.tree.set(tx.init(y), ema=torch.full_like(y, unit))
    found = gx.tree.get(repeat(tx, y, torch.zeros(N), 1000, state)[1], "ema").view(-1, 32)[:, 1:]
    expected = 0.01 + 0.99 * 0.999**1000
    assert found.double().mean().item() / unit == pytest.approx(expected, rel=0.05)


@pytest.mark.many_steps
@pytest.mark.parametrize("bits", [16, 8])
def test_a_large_neighbour_causes_no_huge_step(backend, bits):
    tx, small = gx.store_moments(gx.adam(1.0), bits), torch.arange(N) % 32 > 0
    state = tx.init(torch.zeros(N))
    for step in range(120):
        grads = torch.where(small, 1e-4 * (step < 100), float(step == 0))
        update, state = tx.update(grads, state)
        assert update.abs().max() <= 2
        if step == 100:
            assert -update[small].mean().item() == pytest.approx(0.905, rel=0.05)


@pytest.mark.many_steps
@pytest.mark.parametrize(("extra_bits", "within"), [(16, 0.03), (8, 0.03), (0, 0.15)])
def test_small_steps_add_up(backend, extra_bits, within):
    tx, ones = gx.chain(gx.sgd(1e-6), gx.master_weights(extra_bits)), torch.ones(N, dtype=BF16)
    weights, state = repeat(tx, ones, ones.clone(), 1000)
    if extra_bits:  # A float32 copy shows the weights with their remainders.
        wide = gx.chain(gx.sgd(1e-6), gx.master_weights()).init(weights)
        weights = gx.tree.get(gx.load_state_dict(wide, gx.state_dict(state)), "params")
    assert 1 - weights.double().mean().item() == pytest.approx(1e-3, rel=within)


@pytest.mark.sweep
def test_sixteen_extra_bits_are_a_float32_copy(backend):
    split, copied = (train(adamw(None, extra_bits), range(9)) for extra_bits in (16, None))
    assert_same_bits(split[0], copied[0])
    loaded = gx.load_state_dict(adamw(*WIDE).init(split[0]), gx.state_dict(split[1]))
    assert_same_bits(gx.state_dict(loaded), gx.state_dict(copied[1]))


@pytest.mark.parametrize("format", FORMATS)
def test_an_element_without_a_gradient_never_moves(format):
    grads, start = torch.randn(N).to(BF16), torch.randn(N).to(BF16)
    grads[::3] = 0
    weights, _ = repeat(adamw(*format, 0.01, weight_decay=0.0), grads, start.clone(), 50)
    assert_same_bits(weights[::3], start[::3])
    assert (weights != start)[1::3].all()


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
def test_back_ends_draw_the_same_bits(backend, format, monkeypatch):
    """In powers of two, so that no back end rounds the arithmetic in its own way."""
    bits, extra_bits = format
    inner = gx.store_moments(gx.sgd(2.0**-6, 0.5), bits, seed=5)
    tx = gx.chain(gx.check_finite(), inner, gx.master_weights(extra_bits))
    found = train(tx, donate=True)
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    expected = train(tx)
    assert_same_bits((found[0], moments(found[1])), (expected[0], moments(expected[1])))


def moments(state):
    return {key: x for key, x in gx.state_dict(state).items() if not key.startswith("report/")}


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
def test_pure_skipped_and_resumed_steps(backend, format):
    tx = gx.chain(gx.check_finite(), adamw(*format))
    params, state = start = train(tx, range(2))
    before, expected = copy_of(start), train(tx, [2, 3], start)
    assert_same_bits(start, before)
    loaded = gx.load_state_dict(tx.init(tree(7)), gx.state_dict(state))
    assert_same_bits(train(tx, [2, 3], (copy_of(params), loaded), donate=True), expected)
    for donate in False, True:
        bad = tree(5) | {"d": torch.full((70,), math.nan)}
        params, state = tx.step(bad, state, params, donate=donate)
        assert_same_bits((params, moments(state)), (before[0], moments(before[1])))


def test_the_seed_decides_the_rounding():
    a, b, c = (train(gx.store_moments(gx.adam(0.1), 8, seed=s))[0]["d"] for s in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize("format", FORMATS)
def test_checkpoints_load_between_formats(format):
    for source, target in (WIDE, format), (format, WIDE), (format, (8, 16)):
        params, state = train(adamw(*source))
        loaded = gx.load_state_dict(adamw(*target).init(params), gx.state_dict(state))
        assert gx.report(loaded).step == 4
        for name in "mu", "nu":
            ours, theirs = (gx.tree.get(x, name) for x in (loaded, state))
            assert_close(ours, theirs, 2**-4, 1e-4)
    params, state = train(adamw(*WIDE))
    there = gx.load_state_dict(adamw(*format).init(params), gx.state_dict(state))
    back = gx.load_state_dict(adamw(*WIDE).init(params), gx.state_dict(there))
    assert_close(*(gx.tree.get(x, "params")["a"] for x in (back, state)), 2.0 ** -(7 + format[1]))


def test_a_checkpoint_loads_into_another_memory_order_and_is_checked():
    tx = adamw(8, 8)
    params, state = train(tx)
    saved, fresh = gx.state_dict(state), tx.init({k: x.contiguous() for k, x in params.items()})
    assert_close(*(gx.tree.get(x, "nu") for x in (gx.load_state_dict(fresh, saved), state)), 0)
    with pytest.raises(ValueError, match=r"scale_by_adam/mu/a.* damaged"):
        gx.load_state_dict(fresh, {k: x.float() if ":" in k else x for k, x in saved.items()})


def test_an_optimizer_resumes_and_hands_over_to_torch():
    def step(optimizer, params, seed):
        for i, (p, grad) in enumerate(zip(params, tree(seed).values(), strict=True)):
            p.grad = None if i == seed else grad
        optimizer.step()

    runs = [[x.requires_grad_() for x in tree(0).values()] for _ in range(2)]
    first, second = (gx.Optimizer(params, adamw(8, 8)) for params in runs)
    for seed in range(1, 5):
        before, resumed = copy_of(runs[0]), gx.Optimizer(runs[1], adamw(8, 8))
        resumed.load_state_dict(second.state_dict())
        step(first, runs[0], seed), step(second := resumed, runs[1], seed)
        assert_same_bits(runs[0][seed], before[seed])
    assert_same_bits(*runs)
    first.copy_to(stock := torch.optim.AdamW(runs[0]))
    assert_close(
        stock.state[runs[0][0]]["exp_avg"], pytree.tree_leaves(gx.tree.get(first, "mu"))[0]
    )


def test_compiling(fresh_compiler, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx = gx.chain(gx.store_moments(gx.sgd(2.0**-6, 0.5), 8), gx.master_weights(8))
    compiled = torch.compile(tx.step, fullgraph=True, backend="aot_eager")
    assert_same_bits(train(tx, step=compiled, donate=True), train(tx))


@not_in_oldest_torch("vmap of a view as another dtype")
def test_vmap(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx = gx.chain(gx.store_moments(gx.sgd(2.0**-6, 0.5), 8), gx.master_weights(8))
    expected = train(tx)
    params = pytree.tree_map(lambda x: torch.stack([x.t(), x.t()]).transpose(-x.ndim, -1), tree(0))
    batch = train(
        tx,
        start=(params, torch.func.vmap(tx.init)(params)),
        step=torch.func.vmap(tx.step, (None, 0, 0)),
    )
    assert_same_bits({k: x[1] for k, x in batch[0].items()}, expected[0])


@pytest.mark.parametrize("tx", [adamw(16, None), adamw(None, 8), gx.adam(0.1, mu_dtype=BF16)])
def test_differentiating_is_refused(tx):
    def loss(g, w):
        return tx.step(g, tx.init(w), w)[0].sum()

    w = torch.ones(2, dtype=BF16)
    for derive in torch.func.grad(loss), torch.func.jacfwd(loss), loss:
        with pytest.raises(ValueError, match="cannot be differentiated"):
            derive(w.clone().requires_grad_(derive is loss), w)


@pytest.mark.parametrize(
    ("tx", "slot"),
    [
        (gx.adamw(0.1, mu_dtype=BF16), "mu"),
        (gx.lion(0.1, mu_dtype=BF16), "mu"),
        (gx.muon(0.1, mu_dtype=BF16), "mu"),
        (gx.sgd(0.1, 0.9, accumulator_dtype=BF16), "trace"),
        (gx.adafactor(0.1, momentum=0.9, dtype_momentum=BF16), "ema"),
        (gx.MultiSteps(gx.sgd(0.1), 3, accumulator_dtype=BF16), "acc_grads"),
    ],
)
def test_optaxs_dtype_arguments(tx, slot, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    saved = gx.state_dict(train(tx)[1])
    assert {key.split("/")[1] for key, x in saved.items() if x.dtype == BF16} == {slot}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", [n for n, tx in CATALOGUE.items() if any(s.has_moments for s in tx._stages)]
)
def test_every_transform_can_be_narrow(name):
    def updates(tx):
        params, found = {k: torch.ones(8, 64) for k in "wbh"}, []
        state, draw = tx.init(params), torch.Generator().manual_seed(0)
        for _ in range(6):
            grads = {k: 1 + torch.rand(8, 64, generator=draw) for k in params}
            update, state = tx.update(grads, state, params, value=1.0)
            found += update.values()
        return torch.stack(found), state

    (wide, before), (narrow, after) = map(
        updates, (CATALOGUE[name], gx.store_moments(CATALOGUE[name], 8))
    )
    assert before._plan.names == after._plan.names
    assert (narrow - wide).norm() <= 0.2 * wide.norm()


def test_a_users_rule_and_a_start_that_is_not_zero():
    tx = gx.store_moments(gx.elementwise(lambda g, m: (m, m + g), {"m": 0.5}), 8)
    state = tx.init(w := torch.zeros(N))
    assert nbytes(state) < 1.1 * N and (tx.update(w, state)[0] == 0.5).all()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gx.store_moments(gx.adam(0.1), 4), "bits must be 16 or 8"),
        (lambda: gx.store_moments(gx.adam, 8), "call it first"),
        (lambda: gx.master_weights(4), "extra_bits must be 16, 8, 0 or None"),
        (lambda: gx.master_weights(8).init({"w": torch.ones(1).half()}), "'w' is torch.float16"),
        (lambda: adamw(8, None).init({"z": torch.ones(1) * 1j}), "'z' is complex"),
        (lambda: gx.adam(0.1, mu_dtype=torch.float16), "mu_dtype=torch.float16"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
