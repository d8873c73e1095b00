"""optax's wrappers keep optax's meaning, and gradtx's guarantees."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, feed, t

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jax.config.update("jax_enable_x64", True)

pytestmark = pytest.mark.usefixtures("plain_torch")
SHAPES, MASK = {"w": (3, 2), "b": (4,)}, {"w": True, "b": False}
BAD = {2: math.nan, 5: math.inf, 6: math.nan}  # By call.


@pytest.fixture
def plain_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def ramp(step):
    return 0.125 * (1 + step)


def drawn(count, bad=(), lead=()):
    draw = np.random.default_rng(0)
    trees = [{k: draw.normal(size=lead + s) for k, s in SHAPES.items()} for _ in range(count)]
    for i in bad:
        trees[i]["b"][1] = bad[i]
    return trees


def ours(tree):
    return jax.tree.map(lambda x: torch.tensor(np.array(x)), tree)


def compare(source, gradients, pair=False, fields=(), extra=lambda o, i: {}):
    mine, theirs = (eval(source, globals(), {"o": o}) for o in (gx, optax))
    expected = jax.tree.map(jax.numpy.asarray, drawn(20)[-1])
    params = ours(expected)
    if pair:
        params = gx.LookaheadParams.init_synced(params)
        expected = optax.LookaheadParams.init_synced(expected)
    state, their_state = mine.init(params), theirs.init(expected)
    update = theirs.update if "opaque" in source else jax.jit(theirs.update)
    for i, grads in enumerate(gradients):
        updates, their_state = update(grads, their_state, expected, **extra(optax, i))
        expected = optax.apply_updates(expected, updates)
        found = mine.update(ours(grads), state, params, **extra(gx, i))[0]
        params, state = mine.step(ours(grads), state, params, donate=True, **extra(gx, i))
        for a, b in ((found, updates), (params, expected)):  # optax's schedules are float32.
            assert_close(jax.tree.leaves(a), ours(jax.tree.leaves(b)), 1e-6, 1e-6)
        for field in fields:
            assert getattr(state, field).item() == getattr(their_state, field), (i, field)


@pytest.mark.parametrize("patience", [0, 1, 3])
def test_apply_if_finite_gives_up_as_optax_does(patience):
    fields = "notfinite_count", "total_notfinite", "last_finite"
    compare(f"o.apply_if_finite(o.sgd(ramp, 0.5), {patience})", drawn(9, BAD), fields=fields)


def skip_positive(updates, step, params):
    return updates["b"][1] + params["b"][1] * step > 0, {}


@pytest.mark.parametrize(
    "options",
    [
        "3, True, o.skip_not_finite",
        "lambda n: 1 + n, False, partial(o.skip_large_updates, max_squared_norm=11.0)",
        "2, True, skip_positive",
    ],
)
def test_a_skipped_call_takes_no_place_in_a_window(options):
    source = f"o.MultiSteps(o.sgd(ramp, 0.5), {options}, jax.numpy.float64 if o is optax else None)"
    bad = {} if "positive" in options else BAD
    compare(source, drawn(14, bad), fields=("mini_step", "gradient_step"))


@pytest.mark.parametrize(
    "source",
    [
        "o.masked(o.apply_if_finite(o.adam(ramp), 9), {'w': False, 'b': True})",
        "o.chain(o.apply_if_finite(o.trace(0.5), 9), o.adamw(ramp))",
        "o.apply_if_finite(o.conditionally_mask(o.adam(ramp), lambda n: n % 3 > 0), 9)",
    ],
)
def test_the_rest_of_the_chain_goes_on(source):
    compare(source, drawn(9, BAD))


def test_a_condition_sees_keywords():
    source = "o.conditionally_transform(o.adam(ramp), lambda n, loss: loss > n, True)"
    compare(source, drawn(6), fields=["step"], extra=lambda o, i: {"loss": 2.5})


@pytest.mark.parametrize("reset", [False, True])
def test_lookahead(reset):
    source = f"o.chain(o.clip(1.0), o.lookahead(o.adamw(ramp), 3, 0.25, {reset}))"
    compare(source, drawn(8), pair=True)


def test_the_report_says_why_a_wrapper_held_or_dropped_a_call():
    tx, w = gx.MultiSteps(gx.sgd(1.0), 3, True, gx.skip_not_finite), {"w": t(1)}
    report = gx.report(feed(tx, [w, {"w": t(math.nan)}])[1])
    assert (report.reason, report.step, report.offenders) == ("nonfinite", 0, (("w", 1, 0),))
    assert "2 of 3 calls are in" in str(gx.report(feed(tx, [w, w])[1]))
    assert gx.report(feed(tx, [w] * 3)[1]).applied
    large = partial(gx.skip_large_updates, max_squared_norm=0.5)
    assert gx.report(feed(gx.MultiSteps(gx.sgd(1.0), 3, True, large), [w])[1]).reason == "declined"
    report = gx.report(feed(gx.apply_if_finite(gx.sgd(ramp), 3), [w, {"w": t(math.inf)}])[1])
    assert (report.applied, report.skipped, report.learning_rate) == (False, 1, 0.25)


def test_multi_steps_weighs_its_calls_as_accumulate_does():
    grads, weights = [t(4), t(math.nan), t(8)], [{"weight": n} for n in (1, 0, 3)]
    assert_close(feed(gx.MultiSteps(gx.identity(), 2), grads, extras=weights)[0][-1], t(7))


def test_a_window_under_optimizer_keeps_a_gradient_that_the_last_call_lacks():
    a, b, c = (torch.nn.Parameter(t(1)) for _ in range(3))
    optimizer = gx.Optimizer([a, b, c], gx.MultiSteps(gx.adamw(0.5, weight_decay=0.5), 2))
    for a.grad, b.grad in ((t(1), t(1)), (t(1), None)):
        optimizer.step()
    assert_close(torch.cat([a, b, c]), t(0.25, 0.25, 1))


def test_a_wrapper_that_joins_a_run_does_not_restart_its_schedule():
    saved = gx.state_dict(feed(gx.sgd(ramp), [t(1)] * 3)[1])
    tx = gx.apply_if_finite(gx.sgd(ramp), 1)
    assert_close(
        tx.update(t(1), gx.load_state_dict(tx.init(t(0)), saved, strict=False))[0], t(-0.5)
    )


def own_factory(rate, decay=0.5, steps=1, o=gx):
    shrink = o.stateless(lambda g, p: {k: g[k] + decay * p[k] for k in g})
    return o.chain(shrink, o.sgd(rate * steps))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("o.inject_hyperparams(o.sgd)(ramp, 0.5)", "momentum"),
        ("o.inject_hyperparams(o.adamw, 'mask')(0.1, mask=lambda p: MASK)", "learning_rate"),
        ("o.inject_hyperparams(lambda a, b: o.chain(o.clip(a), o.sgd(b, b)))(ramp, 0.5)", "b"),
        ("o.inject_hyperparams(lambda a, b: o.sgd(a * b, b))(ramp, 0.5)", "b"),
        ("o.inject_hyperparams(own_factory, ['o'])(ramp, o=o)", "decay"),
    ],
)
def test_injected_hyperparams_are_read_and_set(source, name):
    mine, theirs = (eval(source, {**globals(), "o": o}) for o in (gx, optax))
    start, *gradients = drawn(5)
    state, their_state = mine.init(ours(start)), theirs.init(start)
    for i, grads in enumerate(gradients):
        before = state
        if i == 2:
            state = state._replace(hyperparams={name: 0.25})
            their_state.hyperparams[name] = 0.25
            assert before.hyperparams[name] != 0.25
        elif i == 3:
            state.hyperparams[name] = their_state.hyperparams[name] = 0.75
            state = gx.load_state_dict(mine.init(ours(start)), gx.state_dict(state))
        updates, state = mine.update(ours(grads), state, ours(start))
        expected, their_state = theirs.update(grads, their_state, start)
        assert_close(updates, ours(expected), 1e-6, 1e-9)
        shown = {k: x for k, x in their_state.hyperparams.items() if k != "steps"}
        assert_close(dict(state.hyperparams), ours(shown))


def test_injecting_a_plain_factory_changes_nothing_in_the_step():
    state = gx.inject_hyperparams(gx.rmsprop)(0.1).init(torch.zeros(8))
    assert str(gx.explain(state)) == str(gx.explain(gx.rmsprop(0.1).init(torch.zeros(8))))
    with pytest.raises(ValueError, match="initial_scale is compiled into"):
        state.hyperparams["initial_scale"] = 1.0
    with pytest.raises(ValueError, match="must be finite and at least 0"):
        state.hyperparams["learning_rate"] = -1.0
    with pytest.raises(KeyError, match="'lr' was not injected"):
        state.hyperparams["lr"] = 1.0


def test_unpacking_and_keywords():
    init, update = gx.with_extra_args_support(gx.sgd(1.0))
    assert_close(update(t(1), init(t(0)), anything=1)[0], t(-1))
    assert isinstance(gx.sgd(1.0), gx.GradientTransformationExtraArgs)
    with pytest.raises(TypeError, match="no stage takes anything="):
        gx.sgd(1.0).update(t(1), gx.sgd(1.0).init(t(0)), anything=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gx.MultiSteps(gx.check_finite(), 2)", "check_finite .* cannot be inside MultiSteps"),
        ("gx.flatten(gx.shard_reduce())", "shard_reduce .* cannot be inside flatten"),
        ("gx.flatten(gx.master_weights())", "master_weights .* cannot be inside flatten"),
        ("gx.chain(gx.lookahead(gx.sgd(1), 2, 0.5), gx.clip(1))", "clip comes after lookahead"),
        ("gx.masked(gx.lookahead(gx.sgd(1), 2, 0.5), '')", "cannot be inside a mask"),
        ("gx.chain(gx.MultiSteps(gx.sgd(1), 2), gx.shard_reduce())", "differ from rank to rank"),
        ("gx.named_chain(('a', gx.sgd(1)), ('a', gx.sgd(1)))", "names that differ"),
    ],
)
def test_what_would_be_wrong_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        eval(source).init(t(0))


def examples():
    return drawn(5, lead=(4,))


@pytest.mark.parametrize(
    "source",
    ["differentially_private_aggregate(2.5, 0.0, 0)", "dpsgd(0.1, 2.5, 0.0, 0, 0.5, True)"],
)
def test_examples_are_clipped_one_by_one(source):
    compare(f"o.contrib.{source}", examples())


def test_private_noise_has_its_deviation():
    tx = gx.contrib.differentially_private_aggregate(2.0, 3.0, key=1)
    noise = tx.update(torch.zeros(4, 20_000), tx.init(torch.zeros(20_000)))[0]
    assert noise.std().item() == pytest.approx(2.0 * 3.0 / 4, rel=0.02)


def test_sam_that_takes_its_own_gradients():
    def extra(o, i):
        return {"grad_fn": lambda params, _: jax.tree.map(lambda x: x**3, params)}

    source = "o.contrib.sam(o.adam(0.1), o.sgd(0.01, 0.5), 3, opaque_mode=True)"
    compare(source, drawn(4), extra=extra)


def plus_keyword(o):
    def update(updates, state, params, *, more):
        return o.tree.add(updates, more), state

    return o.GradientTransformationExtraArgs(o.init_empty_state, update)


def test_keywords_like_the_parameters_are_masked():
    def extra(o, i):
        return {"more": ours(drawn(9)[i]) if o is gx else drawn(9)[i]}

    source = "o.masked(plus_keyword(o), MASK, mask_compatible_extra_args=True)"
    compare(source, drawn(2), extra=extra)


def test_schedule_free_eval_params():
    def evaluated(o, params):
        tx = o.contrib.schedule_free_adamw(0.1, b1=0.75)
        updates, state = tx.update(params, tx.init(params), params)
        params = o.apply_updates(params, updates)
        updates, state = tx.update(params, state, params)
        return o.contrib.schedule_free_eval_params(state, o.apply_updates(params, updates))

    (params,) = drawn(1)
    assert_close(evaluated(gx, ours(params)), ours(evaluated(optax, params)), 1e-6)


@pytest.mark.parametrize("name", ["lookahead", "dpsgd"])
def test_the_contract_where_trees_have_another_form(name, fresh_compiler):
    params, gradients = ours(drawn(1)[0]), ours(drawn(4))
    if name == "lookahead":
        inner, params = gx.lookahead(gx.adam(0.1), 2, 0.5), gx.LookaheadParams.init_synced(params)
    else:
        inner, gradients = gx.contrib.dpsgd(0.1, 2.5, 0.5, 0, 0.5), ours(examples())
    tx = gx.chain(gx.check_finite(), inner)

    def run(step, gradients, resume=False, **options):
        mine, state = copy_of(params), tx.init(params)
        for grads in gradients:
            state = gx.load_state_dict(tx.init(params), gx.state_dict(state)) if resume else state
            mine, state = step(grads, state, mine, **options)
        return mine

    expected, bad = run(tx.step, gradients), gx.tree.scale(math.nan, gradients[0])
    assert_same_bits(run(tx.step, gradients, resume=True, donate=True), expected)
    assert_same_bits(run(tx.step, [gradients[0], bad, *gradients[1:]]), expected)
    compiled = torch.compile(tx.step, fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, gradients), expected)
    twice = [jax.tree.map(lambda x: torch.stack([x, x]), grads) for grads in gradients]
    batch = torch.func.vmap(partial(run, tx.step))(twice)
    assert_close(jax.tree.map(lambda x: x[1], batch), expected)
