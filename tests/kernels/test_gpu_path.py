"""What can be shown about the GPU path without a GPU."""

import json
from itertools import product

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from tests.checks import python
from tests.conftest import GPU


def full_chain():
    return gx.chain(
        *(gx.scale_loss(), gx.accumulate(2), gx.shard_reduce(), gx.unscale(), gx.check_finite()),
        *(gx.skip_spikes(), gx.clip_by_global_norm(1.0), gx.master_weights(), gx.track_ema(0.9)),
        gx.adamw(gx.warmup_cosine_decay_schedule(0.0, 1e-3, 2, 9), mask="w"),
    )


def on(device):
    return {
        "w": torch.ones(40, device=device),
        "b": torch.ones(3, dtype=torch.bfloat16, device=device),
    }


def train(tx, state, params, grads, weight):
    for donate in (False, False, True, True):
        params, state = tx.step(grads, state, params, donate=donate, weight=weight)
        gx.History().append(state)
    return gx.metrics(gx.set_hyperparams(state, max_norm=2.0))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--all"], marks=pytest.mark.slow)], ids=["usual", "all"]
)
def test_kernels_compile_with_16_byte_accesses_and_no_atomics(options):
    pytest.importorskip("triton")
    script = ("-m", "tests.kernels.compile_for_gpus", *options)
    results = json.loads(python(*script, TRITON_INTERPRET=None))
    targets, kinds = ("sm_80", "sm_90", "gfx942"), ("norm", "rule", "scalars", "other")
    assert {tuple(name.split()[:2]) for name in results} == set(product(targets, kinds))
    assert sum(name.startswith("sm_90 rule") for name in results) >= 6  # Each chain has one.
    for name, found in results.items():
        assert not found["atomics"], name
        if name.split()[1] in ("norm", "rule"):
            assert found["wide loads"] and not found["narrow"], (name, found)
            assert bool(found["wide stores"]) == (" rule " in name), name


class NoReads(TorchFunctionMode):
    """Fails on every way for Python to learn a tensor's values."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads = "item tolist numpy cpu nonzero __bool__ __int__ __float__ __index__ __array__"
        assert func.__name__ not in reads.split()
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(GPU, reason="the GPU's own test is stricter")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_triton_host_code_reads_no_value(backend, monkeypatch):
    # The interpreter itself has to read them.
    monkeypatch.setattr("gradtx_kernels.triton_backend.launch.launch", lambda *a: None)
    tx = gx.chain(gx.scale_loss(), gx.accumulate(2), gx.unscale(), gx.check_finite())
    tx = gx.chain(tx, gx.clip_by_global_norm(1.0), gx.adamw(1e-3))
    state = tx.init(on("cpu"))
    with NoReads():
        assert len(train(tx, state, on("cpu"), on("cpu"), 3)) == 8


class NoTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        result = func(*args, **(kwargs or {}))
        if args and isinstance(args[0], torch.Tensor) and isinstance(result, torch.Tensor):
            assert not (result.device.type == "cpu" and args[0].device.type != "cpu"), func
        return result


@pytest.mark.parametrize("watch", [FakeTensorMode, NoTransfers])
def test_a_step_runs_on_a_device_whose_values_cannot_be_read(watch):
    with watch():
        tx, params = full_chain(), on("meta")
        numbers = train(tx, tx.init(params), params, on("meta"), torch.ones((), device="meta"))
    assert all(value.device.type == "meta" for value in numbers.values())
