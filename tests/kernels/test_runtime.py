"""Choosing back ends, the kernel cache, threads and forks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradtx as gx
from gradtx_kernels import dispatch
from tests.checks import assert_same_bits, python

pytest.importorskip("numba")

# The kernels alone import in half the time.
_KERNEL = """
import torch
from gradtx_kernels.numba_backend.elementwise import compiled
from tests.kernels.launches import Steps, run
x, steps = torch.arange(4.0), Steps()
tripled = steps("mul", steps("read", attr=0), steps("constant", attr=3.0))
kernel = steps.kernel([x.dtype], [(tripled, 0)])
run("numba", kernel, [[x]])
print(x.tolist(), compiled(kernel).cache_hits)
"""


def run_kernel(cache):
    values, hits = python("-c", _KERNEL, GRADTX_CACHE_DIR=cache, NUMBA_CACHE_DIR=None).rsplit(
        " ", 1
    )
    assert values == "[0.0, 3.0, 6.0, 9.0]"
    return int(hits)


@pytest.mark.sweep
def test_the_cache_survives_a_race_and_damage(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_kernel, [tmp_path] * 3))
    assert run_kernel(tmp_path) == 1
    (source,) = tmp_path.glob("*.py")
    source.write_text("raise SystemExit('a damaged file was run')")
    for file in tmp_path.rglob("*.nb[ic]"):
        file.write_bytes(file.read_bytes()[:40])
    assert run_kernel(tmp_path) == 0
    assert "def kernel" in source.read_text()


@pytest.mark.sweep
def test_damage_inside_machine_code_is_not_run(tmp_path):
    assert run_kernel(tmp_path) == 0
    for file in tmp_path.rglob("*.nbc"):
        code = bytearray(file.read_bytes())
        start = code.index(b"\x7fELF") + 64
        code[start : start + 512] = bytes(512)
        file.write_bytes(code)
    assert run_kernel(tmp_path) == 0


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder in a file.
    assert run_kernel(tmp_path / "file" / "cache") == 0


def test_it_works_without_numba_and_triton():
    script = """
import sys
sys.modules["numba"] = sys.modules["triton"] = None
import torch, gradtx as gx
tx, w = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(5.0)), torch.zeros(2)
print(tx.step(torch.tensor([3.0, 4.0]), tx.init(w), w, donate=True)[0].round().tolist())
"""
    assert python("-W", "error::UserWarning", "-c", script).strip() == "[-3.0, -4.0]"


def test_the_cpu_gets_numba_by_default(monkeypatch):
    monkeypatch.delenv("GRADTX_BACKEND", raising=False)
    assert dispatch.choose(torch.device("cpu")).__name__.endswith("numba_backend")


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "cuda")
    with pytest.raises(ValueError, match="triton, numba or torch"):
        gx.global_norm(torch.ones(1))


def _norm_in_worker(_):
    return float(gx.global_norm(torch.ones(1000).repeat(1000)))


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_data_loader_workers_can_use_the_kernels_too():
    assert _norm_in_worker(None) == 1000
    options = {"collate_fn": _norm_in_worker, "multiprocessing_context": "fork", "timeout": 60}
    for norm in torch.utils.data.DataLoader(range(4), num_workers=2, **options):
        assert norm == _norm_in_worker(None) == 1000


def test_without_openmp_plain_threads_give_the_same_bits(monkeypatch):
    values = torch.randn(1 << 20)
    expected = gx.global_norm(values)
    monkeypatch.setattr("gradtx_kernels.numba_backend.threads._parallel", None)
    assert_same_bits(gx.global_norm(values), expected)


def test_threads_with_separate_states_do_not_disturb_each_other():
    tx = gx.chain(gx.accumulate(2), gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.01))

    def train(seed):
        draw = torch.Generator().manual_seed(seed)
        params = {"w": torch.ones(300_000), "b": torch.ones(5)}
        state = tx.init(params)
        for _ in range(60):
            grads = {name: torch.randn(p.shape, generator=draw) for name, p in params.items()}
            params, state = tx.step(grads, state, params, donate=True)
        return params, state

    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(train, [1, 2])), [train(1), train(2)])
