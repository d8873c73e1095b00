"""Where a name is optax's, so are the arguments, the defaults and the numbers."""

import inspect

import numpy as np
import pytest
import torch

import gradtx as gx
from tests.checks import assert_close

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jax.config.update("jax_enable_x64", True)

SHAPES = {"w": (6, 4), "v": (3, 7), "k": (2, 3, 5), "b": (5,), "s": ()}
MASK = {"w": True, "v": False, "k": True, "b": False, "s": True}
LABELS = {"w": "a", "v": "b", "k": "b", "b": "a", "s": "c"}


class Optax:
    def __getattr__(self, name):
        return getattr(optax, name, None) or getattr(optax.contrib, name)


CHAINS = [
    "o.sgd(0.1)",
    "o.sgd(0.1, 0.9)",
    "o.sgd(o.linear_schedule(0.1, 0.01, 30), 0.8, True)",
    "o.adam(0.01)",
    "o.adam(0.01, 0.8, 0.9, 1e-3, 1e-4, nesterov=True)",
    "o.adamw(0.01)",
    "o.adamw(0.01, 0.7, 0.99, weight_decay=0.3, mask=MASK, nesterov=True)",
    "o.lion(0.01)",
    "o.lion(0.01, 0.8, 0.9, weight_decay=0.2, mask=lambda p: MASK)",
    "o.scale_by_lion(mode='smooth', smooth_beta=2.0)",
    "o.scale_by_lion(mode='refined')",
    "o.rmsprop(0.01)",
    "o.rmsprop(0.01, 0.8, 1e-3, 0.5, False, True, 0.7, True, True)",
    "o.rmsprop(0.01, centered=True)",
    "o.rmsprop(0.01, eps_in_sqrt=False, bias_correction=True)",
    "o.adagrad(0.1)",
    "o.adagrad(0.1, 0.0, 1e-3)",
    "o.lamb(0.01)",
    "o.lamb(0.01, 0.8, 0.9, 1e-3, 1e-5, 0.1, MASK)",
    "o.scale_by_trust_ratio(2.0, 0.01, 0.1)",
    "o.adafactor(0.01)",
    "o.adafactor(None, 3, multiply_by_parameter_scale=False, clipping_threshold=None)",
    "o.adafactor(0.1, 3, 0.7, -2, True, 0.5, 0.9, weight_decay_rate=0.01, weight_decay_mask=MASK)",
    "o.muon(0.01)",
    "o.muon(0.01, (2, -1.5, 0.5), 3, 0.9, 1e-4, 0.1, nesterov=False, adaptive=True, adam_b1=0.8)",
    "o.muon(0.01, consistent_rms=0.2, adam_learning_rate=0.1, adam_weight_decay=0.1)",
    "o.chain(o.clip_by_global_norm(7.0), o.clip(0.9), o.scale(-0.1))",
    "o.chain(o.adaptive_grad_clip(0.5), o.identity(), o.scale_by_learning_rate(0.1))",
    "o.chain(o.masked(o.adaptive_grad_clip(0.3, 0.5, -1), {**MASK, 's': False}), o.sgd(0.1))",
    "o.chain(o.ema(0.8), o.trace(0.5), o.scale_by_schedule(o.exponential_decay(-0.1, 9, 0.5)))",
    "o.chain(o.ema(0.8, debias=False), o.add_decayed_weights(0.1), o.scale(-0.1))",
    "o.partition({'a': o.adam(0.1), 'b': o.sgd(0.1, 0.5), 'c': o.set_to_zero()}, LABELS)",
]
SCHEDULES = [
    "o.constant_schedule(0.3)",
    "o.linear_schedule(1.0, 0.1, 20, 5)",
    "o.linear_schedule(1.0, 0.1, 0)",
    "o.exponential_decay(1.0, 7, 0.5)",
    "o.exponential_decay(1.0, 7, 0.5, 4, True, 0.1)",
    "o.exponential_decay(1.0, 7, 2.0, end_value=5.0)",
    "o.cosine_decay_schedule(1.0, 30)",
    "o.cosine_decay_schedule(2.0, 30, 0.1, 1.5)",
    "o.warmup_cosine_decay_schedule(0.0, 1.0, 5, 40)",
    "o.warmup_cosine_decay_schedule(0.1, 1.0, 0, 40, 0.2, 2.0)",
    "o.join_schedules([lambda n: 2.0, o.linear_schedule(1, 0, 9), lambda n: n * 0.5], [3, 20])",
]


def both(source):
    return (eval(source, globals(), {"o": library}) for library in (gx, Optax()))


@pytest.mark.parametrize("source", CHAINS)
def test_fifty_steps(source):
    ours, theirs = both(source)
    draw = np.random.default_rng(0)
    start, *gradients = ({k: draw.normal(size=s) for k, s in SHAPES.items()} for _ in range(51))
    params, expected = jax.tree.map(torch.tensor, start), jax.tree.map(jax.numpy.asarray, start)
    state, their_state, update = ours.init(params), theirs.init(expected), jax.jit(theirs.update)
    for grads in gradients:
        params, state = ours.step(jax.tree.map(torch.tensor, grads), state, params)
        updates, their_state = update(grads, their_state, expected)
        expected = optax.apply_updates(expected, updates)
    # optax keeps schedules and Adafactor's decay and momentum in float32.
    tolerance = 1e-5 if "schedule" in source or "adafactor" in source else 1e-9
    assert_close(
        params, {k: torch.tensor(np.array(v)) for k, v in expected.items()}, tolerance, tolerance
    )


@pytest.mark.filterwarnings("ignore:linear_schedule stays")
@pytest.mark.parametrize("source", SCHEDULES)
def test_schedules(source):
    ours, theirs = both(source)
    for step in range(50):
        assert ours(step) == pytest.approx(float(theirs(step)), rel=1e-6, abs=1e-12)
        assert ours(torch.tensor(step)).item() == ours(step)


SHARED = {*dir(optax), "muon", "scale_by_muon"} - {"GradientTransformation", "chain", "global_norm"}


@pytest.mark.parametrize("name", sorted(SHARED.intersection(gx.__all__)))
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(o, name)).parameters for o in (gx, Optax()))
    assert [p for p in ours if p != "ord"] == [
        p for p in theirs if p != "mask_compatible_extra_args"
    ]
    for key in ours.keys() & theirs.keys() - {"dtype_momentum", "decay_rate_fn"}:
        assert ours[key].default == theirs[key].default, key


@pytest.mark.parametrize(
    "source",
    [
        "o.adam(0.1, mu_dtype=torch.bfloat16)",
        "o.sgd(0.1, accumulator_dtype=torch.float16)",
        "o.adafactor(dtype_momentum=torch.bfloat16)",
        "o.muon(0.1, preconditioning='aol')",
        "o.muon(0.1, ns_coeffs='dion')",
        "o.muon(0.1, muon_weight_dimension_numbers=())",
        "o.masked(o.identity(), MASK, mask_compatible_extra_args=True)",
    ],
)
def test_what_is_not_supported_is_refused(source):
    with pytest.raises(
        (ValueError, TypeError), match=r"dtype|preconditioning|ns_coeffs|mask_compat"
    ):
        next(both(source))


@pytest.mark.parametrize(
    "source", ["o.adam(0.1, eps=0.0)", "o.rmsprop(0.1, eps=0.0)", "o.adafactor(0.1, 2, eps=0.0)"]
)
def test_a_zero_gradient_gives_no_nan(source):
    tx, param = next(both(source)), torch.ones(3, 3)
    assert_close(tx.step(torch.zeros(3, 3), tx.init(param), param)[0], param)


def test_adam_on_complex_leaves():
    ours, theirs = both("o.adamw(0.1)")
    z, g = np.array([1 + 2j, -3j]), np.array([3 - 4j, 1j])
    update = ours.update(torch.tensor(g), ours.init(torch.tensor(z)), torch.tensor(z))[0]
    assert_close(update, torch.tensor(np.array(theirs.update(g, theirs.init(z), z)[0])))
    with pytest.raises(TypeError, match="complex"):
        gx.lion(0.1).init(torch.tensor(z))
