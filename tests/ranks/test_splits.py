"""The same numbers however the work is split, also when it is resumed on other ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import gradtx as gx
from tests.ranks.pool import run
from tests.ranks.splits import CASES, SPLITS, STEPS, WINDOW, Training, largest_differences

# The runs are in float64. In float32 the model strays by 1e-4 in one process too, which would hide
# a fault of that size; benchmarks/agreement.py measures both.
TOLERANCE = 1e-10


each_split = pytest.mark.parametrize(
    ("name", "experts"),
    [
        pytest.param(
            *case, marks=[pytest.mark.sweep] * ("2" not in case[0] or "x" in case[0] or not case[1])
        )
        for case in CASES
    ],
)


@each_split
def test_training_equals_one_process(name, experts):
    assert max(largest_differences(name, experts, torch.float64)) < TOLERANCE


@pytest.mark.sweep
@each_split
def test_so_does_training_through_grad_step(name, experts):
    assert max(largest_differences(name, experts, torch.float64, streams=True)) < TOLERANCE


def _save(name, calls, folder):
    training = Training(True, torch.float64, SPLITS[name][0], **SPLITS[name][1])
    training.train(range(calls))
    dcp.save(gx.state_dict(training.state), checkpoint_id=folder)
    full = gx.state_dict(training.state, full=True)
    assert all(type(value) is torch.Tensor for value in full.values())
    if dist.get_rank() == 0:
        torch.save(full, folder / "full.pt")


def _resume(name, calls, folder):
    sizes, options = SPLITS.get(name, ({}, {}))
    # The parameters are not gradtx's to save: they come from one process's run.
    alone, training = (
        Training(True, torch.float64, {}),
        Training(True, torch.float64, sizes, **options),
    )
    alone.train(range(calls))
    with torch.no_grad():
        for key, value in training.local(alone.params).items():
            if key in training.params:
                own = value.chunk(sizes["dp"])[dist.get_rank()] if training.module else value
                (
                    training.params[key].to_local() if training.module else training.params[key]
                ).copy_(own)
    saved = gx.state_dict(training.state)
    dcp.load(saved, checkpoint_id=folder, no_dist=not sizes)
    from_full = gx.load_state_dict(
        training.state, torch.load(folder / "full.pt", weights_only=True)
    )
    training.state = gx.load_state_dict(training.state, saved)
    assert gx.report(from_full).step == gx.report(training.state).step == calls // WINDOW - 1
    expected = gx.state_dict(alone.state)
    for state in (from_full, training.state):
        for key, value in gx.state_dict(state, full=True).items():
            if key.startswith(("accumulate/", "scale_by_adam/")):
                size = expected[key].abs().max().item() if value.is_floating_point() else 0
                torch.testing.assert_close(value, expected[key], rtol=0, atol=1e-10 * size)
    return training.differences(training.train(range(calls, STEPS * WINDOW)))


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("saver", "calls", "loader"),
    [
        ("ZeRO=4", 30, "ZeRO=2"),
        ("ZeRO=4", 31, "ZeRO=2"),
        ("DP=2 x TP=2", 31, "PP=2"),
        ("PP=2 x DP=2", 31, "TP=2"),
        ("DP=2 x EP=2", 31, "FSDP2=2"),
        ("FSDP2=4", 31, "EP=2"),
    ],
)
def test_save_on_four_ranks_and_resume_on_two_and_one(saver, calls, loader, tmp_path):
    run(4, _save, saver, calls, tmp_path)
    for norm, params in [*run(2, _resume, loader, calls, tmp_path), _resume(None, calls, tmp_path)]:
        assert max(norm, params) < TOLERANCE
