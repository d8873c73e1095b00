"""What can be shown about the GPU path without a GPU, and on one if it is there."""

import json
from importlib import import_module

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from tests.checks import assert_close, copy_of, python
from tests.conftest import GPU

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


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


def test_kernels_compile_with_16_byte_accesses_and_no_atomics():
    pytest.importorskip("triton")
    script = ("-m", "tests.kernels.compile_for_gpus")
    results = json.loads(python(*script, TRITON_INTERPRET=None, GRADTX_BACKEND="torch"))
    assert {name.split()[0] for name in results} == {"sm_80", "sm_90", "gfx942"}
    assert sum(" rule " in name for name in results) == 3 * 8
    for name, found in results.items():
        assert not found["atomics"], name
        if " other " not in name:
            assert found["wide loads"] and not found["narrow"], (name, found)
            assert bool(found["wide stores"]) == (" rule " in name), name


@pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=[pytest.mark.gpu] * GPU)], indirect=True
)
def test_launches_do_not_grow_with_the_leaves(backend, monkeypatch):
    launches = []
    for name in ("statistics", "elementwise"):
        module = import_module(f"gradtx_kernels.triton_backend.{name}")
        real = module.launch
        monkeypatch.setattr(
            module, "launch", lambda *a, real=real: (launches.append(a[0]), real(*a))
        )
    tx = gx.chain(gx.scale_loss(), gx.unscale(), gx.check_finite(), gx.clip_by_global_norm(1.0))
    tx = gx.chain(tx, gx.scale_by_adam(), gx.add_decayed_weights(0.1), gx.scale(-0.1))
    for leaves in (1, 20):
        params = [torch.ones(5) for _ in range(leaves)]
        tx.step(copy_of(params), tx.init(params), params, donate=True)
        assert len(launches) == 3  # Blocks, leaves, and the update.
        launches.clear()


class NoReads(TorchFunctionMode):
    """Fails on every way for Python to learn a tensor's values."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads = "item tolist numpy cpu nonzero __bool__ __int__ __float__ __index__ __array__"
        assert func.__name__ not in reads.split()
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(GPU, reason="the GPU's own test is stricter")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_triton_host_code_reads_no_value(backend, monkeypatch):
    for name in ("statistics", "elementwise"):  # The interpreter itself has to read them.
        monkeypatch.setattr(
            import_module(f"gradtx_kernels.triton_backend.{name}"), "launch", lambda *a: None
        )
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


@needs_gpu
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu():
    tx, weight = full_chain(), torch.ones((), device="cuda")
    train(tx, tx.init(on("cuda")), on("cuda"), on("cuda"), weight)  # Compiles.
    arguments = tx, tx.init(on("cuda")), on("cuda"), on("cuda"), weight
    torch.cuda.set_sync_debug_mode("error")
    try:
        numbers = train(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert numbers["step"].item() == 2


@needs_gpu
@pytest.mark.gpu
def test_a_tree_on_two_devices_steps_as_on_one():
    tx, mixed = full_chain(), on("cpu") | {"w": torch.ones(40, device="cuda")}
    results = [train(tx, tx.init(p), p, copy_of(p), 2) for p in (mixed, on("cpu"))]
    assert_close(*results)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("donate", [False, True])
def test_cuda_graphs_replay_no_stale_address(fresh_compiler, donate):
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1))
    step, history = torch.compile(tx.step, fullgraph=True, mode="reduce-overhead"), []
    eager, compiled = ((on("cuda"), tx.init(on("cuda"))) for _ in range(2))
    for _ in range(6):
        history.append({name: torch.randn_like(p) for name, p in on("cuda").items()})
        eager = tx.step(history[-1], eager[1], eager[0])
        torch.compiler.cudagraph_mark_step_begin()
        compiled = copy_of(step(history[-1], compiled[1], compiled[0], donate=donate))
    assert_close(compiled[0], eager[0])
