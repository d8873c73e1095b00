"""Writes `tests/data/release`. Only the release, commit 8d5e86b, may run it:

    git worktree add ../release 8d5e86b
    cp -r tests/release ../release/tests/
    (cd ../release && python -m tests.release.write)
    cp -r ../release/tests/data/release tests/data/

A test that fails against these files has found a change in behaviour. If the release was wrong
there, `correct.py` changes the record.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import gradtx as gx
from tests.ranks.pool import run
from tests.release import checkpoints
from tests.release.checkpoints import Bridged, Functional
from tests.release.records import FOLDER, ROUNDING, assert_matches, save
from tests.release.runs import Run

RELEASE = "0e079c3ca0e60266"
RUNS, SHAKES = 120, (1, 2, 3)


def fingerprint():
    """Of the source that was imported, which need not be that of the working directory."""
    root = Path(gx.__file__).parent.parent
    files = sorted(root.glob("gradtx/**/*.py")) + sorted(root.glob("gradtx_kernels/**/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def is_calm(results, expected, tolerance):
    """Whether a few roundings in the gradients use less than half of the tolerance."""
    try:
        for result in results:
            assert_matches(result, expected, tolerance / 2)
    except AssertionError:
        return False
    return True


def record(kind, case, ranks=1):
    """A checkpoint, and the end of the run that was never interrupted."""
    for seed in range(20):
        training = kind(case, seed, ranks).start()
        saved, end = training.save(), training.finish()
        others = [kind(case, seed, ranks).start().finish(shake=shake) for shake in SHAKES]
        if is_calm(others, end, max(ROUNDING.values())):
            return {"seed": seed, "saved": saved, "end": end}
    raise AssertionError(f"{case} is chaotic")


def write_on_a_rank():
    rank, cases = dist.get_rank(), checkpoints.RANK_OPTIMIZERS
    save(f"optimizers_rank{rank}", {name: record(Bridged, c, 2) for name, c in cases.items()})
    case = checkpoints.distributed_case()
    found = record(Functional, case, 2)
    with contextlib.chdir(FOLDER):  # The metadata keeps the path that it is given.
        dcp.save(found["saved"].pop("state"), checkpoint_id="distributed")
    if rank == 0:
        save("distributed", found)


def calm_runs():
    for seed in itertools.count():
        end = (one := Run(seed)).play()
        if end["reports"][-1]["step"] > 1 and is_calm(map(one.play, SHAKES), end, one.tolerance):
            yield seed, end


def main():
    if fingerprint() != RELEASE:
        raise SystemExit(f"{Path(gx.__file__).parent} is not the release.\n\n{__doc__}")
    os.environ["GRADTX_BACKEND"] = "torch"
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    save("states", {name: record(Functional, c) for name, c in checkpoints.STATES.items()})
    save("optimizers", {name: record(Bridged, c) for name, c in checkpoints.OPTIMIZERS.items()})
    run(2, write_on_a_rank)
    save("runs", list(itertools.islice(calm_runs(), RUNS)))


if __name__ == "__main__":
    main()
