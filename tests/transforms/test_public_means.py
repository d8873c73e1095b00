"""A user's rule can have all that the built-in optimizers for matrices have."""

import ast
import inspect
import math
import pickle
from functools import partial

import pytest
import torch

import gradtx as gx


def smooth(g, m, *, beta):
    m = beta * m + (1 - beta) * g.square()
    return m, m


def scaled(g, *, by, times=1):
    return g * by * times


def same(g):
    return g


MAKERS = pytest.mark.parametrize("make", [gx.elementwise, gx.leafwise, gx.matrixwise])
# Type aliases, checks of arguments, and one-line formulas. None reaches into a stage.
PLAIN = {"Hyperparam", "Selector", "Reading", "Split", "factory", "check_count", "check_number"}
PLAIN |= {"FINITE", "is_narrow", "average", "look_ahead", "quotient"}


@pytest.mark.parametrize("made", [gx.muon, gx.normuon, gx.soap, gx.cautious, gx.track_norms])
def test_the_built_in_ones_use_public_names_alone(made):
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(made)))))
    imports = (x for x in nodes if isinstance(x, ast.ImportFrom) and x.module.startswith("gradtx"))
    names = {y.name for x in imports if "optimizers" not in x.module for y in x.names}
    assert names and names - PLAIN <= set(gx.__all__)
    attributes = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    assert {x for x in attributes if x.startswith("_")} <= {"_asdict"}


@pytest.mark.parametrize(
    "text, words, inside, outside",
    [
        ("[0, 1)", "at least 0 and below 1", [0, 0.5], [-1e-9, 1]),
        ("(0,1]", "above 0 and at most 1", [1e-9, 1], [0, 1.1]),
        ("(-inf, -2.5]", "finite and at most -2.5", [-2.5, -1e30], [-math.inf, 0]),
        ("[1, inf]", "at least 1", [1, math.inf], [0]),
    ],
)
def test_limits(text, words, inside, outside):
    def limited(by):
        return gx.declare(gx.elementwise(scaled, by=by), {"by": text})

    for value in inside:
        tx = pickle.loads(pickle.dumps(limited(value)))
        state = tx.init(torch.ones(1))
        assert tx.update(torch.ones(1), state)[0] == torch.tensor(value)
    for value in outside:
        with pytest.raises(ValueError, match=f"by must be {words}, not"):
            limited(value)
        with pytest.raises(ValueError, match=words):
            gx.set_hyperparams(state, by=value)
        with pytest.raises(ValueError, match=words):
            (tx := limited(lambda step, x=value: x)).update(torch.ones(1), tx.init(torch.ones(1)))


@MAKERS
def test_a_declared_key_sets_the_hyperparameter(make):
    w = torch.nn.Parameter(torch.zeros(2, 2))
    rule = gx.declare(make(scaled, by=0.5), {"by": "[0, 1)"}, keys={"by": "momentum"})
    optimizer, w.grad = gx.Optimizer([w], gx.chain(rule, gx.sgd(1.0))), torch.ones(2, 2)
    assert optimizer.param_groups[0]["momentum"] == 0.5
    optimizer.param_groups[0]["momentum"] = 0.25
    optimizer.step()
    assert (w == -0.25).all()
    optimizer.param_groups[0]["momentum"] = 1.0
    with pytest.raises(ValueError, match="below 1"):
        optimizer.step()


def test_a_limit_keeps_the_key_that_a_name_has():
    rule = gx.elementwise(lambda g, *, eps: g + eps, eps=0.5)
    optimizer = gx.Optimizer(torch.nn.Linear(1, 1), gx.declare(rule, {"eps": "(0, 1)"}))
    assert optimizer.param_groups[0]["eps"] == 0.5


@MAKERS
def test_a_declared_power_keeps_inf_out_of_the_state(make):
    rule, g = make(smooth, ["m"], beta=0.5), torch.tensor([[1e30, 2.0]])
    plain, safe = (tx.update(g, tx.init(g))[0] for tx in (rule, gx.declare(rule, power=2)))
    assert plain[0, 0].isinf() and safe.isfinite().all() and safe[0, 1] == plain[0, 1] == 2


@MAKERS
def test_least_bits_limit_the_storage(make):
    def size(tx, bits):
        return str(gx.store_moments(tx, bits).init(torch.zeros(512, 512))).splitlines()[0]

    rule = make(smooth, ["m"], beta=0.5)
    assert size(gx.declare(rule, least_bits=16), 8) == size(rule, 16) != size(rule, 8)


@MAKERS
def test_a_rule_that_compares_signs_stays_before_the_rate(make):
    rule = gx.declare(gx.declare(make(same), before_rate=True), power=1)
    gx.chain(rule, gx.sgd(1.0)).init(torch.ones(2, 2))
    with pytest.raises(ValueError, match="same compares signs"):
        gx.chain(gx.sgd(1.0), rule).init(torch.ones(2, 2))


@pytest.mark.parametrize(
    "keywords, words",
    [
        ({"limits": {"b": "[0, 1]"}}, "no hyperparameter 'b'; it has .'by'"),
        ({"keys": {"b": "lr"}}, "no hyperparameter 'b'"),
        *(({"limits": {"by": x}}, "interval such as") for x in ("0, 1", "[1, 0]", "", (0, 1), 3)),
        ({"power": 0.5}, "power must be finite and at least 1"),
        ({"least_bits": 4}, "8, 16 or 32"),
    ],
)
def test_a_wrong_declaration_is_refused(keywords, words):
    with pytest.raises(ValueError, match=words):
        gx.declare(gx.elementwise(scaled, by=0.5), **keywords)


@pytest.mark.parametrize("tx", [gx.adam(0.1), gx.accumulate(2), gx.chain()])
def test_only_a_rule_can_be_declared(tx):
    with pytest.raises(TypeError, match="takes one rule"):
        gx.declare(tx, power=2)


@MAKERS
def test_constants_of_a_partial_print_and_tell_rules_apart(make):
    g = torch.ones(2, 2)
    for times in (2, 3, 2):
        tx = make(partial(scaled, times=times), name="rule", by=0.5)
        assert f"times={times}" in repr(tx)
        assert (tx.update(g, tx.init(g))[0] == times / 2).all()


@MAKERS
def test_a_partial_may_hold_what_changes_or_is_overridden(make):
    g, times = torch.ones(2, 2), torch.tensor(2.0)
    tx = make(partial(scaled, times=times), by=0.5)
    state = tx.update(g, tx.init(g))[1]
    times.fill_(8)
    assert (tx.update(g, state)[0] == 4).all()
    tx = make(partial(scaled, by=9.0), by=0.5)
    assert (tx.update(g, tx.init(g))[0] == 0.5).all()


@pytest.mark.parametrize("leaves", [1, 3])
def test_per_leaf_sees_all_the_matrices_of_one_leaf(leaves):
    grads = {f"{i}.weight": torch.randn(6, 4, dtype=torch.float64) for i in range(leaves)}
    tx = gx.matrixwise(
        lambda g: g / g.norm(), split={"*": 2}, per_leaf=lambda g, update: update * g.sum()
    )
    for name, update in tx.update(grads, tx.init(grads))[0].items():
        expected = torch.cat([x / x.norm() for x in grads[name].chunk(2)]) * grads[name].sum()
        torch.testing.assert_close(update, expected)


def whiten(g, m, gram, *, beta, count, param):
    """The same for one matrix and for a batch."""
    m, gram = beta * m + g, gram + g @ g.mT if count % 2 else gram
    return gram @ m / gram.norm(dim=(-2, -1), keepdim=True) + beta * param, m, gram


@pytest.mark.parametrize("beta", [0.5, {"a": 0.1, "b": 0.2, "*": 0.3}])
def test_a_rule_for_a_batch_is_that_for_one_matrix(beta):
    starts = {"m": 0.0, "gram": lambda p: p.new_zeros(len(p), len(p))}
    shapes = {"a": (4, 3), "b": (4, 3), "c": (4, 3), "fused": (8, 3), "experts": (2, 4, 3)}
    start = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    numbers = {"experts": gx.MuonDimensionNumbers(2, 1), "*": gx.MuonDimensionNumbers(1, 0)}
    reading = {"split": {"fused": [3, 5]}, "dimension_numbers": numbers}

    def trained(batched):
        model = torch.nn.ParameterDict({name: x.clone() for name, x in start.items()})
        rule = gx.matrixwise(whiten, starts, batched=batched, beta=beta, **reading)
        optimizer = gx.Optimizer(model, gx.chain(rule, gx.sgd(0.1)))
        for step in range(4):  # A missing gradient gives one leaf a count of its own.
            for name, param in model.items():
                param.grad = None if (name, step) == ("b", 1) else param.detach().sin()
            optimizer.step()
        assert ("batched=True" in repr(rule)) == batched
        return gx.params(model)

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    ("rule", "what"),
    [
        (lambda g, m: (g / g.norm(), m), "the update"),
        (lambda g, m: (g, m + g.abs().max()), "m"),
        (lambda g, m: (g - g.mean(0), m), "the update"),
        (lambda g, m, *, param: (g * param.norm(), m), "the update"),
        (lambda g, m, *, count: (g / m.norm() if count > 1 else g, m + g), "the update"),
        (lambda g, m, *, count: (g if count % 10 else g / g.norm(), m), "the update"),
        (lambda g, m, *, count: (g, m + g.norm() if count > 1000 else m), "m"),
        (lambda g, m: (g / g.norm() + torch.randn_like(g), m), "the update"),
    ],
)
def test_a_rule_for_a_batch_that_mixes_its_matrices_is_refused(rule, what, dtype):
    """Also with one matrix, so that a rule does not pass on a toy and then fail on a model."""
    tx = gx.matrixwise(rule, ["m"], name="mine", batched=True)
    with pytest.raises(ValueError, match=f"mine has batched=True, and {what} of one matrix"):
        tx.init(torch.ones(5, 2, dtype=dtype))


def test_the_trial_of_a_batch_accepts_right_rules_and_draws_nothing():
    own = torch.Generator().manual_seed(1)
    rules = {
        "global noise": lambda g: g + torch.randn_like(g),
        "its own noise": lambda g: g + torch.randn(g.shape, generator=own),
        "a rare branch": lambda g: -g if torch.rand((), generator=own) < 0.1 else g,
        "in place": lambda g: g.mul_(2),
        "no number": lambda g: g.sqrt(),
    }
    before, w = torch.get_rng_state(), [torch.ones(5, 5), torch.ones(5, 5)]
    for rule in [*rules.values()] * 20:
        gx.matrixwise(rule, batched=True).init(w)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_rule_for_a_batch_that_cannot_be_tried_is_refused():
    table, w = torch.arange(25.0).view(5, 5), [torch.ones(5, 5), torch.ones(5, 5)]
    make = partial(gx.matrixwise, lambda g: g * table, layout="torch")
    with pytest.raises(ValueError, match=r"fails on a trial batch.*drop batched=True"):
        make(batched=True).init(w)
    tx = make()
    torch.testing.assert_close(tx.update(w, tx.init(w))[0], [table, table])


def test_the_partition_follows_the_rules_reading():
    tree = {"kernel": torch.ones(2, 2, 2), "w": torch.ones(2, 2), "b": torch.ones(2)}

    def taken(*args, **reading):
        tx = gx.partition_matrices(gx.matrixwise(same, **reading), gx.set_to_zero(), *args)
        return [name for name, x in tx.update(tree, tx.init(tree))[0].items() if x.any()]

    assert taken() == ["w"] and taken(layout="torch") == ["kernel", "w"]
    assert taken(["kernel", "b"], layout="torch") == ["kernel"]
    assert taken(dimension_numbers={"kernel": gx.MuonDimensionNumbers(1, 2), "w": None}) == [
        "kernel"
    ]
    with pytest.raises(ValueError, match="needs a matrixwise rule"):
        gx.partition_matrices(gx.scale(1.0), gx.scale(2.0))


def test_the_partition_may_refuse_embeddings():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 8))
    split = partial(gx.partition_matrices, gx.matrixwise(same), gx.identity())
    gx.Optimizer(model, split()), gx.Optimizer(model, split("1.*", embeddings=False))
    with pytest.raises(ValueError, match=r"same would take the embedding '0\.weight'"):
        gx.Optimizer(model, split(embeddings=False))
