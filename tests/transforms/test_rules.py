"""Users' per-element rules and schedules mean what they would on real tensors."""

import math

import pytest
import torch
import torch.nn.functional as F

import gradtx as gx
from tests.checks import assert_close, feed, t

G = torch.tensor([1.5, -2.0, 0.25, 0.0, -0.125], dtype=torch.float64)
B = torch.tensor(5.0, dtype=torch.float64)
FUSED = {
    "where on a hyperparameter": lambda g, b: b.where(g > 0, g),
    "keywords": lambda g, b: (
        torch.add(g, g * g, alpha=2) + torch.sub(g, b, alpha=3) + g.lerp(end=g * g, weight=0.25)
    ),
    "addcmul": lambda g, b: torch.addcmul(g, g, g, value=0.5) + g.addcdiv(g, g * g + 1, value=2),
    "relu and casts": lambda g, b: F.relu(g) + (g > 0).float() + g.clamp(min=-b, max=1),
    "one-sided clamps": lambda g, b: g.clamp_min(b / 50) + torch.clamp_max(g, max=0.2),
    "tests of a value": lambda g, b: (
        ((g / g).isnan() + (1 / g).isfinite() + (g > 0)) * b - (g / g).isfinite() * g
    ),
    "logic": lambda g, b: (
        torch.logical_and(g, g - 1.5) * b + g.logical_or(g > 1) + g.logical_not() * 3.0
    ),
    "two-sided max": lambda g, b: g.max(g * g) + torch.min(g, -g),
    "transcendentals": lambda g, b: g.exp() + (g * g + 1).log() + g.tanh() + torch.sigmoid(g * b),
    "powers": lambda g, b: g.abs() ** 1.7 + b**g + 2**g + g**5,
    "masked_fill": lambda g, b: g.masked_fill(g > 0, 7),
    "a constant": lambda g, b: b * 2,
    "bools add as or": lambda g, b: ((g > 0) + (g > 1)) * b + torch.add(g < 0, g < -1) * g,
    "cast bools add up": lambda g, b: (g > 0).to(g.dtype) + (g > 1).type_as(g) + (g > -1),
    "chosen bools": lambda g, b: g * (torch.where(g > 0, g > 1, g < -1) + g.bool()),
    "the sign of NaN": lambda g, b: (g / g).sign() + torch.sign(b),
}
UNFUSED = {
    "erf": lambda g, b: torch.erf(g * b) + F.elu(g, alpha=0.5),
    "floored division": lambda g, b: torch.div(g, 0.4, rounding_mode="floor"),
    "a scalar's sine": lambda g, b: g * b.sin(),
    "integers": lambda g, b: ((4 * g).long() & 3) + g % 0.4 + g // 0.3,
    "half precision": lambda g, b: (g + 1e-3).bfloat16() * 1.01,
}


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_rules_give_torchs_values(backend, name):
    rule = (FUSED | UNFUSED)[name]
    tx = gx.chain(gx.scale(1.0), gx.elementwise(rule, b=5.0), gx.scale(1.0))
    (update,), state = feed(tx, [G.to(torch.get_default_device())])
    assert_close(update, rule(G, B).expand(5).double(), rtol=1e-12, atol=1e-14)
    assert ("is not fused" in str(gx.explain(state))) == (name in UNFUSED)


def test_a_rule_computes_in_the_dtype_that_it_asks_for():
    wider, narrower = lambda g: (g.double() + 1e-10) - g.double(), lambda g: g.float()
    assert_close(feed(gx.elementwise(wider), [t(1)])[0][0], t(1e-10), 1e-5)
    assert feed(gx.elementwise(narrower), [t(0.1, dtype=torch.float64)])[0][0] == t(0.1).double()


@pytest.mark.parametrize("unfused", [False, True])
def test_a_rule_cannot_change_its_hyperparameter(unfused):
    def doubling(g, *, k, count):
        k *= 2
        count += 1
        return (g.erf() * 0 if unfused else 0) + g * k * count

    tree = {"a": t(1), "b": t(1).double()}
    updates, _ = feed(gx.elementwise(doubling, k=1.0), [tree] * 2)
    assert_close(updates, [{"a": t(4), "b": t(4)}, {"a": t(6), "b": t(6)}])


@pytest.mark.parametrize(
    "rule",
    [lambda g: g / g.max(), lambda g: g - torch.min(g), lambda g: g.max(0)[0], lambda g: g.sum()],
)
def test_reductions_are_refused(rule):
    with pytest.raises(TypeError, match="not an elementwise function"):
        gx.elementwise(rule).init(t(1, 2))


def test_a_rule_that_needs_numbers_is_told_and_builds_no_kernel_for_each():
    def rule(g, m, *, b2, count):
        return (g if count < 2 else -g) * math.sqrt(1 - b2**count), m + g

    tx = gx.elementwise(rule, ["m"], b2=0.75)
    with pytest.warns(UserWarning, match="will not be fused"):
        updates, state = feed(tx, [t(1)] * 3)
    assert_close(torch.cat(updates), t(0.5, -math.sqrt(1 - 0.75**2), -math.sqrt(1 - 0.75**3)))
    assert len(state._plan.programs) == 1
    assert gx.state_dict(state)[f"{state._plan.names[0]}/m/"] == 3


def test_what_a_rule_closes_over_is_read_on_every_step():
    tensor, box = torch.tensor(1.0), {"number": 1.0}
    tx = gx.elementwise(lambda g: g * (2 * tensor) + box["number"])
    state, found = tx.init(t(0)), []
    for value in (1.0, 3.0):
        tensor.fill_(value)
        box["number"] = 10 * value
        found.append(tx.step(t(1), state, t(0))[0].item())
    assert found == [12, 36]


def _counting(step):
    step += 1
    return 0.1 * step


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (_counting, [0.1, 0.2, 0.3, 0.4]),
        (lambda step: 10 ** -(step // 2), [1, 1, 0.1, 0.1]),
        (lambda step: (step + 1) ** -1, [1, 1 / 2, 1 / 3, 1 / 4]),
        (lambda step: 1e-3 * 0.999**step, [1e-3 * 0.999**n for n in range(4)]),
        (lambda step: torch.cos(step / 7), [math.cos(n / 7) for n in range(4)]),
        (lambda step: [1, 2, 3, 4, 5][step] if step else 9, [9, 2, 3, 4]),
        (lambda step: 0.5 if step in {1, 3} else 1, [1, 0.5, 1, 0.5]),
        (lambda step: {0: 3, 1: 2}.get(step // 2, 9), [3, 3, 2, 2]),
        (lambda step: 0.5 ** ((step >= 1) + (step >= 2)), [1, 0.5, 0.25, 0.25]),
        (lambda step: 0.1 * (1 - (step > 1)) + 0.3 * (step > 0), [0.1, 0.4, 0.3, 0.3]),
        (lambda step: 2**70 / 2 ** (step + 70), [1, 0.5, 0.25, 0.125]),
        (lambda step: round(step / 3) + divmod(step, 2)[1], [0, 1, 1, 2]),
        (lambda step: torch.where(step < 2, 0.1, 0.3), [0.1, 0.1, 0.3, 0.3]),
        (gx.join_schedules([_counting, lambda n: {1: 7}.get(n, 5)], [2]), [0.1, 0.2, 5, 7]),
        (gx.join_schedules([_counting, lambda n: 2**-n], [2]), [0.1, 0.2, 1, 0.5]),
    ],
)
def test_a_schedule_computes_as_on_pythons_numbers(schedule, rates):
    torch.set_default_dtype(torch.bfloat16)
    try:
        updates, state = feed(gx.sgd(schedule), [t(-1, dtype=torch.float64)] * 4)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.cat(updates).tolist() == pytest.approx(rates, rel=1e-12)
    assert gx.report(state).step == 4


def test_a_compiled_step_follows_what_a_schedule_closes_over(fresh_compiler):
    box = {"rate": 0.5}
    tx = gx.sgd(lambda step: box["rate"] if step < 5 else 0.0)
    update, state = torch.compile(tx.update, fullgraph=True, backend="aot_eager"), tx.init(t(0))
    assert update(t(1), state)[0] == -0.5
    box["rate"] = 0.25
    assert update(t(1), state)[0] == -0.25


def test_other_functions_of_the_step_find_it_in_a_set():
    tx = gx.conditionally_transform(gx.scale(2.0), lambda step: step in {1})
    assert torch.cat(feed(tx, [t(1)] * 3)[0]).tolist() == [1, 2, 1]
    with pytest.warns(UserWarning, match="will not be fused"):
        updates = feed(gx.elementwise(lambda g, count: g * (1 + (count in {2}))), [t(1)] * 3)[0]
    assert torch.cat(updates).tolist() == [1, 2, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_batched_step_is_not_looked_up(compiled, fresh_compiler):
    tx, w = gx.sgd(lambda step: 0.5 if step in {0} else 1), torch.ones(2, 1)
    step = torch.func.vmap(tx.step)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    with pytest.raises(Exception, match=r"set or a dict|item\(\)"):
        step(w, torch.func.vmap(tx.init)(w), w)


def test_a_graph_reports_the_rate_that_it_applies(fresh_compiler):
    tx = gx.sgd(lambda step: 0.3 ** ((step >= 1) + (step >= 2)))
    state = feed(tx, [t(1)] * 2)[1]
    found = torch.compile(gx.metrics, fullgraph=True, backend="eager")(state)["learning_rate"]
    assert found.item() == pytest.approx(0.09, rel=1e-12)


def test_a_rise_of_no_steps_has_happened_and_a_fall_of_none_stays():
    rises = [
        gx.linear_schedule(0.0, 0.1, 0),
        gx.polynomial_schedule(0.0, 0.1, 2, 0),
        gx.warmup_constant_schedule(0.0, 0.1, 0),
        gx.warmup_cosine_decay_schedule(0.0, 0.1, 0, 10),
        gx.exponential_decay(0.01, 0, 2.0, end_value=0.1),
    ]
    for rise in rises:
        assert_close(feed(gx.sgd(rise), [t(-1)])[0][0], t(0.1))
    assert [gx.linear_schedule(0.0, -0.1, 0, 2)(step) for step in (1, 2)] == [0, -0.1]
    assert gx.linear_schedule(1.0, 0.1, 0)(5) == gx.exponential_decay(1.0, 0, 0.5)(5) == 1
    assert feed(gx.contrib.schedule_free_adamw(0.1, warmup_steps=0), [t(1)])[0][0] < -0.09
    for arguments in (1.0, 0, 2.0), (1.0, 5, 0.0):
        with pytest.raises(ValueError, match=r"end_value|constant_schedule"):
            gx.exponential_decay(*arguments)


def test_a_built_in_schedule_that_leaves_its_range_is_still_checked():
    tx = gx.sgd(gx.linear_schedule(0.1, -0.1, 2))
    _, state = feed(tx, [t(1)] * 2)
    with pytest.raises(ValueError, match=r"schedule of .*at least 0"):
        tx.update(t(1), state)


def test_a_tensor_among_a_built_in_rules_options_is_read_on_every_step():
    beta = torch.tensor(1.0)
    tx = gx.scale_by_lion(0.0, mode="smooth", smooth_beta=beta)
    state = tx.init(t(0))
    for value in (1.0, 0.5):
        beta.fill_(value)
        assert_close(tx.update(t(1), state)[0], t(math.tanh(value)))


def test_a_rule_that_tells_symbols_from_tensors_gets_tensors():
    tx = gx.elementwise(lambda g, k: g * (k if torch.is_tensor(k) else 0.0), k=3.0)
    with pytest.warns(UserWarning, match="will not be fused"):
        assert feed(tx, [t(1)])[0][0] == 3
