"""Checkpoints that the release wrote still load, and training goes on as it did there."""

import pytest

from tests.checks import copy_of
from tests.release.checkpoints import OPTIMIZERS, STATES, Bridged, Functional
from tests.release.records import assert_matches, entries_of, load, report_of


@pytest.fixture(autouse=True)
def _plain_torch(monkeypatch):
    """So many chains would take minutes to compile."""
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def resume_state(name, donate):
    record = load("states")[name]
    saved = record["saved"] | {"state": copy_of(record["saved"]["state"])}
    training = Functional(STATES[name], record["seed"]).load(saved)
    assert_matches(report_of(training.state), saved["report"])
    entries = {key: entry for key, entry in saved["state"].items() if key != "format_version"}
    assert_matches(entries_of(training.state), entries)
    assert_matches(training.finish(donate=donate), record["end"])


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_a_state_resumes(name, donate):
    resume_state(name, donate)


@pytest.mark.parametrize("name", ["strided_adamw", "halves_with_masters"])
def test_a_state_resumes_on_the_default_back_end(name, monkeypatch):
    monkeypatch.delenv("GRADTX_BACKEND")
    resume_state(name, donate=True)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_resumes(name, saved_again):
    record = copy_of(load("optimizers")[name])
    training = Bridged(OPTIMIZERS[name], record["seed"]).load(record["saved"])
    if saved_again:
        training = Bridged(OPTIMIZERS[name], record["seed"]).load(training.save())
    del record["saved"]["state"]
    assert_matches(training.seen(), record["saved"])
    assert_matches(training.finish(), record["end"])
