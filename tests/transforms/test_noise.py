"""The counter-based generator, through `add_noise`."""

import hashlib
import math

import numpy as np
import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, feed

N = 1 << 17


def noise(like, key=0, steps=1):
    return feed(gx.add_noise(1.0, 0.0, key), [like] * steps)[0]


def expected(key, path, count, n):
    """JAX's generator, and Box and Muller's formula in float64."""
    threefry = pytest.importorskip("jax.extend.random").threefry_2x32
    digest = hashlib.sha256(repr((key, "add_noise", path)).encode()).digest()
    counter = np.concatenate([np.arange(n), np.full(n, count)]).astype(np.uint32)
    x, y = np.array(threefry(np.frombuffer(digest[:8], "<u4"), counter)).reshape(2, n)
    uniform = ((x >> 1).astype(np.float32) + np.float32(0.5)).astype(np.float64) / 2**31
    angle = (y.view(np.int32) + 0.5) * math.pi / 2**32
    return torch.from_numpy(np.sqrt(-2 * np.log(uniform)) * np.sin(angle))


def test_every_back_end_draws_threefry_in_any_memory_order(backend):
    long = 9_001 if backend == "triton" else 70_001  # More than one block.
    tree = {"a": torch.zeros(long), "b": torch.zeros(()), "none": torch.zeros(0, 3)}
    tree["c"] = torch.zeros(3, 5, 2, 7).contiguous(memory_format=torch.channels_last)
    tree["t"] = torch.zeros(9, 70).T
    for count, drawn in enumerate(noise(tree, key=-7, steps=2), 1):
        for path in "abct":
            want = expected(-7, path, count, tree[path].numel())
            assert_close(drawn[path].reshape(-1), want, rtol=2e-6, atol=2e-7)


def test_it_is_standard_normal(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    x = noise(torch.zeros(N))[0].double().sort().values
    gap = (torch.special.ndtr(x) - (torch.arange(N) + 0.5) / N).abs().max()
    assert gap < 1.95 / N**0.5  # Kolmogorov and Smirnov's test, at 0.1%.
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((x**power).mean() - mean) < 4 * (variance / N) ** 0.5
    assert x[0] < -3.5 and x[-1] > 3.5


def test_leaves_steps_keys_stages_and_neighbours_are_independent(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tree = {"a": torch.zeros(N // 8), "b": torch.zeros(N // 8)}
    rows = [x for key in (0, 1, 2**40) for step in noise(tree, key, 2) for x in step.values()]
    twice = gx.chain(gx.add_noise(1.0, 0.0, 0), gx.add_noise(1.0, 0.0, 0))
    rows += [feed(twice, [tree])[0][0]["a"] - rows[0], rows[0].roll(1), rows[0].roll(32)]
    for values in (torch.stack(rows), torch.stack(rows).square()):
        assert (values.corrcoef() - torch.eye(len(rows))).abs().max() < 4.5 / (N // 8) ** 0.5


def test_a_leaf_keeps_its_noise_beside_other_leaves_and_in_other_dtypes(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    alone = noise({"w": torch.zeros(50)})[0]["w"]
    assert_same_bits(noise({"a": torch.zeros(3), "w": torch.zeros(50)})[0]["w"], alone)
    assert_close(noise({"w": torch.zeros(50).double()})[0]["w"], alone, rtol=1e-5, atol=1e-6)


def test_the_variance_decays_and_the_pass_is_fused(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    tx, g = gx.noisy_sgd(0.5, eta=0.3, gamma=0.7, key=4), torch.randn(99)
    updates, state = feed(tx, [g] * 3)
    for count, (update, z) in enumerate(zip(updates, noise(g * 0, 4, 3), strict=True), 1):
        assert_close(update, -0.5 * (g + (0.3 / count**0.7) ** 0.5 * z), atol=1e-6)
    assert "1 pass, 12 bytes" in str(gx.explain(state))


@pytest.mark.sweep
def test_a_norm_sees_the_noise_that_is_applied(backend):
    tx = gx.chain(gx.set_to_zero(), gx.add_noise(1.0, 0.0), gx.clip_by_global_norm(2.0))
    assert_close(feed(tx, [torch.zeros(700)])[0][0].double().norm().item(), 2.0, rtol=1e-5)


@pytest.mark.slow
def test_inductor_draws_the_same_under_vmap(fresh_compiler):
    tx, w = gx.noisy_sgd(1.0), torch.zeros(2, 37)
    step, state = torch.func.vmap(tx.step), torch.func.vmap(tx.init)(w)
    assert_close(torch.compile(step, fullgraph=True)(w, state, w)[0], step(w, state, w)[0], 1e-5)


def test_bad_arguments():
    with pytest.raises(TypeError, match="key must be an int"):
        gx.add_noise(1.0, 0.0, torch.Generator())
    with pytest.raises(ValueError, match="not both"):
        gx.noisy_sgd(0.1, key=1, seed=2)
    with pytest.raises(ValueError, match=r"'z' is torch\.complex64"):
        noise({"z": torch.zeros(2, dtype=torch.complex64)})
