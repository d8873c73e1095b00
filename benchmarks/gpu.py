"""All GPU tests and benchmarks in one run, with no network: `python -m benchmarks.gpu`."""

import subprocess
import sys

import torch

from benchmarks import harness, norm, step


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
    step.main(args)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
