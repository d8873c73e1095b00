"""No order of stages, and no history, switches a guard off."""

import math

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, feed, t

CLIPS = {
    "clip_by_global_norm": gx.clip_by_global_norm(1.0),
    "clip": gx.masked(gx.clip(1.0), "*"),
    "adaptive_grad_clip": gx.adaptive_grad_clip(0.1),
    "clip_by_block_rms": gx.clip_by_block_rms(1.0),
    "normalize_by_update_norm": gx.contrib.normalize(),
    "scale_by_sign": gx.scale_by_sign(),
    "scale_by_trust_ratio": gx.scale_by_trust_ratio(),
}


@pytest.mark.parametrize("between", [gx.identity(), gx.accumulate(2)], ids=["next", "window"])
@pytest.mark.parametrize("name", CLIPS)
def test_what_hides_a_spike_cannot_come_first(name, between):
    with pytest.raises(ValueError, match=f"{name} comes before skip_spikes.*skip_spikes, {name}"):
        gx.chain(CLIPS[name], between, gx.skip_spikes()).init(t(0))


@pytest.mark.parametrize("name", ["clip", "scale_by_sign"])
def test_what_hides_an_inf_cannot_come_before_the_first_check(name):
    with pytest.raises(ValueError, match=f"{name} comes before check_finite"):
        gx.chain(CLIPS[name], gx.check_finite()).init(t(0))
    state = feed(gx.chain(gx.check_finite(), CLIPS[name], gx.check_finite()), [t(math.inf)])[1]
    assert gx.report(state).reason == "nonfinite"


def skipped(norms):
    updates, _ = feed(gx.skip_spikes(), [t(norm) for norm in norms])
    return [i for i, update in enumerate(updates) if update == 0]


@pytest.mark.parametrize("fault", [math.inf, math.nan])
def test_skip_spikes_needs_no_check_for_an_inf(fault):
    tx = gx.chain(gx.skip_spikes(), gx.adam(0.1))
    (first, second), state = feed(tx, [t(1), t(fault)])
    assert (gx.report(state).reason, gx.report(state).step) == ("nonfinite", 1)
    assert first != 0 and second == 0


@pytest.mark.parametrize("calm", [1, 5, 60])
def test_a_burst_does_not_become_the_usual_level(calm):
    assert skipped([1] * 20 + [1000] * 4 + [1] * calm + [50]) == [20, 21, 22, 24 + calm]


@pytest.mark.parametrize(
    ("norms", "skips"),
    [
        ([1e6] + [1] * 19 + [50], [20]),
        ([1] * 5 + [1e6] + [1] * 14 + [50], [20]),
        ([1] * 20 + [1e-30] + [1] * 5, []),
        ([1] * 20 + [1e-3] * 4 + [1] * 5, []),
        ([1] * 20 + [1000] * 30 + [1e5], [20, 21, 22, 50]),
        ([1] * 20 + [1000] * 30 + [1] * 40 + [50], [20, 21, 22, 90]),
    ],
    ids=["first", "in the warm-up", "vanishing", "small ones", "lasting", "lasting, then over"],
)
def test_the_usual_level_is_robust(norms, skips):
    assert skipped(norms) == skips


def test_a_spikes_report_names_the_norm_and_the_leaf():
    calm, spike = {"a": t(3), "fc.w": t(4)}, {"a": t(3), "fc.w": t(4000)}
    said = str(gx.report(feed(gx.skip_spikes(), [calm] * 20 + [spike])[1]))
    assert "norm of 4000 was a spike, where 5 is usual, and was largest in fc.w (4000)" in said


SIGNS = {
    "a transform": gx.GradientTransformation(lambda _: (), lambda g, s, _: (-g.sign(), s)),
    "a function": gx.stateless_with_tree_map(lambda g, _: -g.sign()),
}


@pytest.mark.parametrize("kind", SIGNS)
def test_a_users_transform_gets_true_gradients_before_unscale(kind):
    tx = gx.chain(gx.scale_loss(), SIGNS[kind], gx.unscale(), gx.check_finite())
    (update, overflowed), state = feed(tx, [t(65536), t(math.inf)])
    assert (update, overflowed, gx.report(state).loss_scale) == (-1, 0, 32768)


def test_a_monitor_measures_true_gradients_before_unscale():
    tx = gx.chain(gx.snapshot("size", gx.tree.norm), gx.unscale(8.0))
    (update,), state = feed(tx, [t(24, 32)])
    assert_close((update, gx.tree.get(state, "size")), (t(3, 4), t(5)[0]))


@pytest.mark.parametrize("stage", [gx.apply_every(2), gx.MultiSteps(gx.identity(), 2)])
def test_nothing_remembers_scaled_gradients(stage):
    with pytest.raises(ValueError, match="comes before unscale"):
        gx.chain(gx.scale_loss(), gx.check_finite(), stage, gx.unscale()).init(t(0))


def test_private_noise_needs_a_key_and_does_not_show_it():
    for make in gx.contrib.differentially_private_aggregate, lambda *a: gx.contrib.dpsgd(0.1, *a):
        with pytest.raises(ValueError, match=r"secret key.*secrets\.randbits"):
            make(1.0, 1.0)
    tx = gx.contrib.dpsgd(0.1, 1.0, 1.0, key=8_675_309_123)
    assert "8675309123" not in repr(tx) + tx._repr_html_()


@pytest.mark.parametrize("way", ["eager", "window", "frozen model", "compiled", "grad_and_value"])
def test_a_loss_that_ignores_the_parameters_is_refused(way, fresh_compiler):
    model = torch.nn.Linear(2, 1)
    tx = gx.chain(gx.accumulate(2 if way == "window" else 1), gx.adamw(0.1))
    state = tx.init(params := gx.params(model))
    model.requires_grad_(way != "frozen model")

    def step(x):
        if way == "grad_and_value":
            return gx.grad_and_value(lambda _: model(x).sum(), state)(params)
        return tx.grad_step(lambda _: model(x).sum(), state, params, donate=True)

    with pytest.raises(Exception, match="functional_call"):
        (torch.compile(step, fullgraph=True, backend="eager") if way == "compiled" else step)(
            t(1, 2)
        )
    assert gx.report(state).reason is None


@pytest.mark.parametrize("weight", [0, torch.tensor(0)])
def test_an_empty_batch_may_have_a_constant_loss(weight):
    tx = gx.chain(gx.accumulate(1), gx.sgd(1.0))
    w, state, _ = tx.grad_step(lambda _: t(0)[0], tx.init(t(1)), t(1), weight=weight)
    assert (w, gx.report(state).reason) == (1, "empty")
