"""Half-precision weights take, in the mean, the steps that float32 weights take."""

import math

import pytest
import torch
from torch.func import grad, jvp, vmap

import gradtx as gx
from tests.checks import HALVES, assert_close, assert_same_bits, t
from tests.transforms.catalogue import CATALOGUE, case
from tests.transforms.test_contract import told

every_half = pytest.mark.parametrize("dtype", HALVES)


def by_step(tx, w, g, steps):
    state = tx.init(w)
    for _ in range(steps):
        w, state = tx.step(torch.full_like(w, g), state, w, donate=True)
    return w


def by_grad_step(tx, w, g, steps):
    state = (tx := gx.chain(gx.accumulate(1), tx)).init(w)
    for _ in range(steps):
        w, state, _ = tx.grad_step(lambda w: (g * w.float()).sum(), state, w)
    return w


def by_optimizer(tx, w, g, steps):
    optimizer, w.grad = gx.Optimizer([w.requires_grad_()], tx), torch.full_like(w, g).detach()
    for _ in range(steps):
        optimizer.step()
    return w.detach()


@every_half
@pytest.mark.parametrize("way", [by_step, by_grad_step, by_optimizer])
def test_small_steps_add_up(way, dtype):
    moved = way(gx.adam(1e-4), torch.ones(4096, dtype=dtype), 1, 1000)
    assert moved.float().mean().item() == pytest.approx(0.9, abs=2e-3)


def test_weights_decay():
    moved = by_optimizer(gx.adamw(1e-3, weight_decay=0.1), torch.ones(4096).bfloat16(), 0, 1000)
    assert moved.float().mean().item() == pytest.approx(0.9999**1000, abs=2e-3)


def test_prodigy_finds_its_rate():
    tx, w = gx.contrib.prodigy(), torch.ones(4096, dtype=torch.bfloat16)
    state = tx.init(w)
    for _ in range(300):
        w, state = tx.step(w - 5, state, w)
    assert w.float().mean().item() == pytest.approx(5, abs=0.05)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@every_half
def test_a_weight_without_a_step_keeps_its_value(backend, dtype):
    w, tx = every_value(dtype)[:: 7 if backend == "triton" else 1].clone(), gx.sgd(1.0)
    assert_close(tx.step(torch.zeros_like(w), tx.init(w), w)[0], w, rtol=0)


@every_half
@pytest.mark.parametrize("start", [0.0, 2.0**-20, -3 * 2.0**-16, -(2.0**-14), 1.0, -2.0, 3.0, 6e4])
@pytest.mark.parametrize("share", [-0.3, 0.1])
def test_it_lands_on_a_neighbour_with_the_right_odds(dtype, start, share):
    w, tx = torch.full((1 << 16,), start, dtype=dtype), gx.identity()
    other = torch.nextafter(w[0], torch.tensor(math.copysign(math.inf, share), dtype=dtype))
    if abs(gap := (other.double() - w[0].double()).item()) < 1e-30:
        other = torch.tensor(abs(share))  # bfloat16 has float32's range, and so no steps here.
        assert_close(tx.step(w.float() + abs(share), tx.init(w), w)[0].float().mean(), other, 2e-3)
        return
    moved = tx.step(torch.full(w.shape, abs(share) * gap), tx.init(w), w)[0]
    assert ((moved == w) | (moved == other)).all()
    assert (moved == other).double().mean().item() == pytest.approx(abs(share), abs=0.01)


@every_half
def test_back_ends_draw_the_same_bits(backend, dtype, monkeypatch):
    w, g = torch.randn(7, 45).to(dtype).T, torch.randn(45, 7) * 2**-9
    g[0, :3] = t(math.nan, math.inf, -math.inf)
    found = gx.sgd(1.0).step(g, gx.sgd(1.0).init(w), w)[0]
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    assert_close(found, gx.sgd(1.0).step(g, gx.sgd(1.0).init(w), w)[0], rtol=0)
    assert_close(found[0, :3], t(math.nan, -math.inf, math.inf))


@every_half
def test_derivatives_pass_through_the_rounding(dtype):
    w, g = torch.ones(64, dtype=dtype), torch.full((64,), 2.0)

    def total(rate):
        return gx.sgd(rate).step(g, gx.sgd(rate).init(w), w)[0].float().sum()

    rate = torch.tensor(1e-4)
    assert grad(total)(rate) == -128
    assert jvp(total, (rate,), (torch.ones(()),))[1] == -128
    assert torch.autograd.grad(total(rate.requires_grad_()), rate)[0] == -128


@every_half
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_vmapped_step_is_each_members(dtype, compiled, fresh_compiler):
    tx, w, g = gx.sgd(2**-10), torch.randn(2, 256).to(dtype), torch.randn(2, 256).to(dtype)
    step = torch.compile(vmap(tx.step), fullgraph=True) if compiled else vmap(tx.step)
    found = step(g, vmap(tx.init)(w), w)[0]
    assert_same_bits(list(found), [tx.step(g[i], tx.init(w[i]), w[i])[0] for i in range(2)])


def test_apply_updates_is_a_plain_addition_unless_the_chain_rounds_for_it():
    w, means = torch.ones(4096, dtype=torch.bfloat16), []
    for tx in gx.sgd(1e-3), gx.chain(gx.sgd(1e-3), gx.master_weights(0)):
        means.append(gx.apply_updates(w, tx.update(w, tx.init(w), w)[0]).float().mean().item())
    assert means == [1, pytest.approx(0.999, abs=1e-4)]


@every_half
def test_lookaheads_slow_weights_move(dtype):
    def slow(dtype):
        tx = gx.lookahead(gx.sgd(1e-4), 2, 0.25)
        state = tx.init(params := gx.LookaheadParams.init_synced(torch.ones(4096, dtype=dtype)))
        for _ in range(200):
            params, state = tx.step(torch.ones(4096), state, params)
        return 1 - params.slow.double().mean().item()

    assert slow(dtype) == pytest.approx(slow(torch.float32), rel=0.05)


def test_a_line_search_lands_on_the_point_that_it_evaluated():
    def loss(w):
        return (w.float() - torch.linspace(1, 2, 50)).pow(4).sum()

    tx, w = gx.lbfgs(), torch.zeros(50, dtype=torch.bfloat16)
    state = tx.init(w)
    for _ in range(4):
        w, state, _ = tx.grad_step(loss, state, w)
        assert gx.value_and_grad_from_state(loss)(w, state=state)[0] == loss(w)


def mean_move(tx, dtype, size):
    """Of weights that are `size` times as large as their gradients."""
    draw = torch.Generator().manual_seed(0)
    shapes = {"w": (64, 64), "b": (), "h": (4096,)}
    start = {k: (size * (1 + torch.rand(s, generator=draw))).bfloat16() for k, s in shapes.items()}
    params = {k: x.to(dtype if x.ndim else torch.float32) for k, x in start.items()}
    state = tx.init(params)
    signs = {k: torch.randn(s, generator=draw).sign() for k, s in shapes.items()}
    for i in range(12):
        grads = {k: x * (1 + torch.rand(x.shape, generator=draw)) for k, x in signs.items()}
        params, state = told(tx.step, tx, 2.0 + i % 3)(grads, state, params)
    saved = gx.state_dict(state)  # Where there are master weights, those are what moves.
    params = {k: saved.get(f"master_weights/params/{k}", x) for k, x in params.items()}
    moves = torch.cat([((params[k].double() - start[k]) * signs[k]).view(-1) for k in "wh"])
    return moves.mean().item(), moves.std().item()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [case(name) for name in CATALOGUE])
def test_every_transform_moves_them_as_float32_ones(name, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx = CATALOGUE[name]
    # So large that each step of float32 weights is far below a bfloat16's last place.
    size = 100 * abs(mean_move(tx, torch.float32, 1.0)[0]) + 1
    (wide, _), (narrow, spread) = (mean_move(tx, x, size) for x in (torch.float32, torch.bfloat16))
    assert narrow == pytest.approx(wide, rel=0.02, abs=5 * spread / 8192**0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_target_that_could_not_move_is_refused(dtype):
    aim, target = torch.full((2,), 1.5, dtype=dtype), torch.ones(2, dtype=dtype)
    for share in 0.005, torch.tensor(0.005):
        with pytest.raises(ValueError, match="keep it in float32"):
            gx.incremental_update(aim, target, share)
    assert gx.incremental_update(aim, target, torch.tensor(0.5)).tolist() == [1.25, 1.25]
    follow = lambda share: gx.incremental_update(aim, target, share)  # noqa: E731
    for traced in torch.func.vmap(follow), torch.compile(torch.func.vmap(follow), backend="eager"):
        with pytest.raises(ValueError, match="a traced step_size"):
            traced(torch.tensor([0.005]))
    target = gx.tree.cast(target, torch.float32)
    for _ in range(500):
        target = gx.incremental_update(aim, target, 0.005)
    assert target.tolist() == pytest.approx([1.5 - 0.5 * 0.995**500] * 2, rel=1e-4)
