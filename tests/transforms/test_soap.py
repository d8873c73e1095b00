"""SOAP against its formula and a published implementation, and under rounding."""

import pytest
import torch

import gradtx as gx
from gradtx.optimizers.triangles import towards_gram, triangle_size, unfolded
from tests.checks import assert_close, feed


@pytest.fixture(autouse=True)
def _on_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def well_conditioned(steps, n=6):
    turns = torch.linalg.qr(torch.randn(2, steps, n, n, dtype=torch.float64)).Q
    return list(turns[0] * torch.linspace(1, 3, n, dtype=torch.float64) @ turns[1])


def by_formula(gradients, frequency, sides, b=0.95, eps=1e-8, floor=0.0):
    """With the momentum in the weight's own basis."""
    m = v = torch.zeros_like(gradients[0])
    sums, bases = [0, 0], [torch.eye(n, dtype=m.dtype) for n in m.shape]
    for step, g in enumerate(gradients):
        p, q = bases
        if step:
            m, v = b * m + (1 - b) * g, b * v + (1 - b) * (p.T @ g @ q) ** 2
        size = (1 - b**step) ** -0.5 if step else 0
        yield -size * p @ (p.T @ m @ q / (v.maximum(floor * v.mean()).sqrt() + eps)) @ q.T
        for i in sides:
            sums[i] = b * sums[i] + (1 - b) * (g.T @ g if i else g @ g.T)
            if not step:
                bases[i] = torch.linalg.eigh(sums[i]).eigenvectors.flip(1)
            elif step % frequency == 0:
                order = (bases[i].T @ sums[i] @ bases[i]).diag().argsort(descending=True)
                bases[i] = torch.linalg.qr(sums[i] @ bases[i][:, order]).Q
                v = v.index_select(i, order)


def test_it_is_its_formula():
    gradients = well_conditioned(12)
    found = feed(gx.soap(1.0, precondition_frequency=3), gradients)[0]
    assert_close(found, list(by_formula(gradients, 3, [0, 1])), 1e-8, 1e-10)


def test_a_long_side_is_not_rotated_and_a_vector_gets_adam():
    gradients = [{"w": torch.randn(4, 30).double(), "b": torch.randn(4).double()} for _ in range(8)]
    found = feed(gx.soap(1.0, precondition_frequency=3, max_precond_dim=29), gradients)[0]
    matrices, vectors = ([g[key] for g in gradients] for key in "wb")
    assert_close([u["w"] for u in found], list(by_formula(matrices, 3, [0])), 1e-8, 1e-10)
    assert_close([u["b"] for u in found], feed(gx.adam(1.0, 0.95, 0.95), vectors)[0], 1e-12)


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_published_implementation():
    peer = pytest.importorskip("pytorch_optimizer")
    gradients, param = well_conditioned(25), torch.zeros(6, 6, dtype=torch.float64).requires_grad_()
    theirs = peer.SOAP([param], 0.1, weight_decay=0)
    for g in gradients:
        param.grad = g.clone()
        theirs.step()
    # Its QR decomposition is in float32.
    assert_close(sum(feed(gx.soap(0.1), gradients)[0]), param.detach(), 0, 1e-5)


@pytest.mark.parametrize(
    ("shape", "rank", "dtype"),
    [
        ((8, 32), 8, torch.float32),
        ((8, 32), 8, torch.float64),
        ((32, 8), 8, torch.float32),
        ((16, 16), 2, torch.float32),
        ((4, 200), 4, torch.float64),
    ],
)
def test_rounding_does_not_choose_the_basis(shape, rank, dtype):
    rows = torch.randn(shape[0], rank, dtype=dtype)
    gradients = [rows @ torch.randn(rank, shape[1], dtype=dtype) for _ in range(35)]
    noisy = [g * (1 + 1e-7 * torch.randn_like(g)) for g in gradients]
    a, b = (sum(feed(gx.soap(1.0), x)[0]) for x in (gradients, noisy))
    assert (a - b).norm() < 1e-3 * a.norm()


def test_rounding_is_small_for_nearly_every_draw():
    rows = torch.randn(100, 8, 8)
    gradients = [rows @ torch.randn(100, 8, 32) for _ in range(35)]
    noisy = [g * (1 + 1e-7 * torch.randn_like(g)) for g in gradients]
    a, b = (
        sum(map(torch.stack, feed(gx.soap(1.0), [list(g) for g in x])[0]))
        for x in (gradients, noisy)
    )
    errors = (a - b).norm(dim=(1, 2)) / a.norm(dim=(1, 2))
    assert errors.quantile(0.95) < 2e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("n", [1, 5, 257, 1100])
def test_a_triangle_holds_the_whole_average(n, dtype):
    a, b = torch.randn(2, 2, n, 3, dtype=dtype)
    triangles = torch.zeros(2, triangle_size(n), dtype=dtype)
    rate = torch.tensor([0.25, 0.5], dtype=dtype).view(2, 1, 1)
    triangles = towards_gram(towards_gram(triangles, a, rate), b, rate)
    expected = rate * (1 - rate) * a @ a.mH + rate * b @ b.mH
    assert_close(unfolded(triangles, n), expected, 0, 1e-13)
    assert n < 1000 or triangle_size(n) < 0.6 * n * n


def test_a_batch_of_large_matrices_is_its_formula():
    gradients = list(zip(well_conditioned(5, 260), well_conditioned(5, 260), strict=True))
    found = feed(gx.soap(1.0, precondition_frequency=2), gradients)[0]
    for i in range(2):
        wanted = by_formula([g[i] for g in gradients], 2, [0, 1], floor=1e-8)
        assert_close([u[i] for u in found], list(wanted), 0, 1e-6)
