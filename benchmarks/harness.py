"""Timing in turns, and saving results with their hardware and versions."""

import argparse
import json
import platform
import statistics
import time
from importlib import metadata
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"


def options(description, **more):
    parser = argparse.ArgumentParser(description=description)
    for name, words in more.items():
        parser.add_argument(f"--{name}", help=words)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--quick", action="store_true", help="leave out the peers that compile long"
    )
    parser.add_argument("--only", default="", help="run the rows with this text, and save nothing")
    return parser.parse_args()


def timed(work, device):
    def now():
        if str(device).startswith("cuda"):
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return 1e3 * (now() - start)


def in_turns(contestants, device, rounds, warmup=3):
    """Median milliseconds. Each contestant prepares, untimed, and returns the work to time."""
    times = [[timed(prepare(), device) for prepare in contestants] for _ in range(warmup + rounds)]
    return [statistics.median(column) for column in zip(*times[warmup:], strict=True)]


def hardware(device):
    if str(device).startswith("cuda"):
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((x.partition(": ")[2] for x in lines if "model name" in x), platform.processor())
    return f"{name}, {torch.get_num_threads()} threads"


def versions():
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    names = ("torch", "triton", "numba", "optree", "jax", "optax", "torchopt")
    return {"python": platform.python_version()} | {
        n: installed[n] for n in names if n in installed
    }


def show(row):
    texts = (f"{k} {v:.3g}" if isinstance(v, float) else str(v) for k, v in row.items())
    print(" | ".join(texts), flush=True)
    return {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}


def save(name, device, rows):
    record = {"hardware": hardware(device), "versions": versions(), "rows": rows}
    path = RESULTS / f"{name}-{torch.device(device).type}.json"
    path.write_text(json.dumps(record, indent=1) + "\n")
