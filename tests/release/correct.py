"""Corrects the records in which the release was wrong: `python -m tests.release.correct`.

Each fault says which runs it touched, and which of their results. Any other difference from a
record stops the script before it writes anything. Saved checkpoints are never changed.
"""

import os
from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple

from tests.checks import HALVES
from tests.release.checkpoints import STATES, Functional
from tests.release.records import ROUNDING, assert_matches, load, save
from tests.release.runs import Run


class Fault(NamedTuple):
    reason: str
    touches: Callable  # Of the record's name, the chain's text and the parameters.
    results: tuple[str, ...]  # Globs over the paths in a record.


def has_bare_halves(_, chain, params):
    bare = "master_weights" not in chain or "masked(master_weights" in chain
    return bare and any(leaf.dtype in HALVES for leaf in params.values())


FAULTS = (
    Fault(
        "half-precision weights were rounded to the nearest, and so lost their small steps",
        has_bare_halves,
        ("*",),
    ),
    Fault(
        "skip_spikes took an arithmetic mean of the norms, which one outlier raised for long",
        lambda _, chain, __: "skip_spikes" in chain,
        ("state/skip_spikes/*",),
    ),
    Fault(
        "that mean decided otherwise whether a step was a spike",
        lambda name, *_: name in ("Run(38)", "Run(46)"),
        ("*",),
    ),
)


def differences(actual, recorded, tolerance, path=""):
    if isinstance(recorded, dict | list) and len(actual) >= len(recorded):
        for key in recorded if isinstance(recorded, dict) else range(len(recorded)):
            yield from differences(actual[key], recorded[key], tolerance, f"{path}/{key}")
        return
    try:
        assert_matches(actual, recorded, tolerance, path)
    except AssertionError:
        yield path[1:]


def corrected(name, actual, recorded, tx, params, tolerance):
    faults = [fault for fault in FAULTS if fault.touches(name, repr(tx), params)]
    paths = list(differences(actual, recorded, tolerance))
    globs = [glob for fault in faults for glob in fault.results]
    if others := [path for path in paths if not any(fnmatch(path, glob) for glob in globs)]:
        raise SystemExit(f"No known fault explains {others} of {name}: {tx}")
    if paths:
        print(f"{name}: {'; '.join(fault.reason for fault in faults)}")
    return actual if paths else recorded


def corrected_run(seed, recorded):
    try:
        end = (run := Run(seed)).play()
    except ValueError as error:  # A clip came first, and switched skip_spikes off.
        assert "would hide a spike" in str(error)
        return None
    return corrected(f"Run({seed})", end, recorded, run.tx, run.tree, run.tolerance)


def corrected_state(name, record):
    training = Functional(STATES[name], record["seed"]).load(record["saved"])
    end, tolerance = training.finish(), max(ROUNDING.values())
    end = corrected(name, end, record["end"], STATES[name].tx, training.params, tolerance)
    return record | {"end": end}


def corrected_optimizer(name, record):
    """A chain with no rate showed an `lr` of 0, and so hid what a scheduler did to it."""
    rates = {"rates": [1.0]} if name == "no_rate" else {}
    return record | {key: record[key] | rates for key in ("saved", "end")}


def main():
    os.environ["GRADTX_BACKEND"] = "torch"
    runs = [(seed, corrected_run(seed, recorded)) for seed, recorded in load("runs")]
    states = {name: corrected_state(name, record) for name, record in load("states").items()}
    optimizers = {name: corrected_optimizer(name, x) for name, x in load("optimizers").items()}
    save("optimizers", optimizers)
    save("runs", runs)
    save("states", states)


if __name__ == "__main__":
    main()
