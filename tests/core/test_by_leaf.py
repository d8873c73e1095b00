"""Hyperparameters and labels that differ from leaf to leaf."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, copy_of, feed, t

NAMES = ("embed", "blocks.0.weight", "blocks.0.bias", "blocks.1.weight", "blocks.1.bias")
RATES = dict(zip(NAMES, (0.01, 0.02, 0.02, 0.04, 0.04), strict=True))
DECAYS = {name: 0.0 if name.endswith("bias") else 0.5 for name in NAMES}


def with_torch(start, grads):
    params = {name: torch.nn.Parameter(p.clone()) for name, p in start.items()}
    groups = [{"params": [p], "lr": RATES[n], "weight_decay": DECAYS[n]} for n, p in params.items()]
    optimizer = torch.optim.AdamW(groups)
    for step in grads:
        for name, param in params.items():
            param.grad = step[name]
        optimizer.step()
    return {name: param.detach() for name, param in params.items()}


FORMS = {
    "flat trees": lambda: gx.adamw(RATES, weight_decay=DECAYS),
    "subtrees and globs": lambda: gx.adamw(
        {"embed": 0.01, "blocks": [0.02, 0.04]}, weight_decay={"*.bias": 0.0, "*": 0.5}
    ),
    "under a mask": lambda: gx.adamw(
        {"*.1.*": 0.04, "blocks.*": 0.02, "embed": 0.01},
        weight_decay={"*.weight": 0.5, "embed": 0.5},
        mask=["*.weight", "embed"],
    ),
    "a partition by globs": lambda: gx.partition(
        {rate: gx.adamw(rate, weight_decay=DECAYS) for rate in (0.01, 0.02, 0.04)},
        {"blocks.0.*": 0.02, "blocks.1.*": 0.04, "*": 0.01},
    ),
}


def run(step, tx):
    start, *grads = ({n: torch.randn(3, dtype=torch.float64) for n in NAMES} for _ in range(4))
    params = copy_of(start)
    state = tx.init(params)
    for grad in grads:
        params, state = step(grad, state, params, donate=True)
    assert_close(params, with_torch(start, grads), rtol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_they_give_what_torchs_groups_do(backend, form):
    tx = FORMS[form]()
    run(tx.step, tx)


def test_they_compile(fresh_compiler):
    tx = FORMS["subtrees and globs"]()
    run(torch.compile(tx.step, fullgraph=True, backend="aot_eager"), tx)


def test_they_are_batched_and_can_be_overridden():
    tx, params = gx.sgd({"a": 1.0, "b": 2.0}), {"a": torch.zeros(2, 1), "b": torch.zeros(2, 1)}
    grads = {"a": t([1], [2]), "b": t([3], [4])}
    new = torch.func.vmap(tx.step)(grads, torch.func.vmap(tx.init)(params), params)[0]
    assert_close(new, {"a": -grads["a"], "b": -2 * grads["b"]})
    state = gx.set_hyperparams(tx.init(params), learning_rate=3.0)
    assert_close(tx.update(grads, state)[0], {name: -3 * g for name, g in grads.items()})


@pytest.mark.parametrize("count", [1, 100])
def test_many_rates_take_the_passes_of_one(count):
    params = {f"w{i}": t(1) for i in range(count)}
    rates = {name: 0.001 * (1 + i) for i, name in enumerate(params)}
    labelled = gx.partition(
        {k: gx.adamw(rate) for k, rate in rates.items()}, {k: k for k in params}
    )
    for optimizer in (gx.adamw(rates), labelled):
        tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), optimizer)
        assert str(gx.explain(tx.init(params))).startswith("A step: 2 passes, 32 bytes")


TIED = t(1)
REFUSED = {
    "has no entry for 'b'": lambda: gx.sgd({"a": 0.1}).init({"a": t(1), "b": t(1)}),
    r"'c\*' matches no leaf": lambda: gx.sgd({"c*": 0.1, "*": 0.2}).init({"a": t(1)}),
    "names 'c'": lambda: gx.sgd({"a": 0.1, "c": 0.2}).init({"a": t(1)}),
    "put it first": lambda: gx.sgd({"*": 0.1, "a*": 0.2}).init({"a": t(1)}),
    r"learning_rate\['a'\] must be finite and at least 0": lambda: gx.sgd({"a": -1.0}),
    "max_norm must be a number": lambda: gx.clip_by_global_norm({"a": 1.0}),
    "differs between the tied": lambda: gx.sgd({"a": 0.1, "b": 0.2}).init({"a": TIED, "b": TIED}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("glob", ["fc.*", "_orig_mod.fc.weight", "module.fc.*"])
def test_globs_match_with_and_without_wrappers(prefix, glob):
    tree = {f"{prefix}fc.weight": t(1), f"{prefix}out.weight": t(1)}
    tx = gx.chain(gx.masked(gx.scale(10.0), glob), gx.scale({"fc": 1.0, "out.*": 2.0}))
    assert [u.item() for u in tx.update(tree, tx.init(tree))[0].values()] == [10, 2]


def test_a_chain_keeps_the_values_and_masks_that_it_was_built_with():
    rates, mask, labels = {"*": 1.0}, ["a"], {"a": 0, "b": 1}
    chains = (
        gx.sgd(rates),
        gx.masked(gx.sgd(1.0), mask),
        gx.partition({0: gx.sgd(1.0), 1: gx.identity()}, labels),
    )
    rates["*"], mask[0], labels["a"] = 2.0, "b", 1
    assert [feed(tx, [{"a": t(1), "b": t(1)}])[0][0]["a"] for tx in chains] == [-1] * 3


@pytest.mark.parametrize("way", ["eager", "compiled", "optimizer"])
def test_leaves_follow_schedules_of_their_own(way, fresh_compiler):
    rates = {"a": gx.linear_schedule(1.0, 0.0, 4), "b": lambda n: 2**-n, "c": t(3)[0], "*": 0.5}
    tx, params = gx.sgd(rates), {name: t(0) for name in "abcd"}
    state, grads = tx.init(params), {name: t(-1) for name in "abcd"}
    step = torch.compile(tx.step, fullgraph=True, backend="eager") if way == "compiled" else tx.step
    if way == "optimizer":
        state = gx.Optimizer([(k, x.requires_grad_()) for k, x in params.items()], tx)
        for name, param in params.items():
            param.grad = grads[name]
    for _ in range(3):
        params, state = (
            (params, state.step() or state) if way == "optimizer" else step(grads, state, params)
        )
    assert [x.item() for x in params.values()] == [2.25, 1.75, 9, 1.5]
    assert [x.item() for x in gx.tree.get(state, "learning_rate").values()] == [0.25, 0.125, 3, 0.5]
    with pytest.raises(ValueError, match="follows a schedule"):
        gx.set_hyperparams(state, learning_rate=0.1)


@pytest.mark.parametrize("pair", [(0.9, 0.95), [0.9, 0.95]])
def test_torchs_pairs_are_not_taken_for_two_leaves_values(pair):
    for factory in gx.adamw, gx.lion, gx.rprop:
        with pytest.raises(TypeError, match="is one number"):
            factory(1e-3, pair)
    tx = gx.adam(0.1, dict(enumerate(pair)))
    assert [x.item() for x in gx.tree.get(tx.init([t(0), t(0)]), "b1")] == [0.9, 0.95]


def test_a_function_of_the_parameters_is_no_rate():
    with pytest.raises(TypeError, match="dict from globs"):
        gx.sgd(lambda params: dict.fromkeys(params, 0.1))
    with pytest.raises(TypeError, match="dict from globs"):
        feed(gx.sgd(lambda p: {name: 0.1 for name, _ in p.items()}), [{"a": t(1)}])
