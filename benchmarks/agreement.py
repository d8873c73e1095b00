"""How far each way of splitting a training run ends from one process in float64."""

import torch

from benchmarks import harness
from tests.ranks.splits import (
    OPTIMIZERS,
    SPLITS,
    STEPS,
    WINDOW,
    Training,
    largest_differences,
    optimizers_difference,
)


def differences(name, experts, dtype, streams):
    if name in SPLITS:
        return largest_differences(name, experts, dtype, streams)
    training = Training(experts, dtype, {})
    return training.differences(training.train(range(STEPS * WINDOW), streams))


def main():
    rows = []
    for name in ("one process", *SPLITS):
        row = {"row": name}
        for model in ("experts",) if "EP" in name else ("dense", "experts"):
            for bits, dtype in ((32, torch.float32), (64, torch.float64)):
                both = [differences(name, model == "experts", dtype, x) for x in (False, True)]
                norm, params = map(max, *both)
                row |= {f"{model} {bits} norm": norm, f"{model} {bits} params": params}
                row["through grad_step"] = row.get("through grad_step", True) and both[0] == both[1]
        rows.append(harness.show(row))
    harness.save("agreement", "cpu", rows)


def other_optimizers():
    names = "DP=2", "ZeRO=2", "TP=2", "PP=2", "FSDP2=2"
    rows = [
        {"row": x} | {name: optimizers_difference(name, x) for name in names} for x in OPTIMIZERS
    ]
    harness.save("agreement_optimizers", "cpu", list(map(harness.show, rows)))


if __name__ == "__main__":
    main()
    other_optimizers()
