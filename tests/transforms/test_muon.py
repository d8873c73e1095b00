"""Muon's options and torch's layout, against optax and against torch.optim.Muon."""

import copy
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx import MuonDimensionNumbers as Numbers
from gradtx.optimizers import newton_schulz, triangles
from tests.checks import assert_close, copy_of, feed, t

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


def stepped(tx, model, how):
    """How far each parameter moves, for gradients that depend on nothing but its size."""
    before = copy_of(params := gx.params(model))
    grads = {
        k: 40 * torch.arange(x.numel()).float().square().sin().view_as(x) for k, x in params.items()
    }
    grads |= getattr(model, "grads", {})
    if how == "params":
        return feed(tx, [grads], params)[0][0]
    for name, param in model.named_parameters():
        param.grad = grads[name]
    gx.Optimizer(model if how == "module" else model.parameters(), tx).step()
    return {name: params[name] - before[name] for name in params}


WAYS = pytest.mark.parametrize("how", ["params", "module", "parameters"])
BOTH = pytest.mark.parametrize("factory", [gx.muon, gx.adaptive_grad_clip])


@WAYS
@pytest.mark.parametrize("shape", [(4, 64), (64, 4)])
def test_a_linears_step_has_the_size_of_torchs(how, shape):
    model = nn.Linear(*shape, bias=False)
    model.grads = {"weight": torch.randn_like(model.weight)}
    twin = nn.Parameter(torch.zeros_like(model.weight))
    twin.grad = model.grads["weight"].clone()
    torch.optim.Muon([twin], 0.1, weight_decay=0).step()
    assert_close(stepped(gx.muon(0.1), model, how)["weight"].norm(), twin.detach().norm(), 0.03)


def test_rows_of_a_weight_are_clipped_one_by_one_and_other_trees_stay_optaxs():
    w, g = t(3, 4, 0.6, 0.8).view(2, 2), t(30, 40, 30, 40).view(2, 2)
    params, grads = {"fc.weight": w, "kernel": w.T.clone()}, {"fc.weight": g, "kernel": g.T}
    (found,), _ = feed(gx.adaptive_grad_clip(0.1), [grads], params)
    assert_close((found["fc.weight"].norm(dim=1), found["kernel"].norm(dim=0)), (t(0.5, 0.1),) * 2)
    (old,), _ = feed(gx.adaptive_grad_clip(0.1, layout="optax"), [grads], params)
    assert_close(old["fc.weight"].norm(dim=0), 0.1 * w.norm(dim=0))


@WAYS
@BOTH
def test_a_module_is_read_as_torchs_by_default(factory, how):
    model = nn.ModuleList([nn.Conv2d(2, 9, 2), nn.Conv1d(2, 9, 2), nn.LSTM(2, 3)])
    expected = stepped(factory(0.1, layout="torch"), copy.deepcopy(model), "params")
    assert_close(stepped(factory(0.1), model, how), expected, 1e-4, 1e-6)


class Conv1D(nn.Module):
    """As transformers has it."""

    def __init__(self, linear):
        super().__init__()
        self.nf, self.bias = linear.out_features, nn.Parameter(linear.bias.detach().clone())
        self.weight = nn.Parameter(linear.weight.detach().T.contiguous())


@BOTH
def test_layers_that_hold_their_inputs_first(factory):
    linear, kernel = nn.Linear(4, 64), nn.Conv1d(2, 16, 2, bias=False)
    turned, up = Conv1D(linear), nn.ConvTranspose1d(2, 16, 2, bias=False)
    up.weight.data = kernel.weight.detach().transpose(0, 1).clone()
    with pytest.raises(ValueError, match=r'Conv1D.*layout="optax"'):
        stepped(factory(0.1), turned, "params")
    for usual, other in (linear, turned), (kernel, up):
        usual.grads = {"weight": torch.randn_like(usual.weight)}
        other.grads = {"weight": usual.grads["weight"].transpose(0, 1)}
        found = stepped(factory(0.1), other, "module")["weight"].transpose(0, 1)
        assert_close(found, stepped(factory(0.1), usual, "module")["weight"], 1e-3, 1e-6)


@BOTH
@pytest.mark.parametrize(("how", "name"), [("module", "up"), ("params", "experts")])
def test_stacked_experts_are_apart(factory, how, name):
    model, g = nn.ParameterDict({name: torch.randn(2, 8, 8)}), torch.randn(2, 8, 8)
    model.grads, tx = {name: g}, factory(0.1, layout="torch")
    expected = torch.stack(feed(tx, [list(g)], list(model[name].detach().clone()))[0][0])
    assert_close(stepped(tx, model, how)[name], expected, 1e-3, 1e-6)


def test_an_embedding_is_refused_with_the_selector_to_pass():
    model = language_model()
    with pytest.raises(ValueError, match=r"'table.weight'.*matrices=\['body.\*', 'head.\*'\]"):
        gx.Optimizer(model, gx.muon(0.1))
    saved = gx.state_dict(gx.Optimizer(model, gx.muon(0.1, matrices=["body.*", "head.*"])))
    assert "scale_by_adam/mu/table.weight" in saved
    gx.Optimizer(model, gx.partition({0: gx.adam(0.1), 1: gx.muon(0.1)}, {"table.*": 0, "*": 1}))


@pytest.mark.parametrize("preconditioning", get_args(newton_schulz.Preconditioning))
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


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "tx",
    [gx.normuon(0.1, eps=1e-2), gx.muon(0.1, preconditioning="spectral"), gx.adam(0.1)],
    ids=["normuon", "spectral", "adam"],
)
def test_derivatives_beside_a_dead_neuron_are_those_of_differences(tx, dtype):
    def update(live):
        g = {"weight": torch.cat([live, torch.zeros(1, 3, dtype=dtype)])}
        return tx.update(g, tx.init(g), g)[0]["weight"][:-1]

    assert torch.autograd.gradcheck(update, 0.01 * torch.randn(4, 3, dtype=dtype).requires_grad_())


def test_matrices_of_one_shape_are_one_batch(monkeypatch):
    calls, real = [], newton_schulz.Iteration.orthogonalized

    def counted(self, g, eps):
        calls.append(len(g))
        return real(self, g, eps)

    (grads,) = drawn({"a": (3, 6), "b": (3, 6), "c": (4, 4), "d": (3, 6)}, 1)
    eps = {"a": 0.0, "b": 1.0, "c": 2.0, "d": 3.0}
    tx = gx.scale_by_muon(eps=eps)
    state = tx.init(grads)
    monkeypatch.setattr(newton_schulz.Iteration, "orthogonalized", counted)
    found, _ = tx.update(grads, state)
    assert sorted(calls) == [1, 3]
    alone = {k: feed(gx.scale_by_muon(eps=eps[k]), [x])[0][0] for k, x in grads.items()}
    assert_close(found, alone, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "jax"}, '"torch" or "optax"'),
        ({"ns_coeffs": "dion", "ns_steps": 3}, "five rows"),
        ({"ns_coeffs": "polar_express", "ns_steps": 9}, "from 1 to 8"),
        ({"ns_dtype": "bfloat16"}, "ns_dtype must be"),
        ({"split": {"tall": 2}}, "cannot cut the 3 outputs of 'tall'"),
        ({"split": 3}, "must be a dict"),
        ({"matrices": "conv"}, 'not a matrix; pass layout="torch"'),
        ({"matrices": "nothing"}, "matches no leaf"),
        ({"muon_weight_dimension_numbers": Numbers()}, "does not fit 'bias'"),
        ({"muon_weight_dimension_numbers": {"conv": Numbers(1, -3)}}, "once each"),
        ({"muon_weight_dimension_numbers": {"conv": Numbers(0, 4)}}, "axes that it has"),
        ({"muon_weight_dimension_numbers": {"conv": (0, 1)}}, "must be MuonDimensionNumbers"),
        ({"muon_weight_dimension_numbers": {"cnv": Numbers()}}, "'cnv'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gx.muon(0.1, **options).init(drawn(SHAPES, 1)[0])


def by_singular_values(x, rows):
    u, s, v = torch.linalg.svd(x.double() / x.double().norm(), full_matrices=False)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def polar_express(steps):
    return newton_schulz.iteration("polar_express", steps, "frobenius", None).steps


@pytest.mark.parametrize(("steps", "error"), [(5, 0.1236), (6, 1.185e-3), (7, 1.1e-9), (8, 1e-14)])
def test_polar_express_has_its_published_errors(steps, error):
    s = torch.logspace(-3, 0, 100_000, dtype=torch.float64)
    for a, b, c in polar_express(steps):
        s = a * s + b * s**3 + c * s**5
    assert (s - 1).abs().max().item() == pytest.approx(error, rel=0.1, abs=1e-14)


@pytest.mark.parametrize("steps", [1, 2, 5, 8])
@pytest.mark.parametrize("shape", [(6, 7), (4, 17), (17, 4)])
def test_iterating_on_the_gram_matrix_changes_nothing(shape, steps):
    x = torch.randn(shape, dtype=torch.float64)
    (found,), _ = feed(gx.scale_by_muon("polar_express", steps, eps=0.0), [x])
    assert_close(found, by_singular_values(x, polar_express(steps)), 0, 1e-11)


@pytest.mark.parametrize("shape", [(33, 33), (9, 40), (40, 9)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float16, 2e-2)])
def test_mirroring_the_strips_of_each_product_changes_nothing(monkeypatch, dtype, error, shape):
    monkeypatch.setattr(triangles, "_THINNEST", 3)
    monkeypatch.setattr(triangles, "_WORTH_HALVING", 0)
    batch = list(torch.randn(2, *shape, dtype=torch.float64))
    (found,), _ = feed(gx.scale_by_muon(eps=0.0, ns_dtype=dtype), [batch])
    expected = [by_singular_values(x, [newton_schulz.STANDARD] * 5) for x in batch]
    assert_close(found, expected, 0, error)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("way", ["grad", "vmap", "compile"])
def test_a_product_in_strips_is_differentiated_batched_and_compiled(way, dtype):
    x = torch.randn(2, 260, 263, dtype=dtype)
    tx = gx.scale_by_muon(ns_steps=2)

    def ours(g):
        return tx.update(g, tx.init(g))[0]

    def plain(g):
        g = g / g.norm()
        for a, b, c in [newton_schulz.STANDARD] * 2:
            gram = g @ g.mH
            g = a * g + (b * gram + c * gram @ gram) @ g
        return g

    def through(f):
        if way == "grad":
            return torch.func.grad(lambda g: (f(g) * x[1]).real.sum())(x[0])
        if way == "vmap":
            return torch.func.vmap(f)(x)
        return torch.compile(f, backend="aot_eager", fullgraph=True)(x[0])

    assert_close(through(ours), through(plain), 0, 1e-9)


@pytest.mark.parametrize("shape", [(48, 48), (32, 128)])
@pytest.mark.parametrize("rank", [1, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("coeffs", [("standard", 5), ("polar_express", 5), ("polar_express", 8)])
def test_half_precision_stays_bounded(coeffs, dtype, rank, shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    x = u[:, :rank] * torch.logspace(0, -2, rank) @ v[:rank]
    (found,), _ = feed(gx.scale_by_muon(*coeffs, ns_dtype=dtype), [x])
    values = torch.linalg.svdvals(found)
    assert found.dtype == torch.float32 and values[0] < 1.5 and values[rank - 1] > 0.5


@pytest.mark.parametrize("factory", [gx.muon, gx.normuon, gx.soap])
@pytest.mark.parametrize("parts", [3, (8, 2, 2)])
def test_a_split_weight_steps_as_its_parts_do(factory, parts):
    gradients = drawn({"qkv": (12, 4), "out": (12, 4)}, 3)
    sizes = (4, 4, 4) if parts == 3 else parts
    apart = [g | {"qkv": list(g["qkv"].split(sizes))} for g in gradients]
    expected = feed(factory(0.1, layout="torch"), apart)[0]
    found = feed(factory(0.1, layout="torch", split={"qkv": parts}), gradients)[0]
    assert_close(found, [u | {"qkv": torch.cat(u["qkv"])} for u in expected], 1e-9, 1e-12)


@pytest.mark.parametrize("nesterov", [False, True])
def test_normuon_and_muon_without_bias_correction_are_their_formulas(nesterov):
    gradients = [g["w"] for g in drawn({"w": (9, 4)}, 4)]
    options = {"eps": 0.0, "nesterov": nesterov, "bias_correction": False, "layout": "torch"}
    plain = feed(gx.muon(0.1, "polar_express", **options), gradients)[0]
    normed = feed(gx.normuon(0.1, "polar_express", beta2=0.8, **options), gradients)[0]
    m, v = 0, 0
    for g, muon, normuon in zip(gradients, plain, normed, strict=True):
        m = 0.95 * m + 0.05 * g
        o = by_singular_values(0.95 * m + 0.05 * g if nesterov else m, polar_express(5))
        v = 0.8 * v + 0.2 * o.square().mean(1, keepdim=True)
        u = o / v.sqrt()
        assert_close((muon, normuon), (-0.15 * o, -0.15 * u * o.norm() / u.norm()), 1e-9, 1e-12)


class Tower(nn.Module):
    """Its head comes first, and its hidden width is the length of its table of positions."""

    def __init__(self, tied):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 11), nn.Embedding(11, 4), nn.Embedding(16, 4)
        self.embed, self.head = nn.Linear(4, 16), nn.Linear(16, 4)
        self.norm, self.token = nn.LayerNorm((2, 4)), nn.Parameter(torch.ones(1, 3, 4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        if tied:
            self.a.weight = self.b.weight


@pytest.mark.parametrize("tied", [False, True])
def test_hidden_matrices_go_by_the_modules(tied):
    model = Tower(tied)
    assert gx.hidden_matrices(model) == ["embed.weight", "head.weight"]
    assert gx.hidden_matrices(model, [model.a, model.head]) == ["embed.weight"]
    saved = gx.state_dict(gx.Optimizer(model, gx.normuon(0.1, matrices=gx.hidden_matrices(model))))
    assert sum(key.startswith("scale_by_muon/mu") for key in saved) == 2


def test_hidden_matrices_of_other_models():
    classifier = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Linear(4, 8), nn.Linear(8, 2))
    assert gx.hidden_matrices(classifier) == ["0.weight", "1.weight"]
    backbone = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 4))
    assert gx.hidden_matrices(backbone) == ["1.weight", "2.weight"]
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, tie_word_embeddings=False)
    names = gx.hidden_matrices(transformers.GPT2LMHeadModel(config))
    assert len(names) == 4 and all(".h.0." in name for name in names)


@pytest.mark.parametrize("head", ["1", nn.Linear(2, 2), [nn.Linear(2, 2)]])
def test_a_head_must_be_the_models_own(head):
    with pytest.raises(ValueError, match="own modules"):
        gx.hidden_matrices(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), head)


@pytest.mark.parametrize("factory", [gx.muon, gx.normuon, gx.soap, gx.adafactor, gx.sm3])
@pytest.mark.parametrize("huge", [1e19, 1e20, 3e38])
@pytest.mark.parametrize("when", [0, 3])
def test_a_huge_matrix_leaves_the_state_finite(factory, huge, when):
    gradients = list(torch.randn(13, 6, 4))
    gradients[when] = gradients[when].sign() * huge
    updates, state = feed(factory(0.1), gradients)
    assert all(x.isfinite().all() for x in (*updates, *gx.state_dict(state).values()))
