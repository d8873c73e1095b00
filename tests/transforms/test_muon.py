"""Muon's options and torch's layout, against optax and against torch.optim.Muon."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx import MuonDimensionNumbers as Numbers
from gradtx.optimizers import newton_schulz
from tests.checks import assert_close, feed

# In torch's layout.
SHAPES = {"tall": (6, 3), "wide": (3, 6), "square": (4, 4), "conv": (5, 2, 3, 2), "bias": (5,)}


@pytest.fixture(autouse=True)
def _on_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def drawn(shapes, steps):
    return [
        {k: torch.randn(s, dtype=torch.float64) for k, s in shapes.items()} for _ in range(steps)
    ]


def as_in_optax(tree):
    """Outputs last, and a kernel as (height, width, in, out)."""
    return {k: x.permute(*range(2, x.ndim), 1, 0) if x.ndim > 1 else x for k, x in tree.items()}


def optax_updates(make, params, gradients):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    jax.config.update("jax_enable_x64", True)
    params, gradients = jax.tree.map(lambda x: jax.numpy.asarray(x.numpy()), (params, gradients))
    tx, found = make(optax), []
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        found.append(jax.tree.map(lambda x: torch.tensor(np.array(x)), updates))
    return found


def sweep(*values):
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


@pytest.mark.parametrize(
    "options",
    [
        {"preconditioning": "aol", "ns_coeffs": "dion"},
        *sweep(
            {},
            {"preconditioning": "spectral", "ns_coeffs": "standard", "consistent_rms": 0.3},
            {"preconditioning": "schatten", "ns_coeffs": [(2, -1.5, 0.5)] * 2, "adaptive": True},
        ),
    ],
    ids=str,
)
def test_torchs_layout_is_optax_on_transposed_weights(options):
    def theirs(optax):
        numbers = optax.contrib.MuonDimensionNumbers
        given = dict.fromkeys(SHAPES, numbers()) | {"conv": numbers((0, 1, 2), 3), "bias": None}
        return optax.contrib.muon(0.1, muon_weight_dimension_numbers=given, **options)

    params, *gradients = drawn(SHAPES, 4)
    gradients[0] = {k: 1e-6 * x for k, x in gradients[0].items()}  # Below the floor of two.
    found = feed(gx.muon(0.1, layout="torch", **options), gradients, params)[0]
    expected = optax_updates(theirs, as_in_optax(params), list(map(as_in_optax, gradients)))
    assert_close(list(map(as_in_optax, found)), expected, 1e-9, 1e-12)


def test_dimension_numbers_against_optax():
    def make(muon, numbers):
        given = {"experts": numbers(2, 1), "heads": numbers(0, (-1, 2)), "table": None}
        return muon(0.1, adaptive=True, muon_weight_dimension_numbers=lambda params: given)

    params, *gradients = drawn({"experts": (3, 5, 4), "heads": (4, 2, 2, 3), "table": (7, 4)}, 3)
    expected = optax_updates(
        lambda o: make(o.contrib.muon, o.contrib.MuonDimensionNumbers), params, gradients
    )
    assert_close(feed(make(gx.muon, Numbers), gradients, params)[0], expected, 1e-9)


def test_adaptive_grad_clip_is_optax_on_transposed_weights():
    params, grads = drawn(SHAPES, 2)
    found = feed(gx.adaptive_grad_clip(0.9, layout="torch"), [grads], params)[0][0]
    (expected,) = optax_updates(
        lambda o: o.adaptive_grad_clip(0.9), as_in_optax(params), [as_in_optax(grads)]
    )
    assert_close(as_in_optax(found), expected, 1e-12)
    params, grads = drawn({"conv1d": (4, 3, 2)}, 2)
    found = feed(gx.adaptive_grad_clip(0.01, layout="torch"), [grads], params)[0][0]["conv1d"]
    assert_close(found.norm(dim=(1, 2)), 0.01 * params["conv1d"].norm(dim=(1, 2)), 1e-12)


@pytest.mark.parametrize("nesterov", [False, True])
def test_steps_match_torchs(nesterov):
    model = nn.Sequential(nn.Linear(8, 32, False), nn.Linear(32, 8, False))
    twin, options = copy.deepcopy(model), {"weight_decay": 0.1, "nesterov": nesterov}
    ours = gx.Optimizer(model, gx.muon(0.02, layout="torch", **options))
    theirs = torch.optim.Muon(twin.parameters(), 0.02, **options)
    start = copy.deepcopy(gx.params(model))
    for _ in range(10):
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            p.grad = q.grad = torch.randn_like(p)
        ours.step()
        theirs.step()
        apart, moved = (gx.tree.sub(gx.params(twin), x) for x in (gx.params(model), start))
        # bfloat16 has 1 to 2 per cent. With Nesterov, optax's bias correction adds more at first.
        assert gx.tree.norm(apart) < (0.08 if nesterov else 0.03) * gx.tree.norm(moved)


def test_stacked_experts_are_matrices_of_their_own():
    (grads,) = drawn({"moe.experts": (3, 6, 2), "moe.gate": (3, 2), "bias": (2,)}, 1)
    tx = gx.muon(0.1, layout="torch", muon_weight_dimension_numbers={"*.experts": Numbers(2, 1)})
    apart = grads | {"moe.experts": list(grads["moe.experts"])}
    (expected,) = feed(gx.muon(0.1, layout="torch"), [apart])[0]
    expected["moe.experts"] = torch.stack(expected["moe.experts"])
    assert_close(feed(tx, [grads])[0][0], expected, 1e-12)


def language_model():
    parts = {"table": nn.Embedding(9, 4), "body": nn.Linear(4, 8), "head": nn.Linear(8, 9)}
    return nn.ModuleDict(parts)


@pytest.mark.parametrize(
    "matrices", ["body.*", ["body.weight"], lambda params: {k: "body" in k for k in params}]
)
def test_matrices_selects(matrices):
    params = gx.params(language_model())
    state = gx.muon(0.1, layout="torch", matrices=matrices).init(params)
    muon, adam = (mu for _, mu in gx.tree.get_all_with_path(state, "mu"))
    assert [k for k in params if muon[k] is not None] == ["body.weight"]
    assert [k for k in params if adam[k] is None] == ["body.weight"]


INITS = {
    "params": lambda tx, model: tx.init(gx.params(model)),
    "a list": lambda tx, model: tx.init(list(model.parameters())),
    "Optimizer": lambda tx, model: gx.Optimizer(model, tx),
    "Optimizer without names": lambda tx, model: gx.Optimizer(model.parameters(), tx),
}


@pytest.mark.parametrize("how", INITS)
@pytest.mark.parametrize("factory", [gx.muon, gx.adaptive_grad_clip])
def test_no_layout_warns_once_on_a_modules_weights(factory, how):
    model, tx, init = language_model(), gx.chain(gx.check_finite(), factory(0.1)), INITS[how]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        init(tx, model), init(tx, model)
    (message,) = (str(warning.message) for warning in caught)
    assert "(out, in)" in message and 'layout="torch"' in message
    assert "embedding 'table.weight'," in message or "embedding '0'," in message
    for layout in ("torch", "optax"):
        init(factory(0.1, layout=layout), model)


def test_what_needs_no_warning_or_names_no_embedding():
    params = gx.params(language_model())
    gx.muon(0.1).init({"kernel": torch.ones(2, 3), "norm.weight": torch.ones(3)})
    gx.muon(0.1, muon_weight_dimension_numbers={"*.weight": Numbers(1, 0)}).init(params)
    gx.adaptive_grad_clip(0.1, axis=-1).init(params)
    with pytest.warns(UserWarning, match="keep this reading$"):
        gx.muon(0.1, matrices="body.*").init(params)


@pytest.mark.parametrize("preconditioning", newton_schulz.PRECONDITIONINGS)
def test_zero_huge_empty_and_nan_matrices(preconditioning):
    x = torch.randn(3, 5)
    grads = {"x": x, "huge": x * 1e30, "zero": x * 0, "nan": x * torch.nan, "empty": x[:0]}
    (found,), _ = feed(gx.scale_by_muon(preconditioning=preconditioning), [grads])
    assert_close(found["huge"], found["x"], 0, 1e-4)
    assert not found["zero"].any() and found["nan"].isnan().all() and found["x"].isfinite().all()


@pytest.mark.parametrize("shape", [(5, 7), (7, 5), *sweep((513, 515))])
def test_a_complex_matrix_gets_the_polynomial_of_its_singular_values(shape):
    x = torch.randn(shape, dtype=torch.complex128)
    u, s, v = torch.linalg.svd(x / x.norm(), full_matrices=False)
    (found,), _ = feed(gx.scale_by_muon((3, -4, 2), 1, eps=0.0), [x])
    assert_close(found, u * (3 * s - 4 * s**3 + 2 * s**5) @ v, 0, 1e-12)


def test_matrices_of_one_shape_are_one_batch(monkeypatch):
    batches, real = [], newton_schulz.newton_schulz
    monkeypatch.setattr(
        newton_schulz, "newton_schulz", lambda x, *rest: batches.append(x.shape) or real(x, *rest)
    )
    (grads,) = drawn({"a": (3, 6), "b": (3, 6), "c": (4, 4), "d": (3, 6)}, 1)
    eps = {"a": 0.0, "b": 1.0, "c": 2.0, "d": 3.0}
    (found,), _ = feed(gx.scale_by_muon(eps=eps), [grads])
    assert sorted(batches) == [(1, 4, 4), (3, 3, 6)]
    alone = {k: feed(gx.scale_by_muon(eps=eps[k]), [x])[0][0] for k, x in grads.items()}
    assert_close(found, alone, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "jax"}, '"torch" or "optax"'),
        ({"ns_coeffs": "dion", "ns_steps": 3}, "five rows"),
        ({"matrices": "conv"}, 'not a matrix; pass layout="torch"'),
        ({"matrices": "nothing"}, "matches no leaf"),
        ({"muon_weight_dimension_numbers": Numbers()}, "'bias': its shape"),
        ({"muon_weight_dimension_numbers": {"conv": Numbers(1, -3)}}, "once each"),
        ({"muon_weight_dimension_numbers": {"conv": Numbers(0, 4)}}, "axes that it has"),
        ({"muon_weight_dimension_numbers": {"conv": (0, 1)}}, "must be MuonDimensionNumbers"),
        ({"muon_weight_dimension_numbers": {"cnv": Numbers()}}, "'cnv'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gx.muon(0.1, **options).init(drawn(SHAPES, 1)[0])
