"""Back ends and devices. Without a GPU, Triton runs in its interpreter."""

import importlib.util
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

_NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a GPU")]
BACKENDS = ["torch", "numba", pytest.param("triton", marks=_NEEDS_GPU if GPU else [])]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        if item.get_closest_marker("many_steps") and params.get("backend") == "triton" and not GPU:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Forces each back end. With a GPU, Triton's tests make their tensors there."""
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("GRADTX_BACKEND", request.param)
    if GPU and request.param == "triton":
        with torch.device("cuda"):
            yield request.param
    else:
        yield request.param


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
