"""The norm and clipping, on inputs that other libraries got wrong."""

import math
from importlib import import_module

import pytest
import torch

import gradtx as gx
from tests.checks import HALVES, assert_close, assert_same_bits, feed, t

pytestmark = pytest.mark.usefixtures("backend")


def clipped(grads, max_norm, **options):
    (updates,), state = feed(
        gx.chain(gx.check_finite(), gx.clip_by_global_norm(max_norm, **options)), [grads]
    )
    return updates, gx.report(state)


def test_float16_squares_do_not_overflow():
    updates, report = clipped(t(300, 400, dtype=torch.float16), 1)
    assert report.grad_norm == 500
    assert updates.dtype == torch.float32
    assert_close(updates, t(0.6, 0.8))


@pytest.mark.parametrize(
    ("dtype", "unit", "limit"),
    [
        (torch.float32, 2.0**64, 1),
        (torch.bfloat16, 2.0**64, 1),
        (torch.float32, 2.0**125, 1e-6),
        (torch.float64, 2.0**1000, 1),
        (torch.float32, 2.0**-100, 2.0**-110),
    ],
)
def test_a_huge_or_tiny_gradient_is_finite(dtype, unit, limit):
    updates, report = clipped(t(3 * unit, 4 * unit, dtype=dtype), limit)
    assert report.applied
    assert report.grad_norm == pytest.approx(5 * unit, rel=1e-6, abs=0)
    assert_close(updates, t(0.6 * limit, 0.8 * limit, dtype=dtype))


@pytest.mark.sweep
def test_a_long_sum_does_not_drift(backend):
    # The interpreter takes minutes over 1e8 elements; the slow test below has them.
    n = 10**6 if backend == "triton" else 10**8
    assert gx.global_norm(torch.full((n,), 1e-3)).item() == pytest.approx(1e-3 * n**0.5, rel=1e-6)


@pytest.mark.slow
def test_1e8_elements():
    assert gx.global_norm(torch.full((10**8,), 1e-3)).item() == pytest.approx(10, rel=1e-6)


@pytest.mark.slow
def test_offsets_past_32_bits(backend, monkeypatch):
    if backend == "triton" and not torch.cuda.is_available():
        # Longer tiles let the interpreter finish. The offsets are the same.
        module = import_module("gradtx_kernels.triton_backend.elementwise")
        monkeypatch.setattr(module, "LARGEST_BLOCK", 1 << 22)
        monkeypatch.setattr(module, "_tile", lambda kernel: 1 << 20)
        monkeypatch.setattr(module, "_printed", module._printed.__wrapped__)  # Past the cache.
    values = torch.zeros(2**31 + 1, dtype=torch.bfloat16)
    values[0], values[-1] = 3, 4
    assert gx.global_norm(values).item() == 5


@pytest.mark.parametrize("dtype", HALVES)
def test_the_norm_of_half_gradients_is_float64s(dtype):
    grads = [(30 * torch.randn(n)).to(dtype) for n in (5000, 33, 70000)]
    report = clipped(grads, 1)[1]
    assert report.grad_norm == pytest.approx(torch.cat(grads).double().norm().item(), rel=1e-6)
    assert report.leaf_norms["1"] == pytest.approx(grads[1].double().norm().item(), rel=1e-6)


@pytest.mark.parametrize(("ord", "norm"), [(math.inf, 4), (1, 7), (2, 5), (3, 91 ** (1 / 3))])
def test_orders(ord, norm):
    grads = {"a": t(3), "b": t(-4, dtype=torch.float16)}
    updates, report = clipped(grads, 1, ord=ord)
    assert report.grad_norm == pytest.approx(norm, rel=1e-6)
    assert gx.global_norm(grads, ord).item() == pytest.approx(norm, rel=1e-6)
    assert_close(updates["a"], t(3 / norm))


def test_the_edges_of_clipping():
    assert_same_bits(clipped(t(0, 0), 0)[0], t(0, 0))
    assert_same_bits(clipped(t(3, 4), 0)[0], t(0, 0))
    for limit in (5, math.inf):
        assert_same_bits(clipped(t(3, 4), limit)[0], t(3, 4))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_duplicates_add_before_squaring():
    grad = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, 4.0], (2,), check_invariants=True)
    assert gx.global_norm([grad]).item() == 5
    (update,), state = feed(gx.clip_by_global_norm(1.0), [grad], torch.ones(2))
    assert gx.report(state).grad_norm == 5
    assert_close(update, t(0.6, 0.8))


def test_complex_leaves():
    grads = {"z": torch.tensor([3 + 4j]).conj(), "x": t(12)}
    updates, report = clipped(grads, 1)
    assert report.grad_norm == gx.global_norm(grads).item() == 13
    assert gx.global_norm(grads, 1).item() == 17
    assert updates["x"].dtype == torch.float32
    assert_close(updates, {"z": torch.tensor([3 - 4j]) / 13, "x": t(12 / 13)})
    assert clipped(grads | {"z": torch.tensor([complex(1, math.nan)])}, 1)[1].reason == "nonfinite"


def test_a_frozen_leaf_counts_in_nothing():
    tx, grads = (
        gx.chain(gx.check_finite(), gx.clip_by_global_norm(5.0)),
        {"w": t(3, 4), "f": t(math.nan)},
    )
    updates, state = tx.update(grads, tx.init({"w": t(0, 0), "f": t(0)}, frozen="f"))
    assert (gx.report(state).grad_norm, gx.report(state).applied) == (5, True)
    assert_close(updates, {"w": t(3, 4), "f": t(0)})


def test_every_position_counts_in_global_norm():
    same = t(1, 1)
    assert gx.global_norm({"a": same, "b": [same, None], "n": torch.tensor([0, 0])}).item() == 2
    assert gx.global_norm({}).item() == gx.global_norm(torch.ones(0)).item() == 0
    with pytest.raises(TypeError, match="'a' is a float"):
        gx.global_norm({"a": 1.0})


def test_a_masked_clip_measures_its_subset_and_is_not_reported():
    tx = gx.chain(
        gx.check_finite(), gx.masked(gx.clip_by_global_norm(1.0), "a"), gx.clip_by_global_norm(1.0)
    )
    (updates,), state = feed(tx, [{"a": t(5), "b": t(12)}])
    assert gx.report(state).grad_norm == 13
    assert_close(updates, {"a": t(1 / 145**0.5), "b": t(12 / 145**0.5)})
