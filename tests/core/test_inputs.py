"""Trees, selectors and ties: what works, and what is refused by name."""

import math
from collections import OrderedDict, namedtuple

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t

Layer = namedtuple("Layer", "weight bias")
ADAMW = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1))


@pytest.mark.parametrize("donate", [False, True])
def test_odd_layouts_step_like_plain_ones(backend, donate):
    def odd():
        image, wide = torch.randn(2, 3, 4, 5), torch.randn(4, 6)
        return {
            "last": image.to(memory_format=torch.channels_last),
            "transposed": torch.randn(3, 4).T,
            "columns": [wide[:, :2], wide[:, 2:]],
            "shifted": torch.randn(9).half()[1:],
            "scalar": torch.randn(()).double(),
            "empty": torch.randn(0, 3),
        }

    def plain(tree):
        return torch.utils._pytree.tree_map(
            lambda x: x.clone(memory_format=torch.contiguous_format), tree
        )

    params, grads = odd(), odd() | {"transposed": torch.ones(()).expand(4, 3)}
    expected = ADAMW.step(plain(grads), ADAMW.init(plain(params)), plain(params))[0]
    found = ADAMW.step(grads, ADAMW.init(params), params, donate=donate)[0]
    assert_close(found, expected)
    assert found["last"].is_contiguous(memory_format=torch.channels_last)


def test_leaves_are_matched_by_path():
    params = {"b": Layer(t(1), t(2)), "a": [t(3)], "n": torch.tensor([7]), "none": None}
    grads = OrderedDict(a=(t(1),), b={"bias": t(3), "weight": t(2)})
    tx = gx.chain(gx.check_finite(), gx.sgd(1.0))
    new, state = tx.step(grads, tx.init(params), params)
    assert_same_bits(new, {"b": Layer(t(-1), t(-1)), "a": [t(2)], "n": params["n"], "none": None})
    assert list(gx.report(state).leaf_norms) == ["a.0", "b.bias", "b.weight"]
    assert_same_bits(gx.apply_updates(params, tx.update(grads, state)[0]), new)


def test_none_is_a_zero_gradient():
    params, tx = {"a": t(1), "b": {"c": t(2)}}, gx.adamw(0.1, weight_decay=1.0)
    zeros = tx.step({"a": t(0), "b": {"c": t(0)}}, tx.init(params), params)
    for grads in (None, {"a": None, "b": None}, {"a": t(0), "b": {"c": None}}):
        assert_same_bits(tx.step(grads, tx.init(params), params), zeros)


def test_a_tree_with_nothing_to_train():
    for params in ({}, {"n": torch.tensor([1])}):
        assert gx.report(ADAMW.step(None, ADAMW.init(params), params)[1]).grad_norm == 0


def test_autograds_memoryless_zeros():
    x = t(1, -2).requires_grad_()
    (grad,) = torch.autograd.grad(x.sgn().sum(), x)
    assert gx.global_norm(grad).item() == 0


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": t(1), "b": t(1)}, r"'w' has the shape \(1,\), but init saw \(2,\)"),
        ({"w": t(1, 2)}, "lack 'b'"),
        ({"w": t(1, 2), "b": t(1), "bb": t(1)}, "have 'bb'.*nearest paths are 'b'"),
        ({"w": t(1, 2), "b": 1.0}, "'b' is a float"),
        ({"w": t(1, 2), "b": torch.tensor([1])}, "'b' is torch.int64"),
        ({"w": t(1, 2), "b": torch.ones(1, device="meta")}, "'b' is on meta"),
    ],
)
def test_bad_gradients_are_named_and_change_nothing(grads, message):
    params = {"w": t(1, 2), "b": t(3)}
    _, state = ADAMW.step(
        copy_of(params), ADAMW.init(params), params
    )  # So that it knows good ones.
    before = copy_of((params, state))
    with pytest.raises((ValueError, TypeError), match=message):
        ADAMW.step(grads, state, params, donate=True)
    assert_same_bits((params, state), before)
    assert gx.report(state).step == 1


W = {"w": t(1, 2)}
BASE = torch.ones(6)
REFUSED = {
    "max_norm must be at least 0, not -1": lambda: gx.clip_by_global_norm(-1),
    "max_norm must be at least 0, not nan": lambda: gx.clip_by_global_norm(math.nan),
    "every must be a whole number": lambda: gx.accumulate(0),
    "ord must be": lambda: gx.clip_by_global_norm(1.0, ord=0.5),
    "b1 must be at least 0 and below 1": lambda: gx.adam(0.1, b1=1.0),
    "learning_rate must be a number or a 0-d tensor": lambda: gx.sgd(t(1, 2)),
    "backoff_factor": lambda: gx.scale_loss(backoff_factor=2),
    "schedule of .*learning_rate": lambda: feed(gx.sgd(lambda n: math.nan), [W]),
    "schedule of .*max_norm must be at least 0": lambda: feed(
        gx.clip_by_global_norm(lambda n: n - 1), [W]
    ),
    "call it first": lambda: gx.chain(gx.unscale),
    "use gx.params": lambda: ADAMW.init(torch.nn.Linear(1, 1)),
    "two leaves have the path 'a.b'": lambda: ADAMW.init({"a.b": t(1), "a": {"b": t(1)}}),
    r"'\*.wieght' matches no leaf; the nearest paths are 'a.weight'": lambda: ADAMW.init(
        {"a.weight": t(1)}, frozen="*.wieght"
    ),
    "has no entry for 'b'": lambda: ADAMW.init(W | {"b": t(1)}, frozen={"w": True}),
    "labelled 'x'": lambda: gx.partition({"y": gx.identity()}, {"w": "x"}).init(W),
    "'a' and 'b' overlap": lambda: ADAMW.init({"a": BASE[:4], "b": BASE[3:]}),
    "'m' and 'n' overlap": lambda: ADAMW.init({"m": BASE.view(2, 3), "n": BASE.view(2, 3).T}),
    "tied but differ in masks": lambda: gx.adamw(0.1, mask="a").init({"a": BASE, "b": BASE}),
    "tied but differ in shape": lambda: ADAMW.init(W | {"b": t(1)}, ties=[("w", "b")]),
    "ties names 'x'": lambda: ADAMW.init(W, ties=[("w", "x")]),
    "one accumulate": lambda: gx.chain(gx.accumulate(2), gx.accumulate(2)).init(W),
    "cannot be inside masked": lambda: gx.masked(gx.check_finite(), "w").init(W),
    "order is: scale_loss, unscale, check_finite, scale_by_l": lambda: gx.chain(
        gx.scale_loss(), gx.sgd(1.0)
    ).init(W),
    "would see scaled": lambda: gx.chain(gx.clip(1.0), gx.unscale(2.0)).init(W),
    "before skip_spikes": lambda: gx.chain(gx.adam(0.1), gx.skip_spikes()).init(W),
    "needs the parameters": lambda: ADAMW.update(W, ADAMW.init(W)),
    "another chain": lambda: gx.sgd(0.1).update(W, ADAMW.init(W)),
    "expected the State": lambda: ADAMW.step(W, W, ADAMW.init(W)),
    "no stage takes wieght=": lambda: feed(ADAMW, [W], extras=[{"wieght": 1}]),
    "not both": lambda: feed(ADAMW, [W], extras=[{"weight": 1, "count": 1}]),
    "count must be finite and at least 0": lambda: feed(ADAMW, [W], extras=[{"count": -1}]),
    "was torch.float32 at init": lambda: ADAMW.step(W, ADAMW.init(W), {"w": W["w"].half()}),
    "nothing is broadcast": lambda: gx.apply_updates(W, {"w": t(1)}),
    "not an elementwise function": lambda: gx.elementwise(lambda g: g - g.mean()).init(W),
    "cannot branch": lambda: gx.elementwise(lambda g: g if g > 0 else -g).init(W),
    "returned 1 values": lambda: gx.elementwise(lambda g, m: g, ["m"]).init(W),
    "not a matrix": lambda: gx.scale_by_muon().init(W),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    "frozen",
    [
        "base.*",
        ["base.w", "*.b"],
        {"base": True, "top": False},
        lambda p: {"base": {"w": True, "b": True}, "top": False},
    ],
)
def test_selectors(frozen):
    params = {"base": {"w": t(1), "b": t(1)}, "top": t(1)}
    state = ADAMW.init(params, frozen=frozen)
    assert [key for key in gx.state_dict(state) if "/mu/" in key] == ["scale_by_adam/mu/top"]
    new = ADAMW.step(params, state, params)[0]
    assert new["base"]["w"] is params["base"]["w"] and new["top"] < 1


def test_a_parameter_that_requires_no_grad_is_frozen():
    params = {"on": torch.nn.Parameter(t(1)), "off": torch.nn.Parameter(t(1), requires_grad=False)}
    new, state = ADAMW.step({"on": t(1), "off": t(math.nan)}, ADAMW.init(params), params)
    assert gx.report(state).applied and new["off"] is params["off"]


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_a_tied_weight_is_summed_counted_once_and_stays_tied(backend, donate, declared):
    weight = t(1, 1, dtype=torch.bfloat16)
    twin = weight.clone() if declared else weight.detach()
    params, tx = {"a": weight, "b": twin}, gx.chain(gx.check_finite(), gx.sgd(0.125, 0.5))
    state = tx.init(params, ties=[("a", "b")] if declared else [])
    grads = {"a": t(1, 1, dtype=torch.bfloat16), "b": t(2, 3, dtype=torch.bfloat16)}
    if not declared:
        applied = gx.apply_updates(params, tx.update(grads, state)[0])
        assert applied["a"] is applied["b"]
    new, state = tx.step(grads, state, params, donate=donate)
    assert new["a"] is new["b"] and new["a"].tolist() == [0.625, 0.5]
    assert twin.tolist() == ([0.625, 0.5] if donate else [1, 1])
    assert gx.report(state).leaf_norms == {"a": 5}


def test_the_very_same_gradient_under_two_tied_names():
    weight, tx = torch.nn.Parameter(t(1)), gx.identity()
    params, same = {"a": weight, "b": weight}, t(3)

    def update(grads, **options):
        return tx.update(grads, tx.init(params, **options), params)[0]["a"].item()

    with pytest.raises(ValueError, match='tied_grads="sum"'):
        update({"a": same, "b": same})
    assert update({"a": same, "b": same}, tied_grads="sum") == 6
    assert update({"a": same, "b": same}, tied_grads="once") == 3
    assert update({"a": same, "b": same.clone()}, tied_grads="once") == 3
    weight.grad = same
    assert update({"a": same, "b": same}) == 3


def test_untied_parameters_may_share_a_gradient():
    params = {"a": t(1), "b": t(2)}
    grads = torch.func.grad(lambda p: (p["a"] + p["b"]).sum())(params)
    tx = gx.sgd(1.0)
    assert_close(tx.step(grads, tx.init(params), params, donate=True)[0], {"a": t(0), "b": t(1)})
