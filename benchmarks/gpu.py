"""All GPU tests and benchmarks in one run, with no network: `python -m benchmarks.gpu`."""

import subprocess
import sys

import torch

from benchmarks import harness, norm, small, step, storage

# The speed-ups over stock torch that gradtx aims for on a GPU.
AIMS = {
    "GradScaler + clip + fused AdamW": 1.4,
    "the same, 1,000 small leaves": 5,
    "148 leaves of 64 elements": 5,
}


def beside_aims(rows):
    for row in rows:
        if aim := AIMS.get(row["row"]):
            verdict = "met" if row["speed-up"] >= aim else "missed"
            print(f"{row['row']}: {row['speed-up']:.2f} times stock; the aim of {aim} is {verdict}")


def main():
    if not torch.cuda.is_available():
        sys.exit(
            "There is no GPU here. `make test` checks the GPU path by interpreter and compiler."
        )
    # These folders need nothing but torch, Triton, optree, pytest and hypothesis.
    folders = ["tests/kernels", "tests/transforms", "tests/core"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *folders]
    tests = subprocess.run(command, check=False)
    args = harness.options(__doc__)
    args.quick = True
    print(harness.hardware(args.device), harness.versions())
    norm.main(args)
    beside_aims(step.main(args) + small.main(args))
    storage.main(args)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
