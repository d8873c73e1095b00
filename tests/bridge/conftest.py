import pytest


@pytest.fixture
def plain_torch(monkeypatch):
    """So many chains would take minutes to compile."""
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


@pytest.fixture(params=["torch", "numba"])
def cpu_backend(request, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", request.param)
