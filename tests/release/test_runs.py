"""Random chains give what they gave in the release, to rounding."""

import pytest

from tests.release.records import assert_matches, load
from tests.release.runs import Run


def replay(index):
    seed, recorded = load("runs")[index]
    if recorded is None:
        with pytest.raises(ValueError, match="would hide a spike"):
            Run(seed).play()
        return
    run = Run(seed)
    print(f"Run({seed}): {run.tx}")
    assert_matches(run.play(), recorded, run.tolerance)


@pytest.mark.parametrize(
    "index", [pytest.param(i, marks=[pytest.mark.sweep] * (i >= 30)) for i in range(120)]
)
def test_on_plain_torch(index, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    replay(index)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "index", [i if i % 24 == 0 else pytest.param(i, marks=pytest.mark.slow) for i in range(120)]
)
def test_on_numba(index, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setenv("GRADTX_BACKEND", "numba")
    replay(index)
