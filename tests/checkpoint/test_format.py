"""What a checkpoint holds, and what becomes of a bad one."""

import math

import pytest
import torch

import gradtx as gx
from tests.checks import ROOT, assert_close, assert_same_bits, copy_of

FORMAT_1 = ROOT / "tests" / "data" / "format_1.pt"
TX = gx.chain(
    gx.scale_loss(64.0, growth_interval=3),
    gx.accumulate(3),
    gx.shard_reduce(),
    gx.unscale(),
    gx.check_finite(),
    gx.skip_spikes(),
    gx.clip_by_global_norm(1.0),
    gx.adamw(gx.linear_schedule(0.1, 0.0, 20), mask=["embed", "head"]),
    gx.master_weights(),
    gx.track_ema(0.9),
)


def train(calls, params=None, state=None):
    """The run that wrote `FORMAT_1` after 10 calls. It must never change."""
    if params is None:
        embed = torch.linspace(-1, 1, 6).view(2, 3)
        params = {"embed": embed, "head": embed, "bias": torch.ones(2, dtype=torch.bfloat16)}
        state = gx.set_hyperparams(TX.init(params), max_norm=2.0)
    for i in calls:
        grads = {k: (i + torch.arange(p.numel())).cos().view_as(p) for k, p in params.items()}
        grads["bias"] *= math.inf if i == 4 else 1
        grads = {name: gx.scaled(grad, state) for name, grad in grads.items()}
        params, state = TX.step(grads, state, params, weight=1 + i % 2)
    return params, state


def test_format_1_opens_whole_and_training_goes_on():
    saved = torch.load(FORMAT_1, weights_only=True)
    params, expected = train(range(10))
    state = gx.load_state_dict(TX.init(params), saved)
    assert saved["format_version"] == 1
    assert_close(gx.state_dict(state), gx.state_dict(expected), rtol=1e-5, atol=1e-6)
    assert gx.report(state).offenders == (("bias", 0, 2),)
    ends = [train(range(10, 16), params, start)[0] for start in (state, expected)]
    assert_close(*ends, rtol=1e-5)


def test_entries_are_copies_with_keys_that_ignore_the_position():
    params, state = train(range(4))
    saved, before = gx.state_dict(state), copy_of(state)
    assert list(saved) == list(gx.state_dict(TX.init(params)))
    assert saved["scale_by_adam/mu/embed"].untyped_storage().nbytes() == 24
    loaded = gx.load_state_dict(state, saved)
    for entry in saved.values():
        entry.zero_()
    assert_same_bits(state, before)
    assert_same_bits(gx.state_dict(loaded), gx.state_dict(state))


DAMAGE = {
    "lacks 'scale_by_adam/nu/bias'": lambda s: {
        k: v for k, v in s.items() if k != "scale_by_adam/nu/bias"
    },
    "lacks .* more": lambda s: dict(sorted(s.items())[:9]),
    "has 'extra'": lambda s: s | {"extra": torch.ones(1)},
    r"'accumulate/sum/embed' is torch.float32 \(6,\)": lambda s: (
        s | {"accumulate/sum/embed": torch.ones(6)}
    ),
    "'report/step' is a int": lambda s: s | {"report/step": 3},
    "version 4.*upgrade": lambda s: s | {"format_version": torch.tensor(4)},
    "window of 3": lambda s: s | {"accumulate/position": torch.tensor(3)},
    "not a gradtx checkpoint": lambda s: torch.optim.SGD([torch.ones(1)]).state_dict(),
    "no 'format_version'": lambda s: "checkpoint.pt",
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_named_and_changes_nothing(message):
    state = train(range(4))[1]
    before = copy_of(state)
    with pytest.raises(ValueError, match=message):
        gx.load_state_dict(state, DAMAGE[message](gx.state_dict(state)))
    assert_same_bits(state, before)
