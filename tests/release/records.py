"""The files in `tests/data/release`, the inputs that led to them, and how they are compared.

The records hold results but not gradients, so nothing that makes an input may ever change.
"""

import functools
import io
import lzma
import math
import random

import torch

import gradtx as gx
from tests.checks import HALVES, ROOT

FOLDER = ROOT / "tests" / "data" / "release"
FIELDS = (
    *("applied", "reason", "step", "skipped", "skipped_in_a_row", "grad_norm", "leaf_norms"),
    *("loss_scale", "learning_rate", "bad_ranks", "stuck"),
)
ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-12}


def save(name, record):
    """`torch.save`, compressed: its padding is many times the size of such small tensors."""
    torch.save(record, buffer := io.BytesIO())
    (FOLDER / f"{name}.pt.xz").write_bytes(lzma.compress(buffer.getvalue()))


@functools.cache
def load(name):
    data = lzma.decompress((FOLDER / f"{name}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=True)


class Dice:
    """Random choices from `Random.random` alone, whose sequence Python promises to keep."""

    def __init__(self, *seed):
        self.random = random.Random(" ".join(map(str, seed))).random

    def chance(self, p):
        return self.random() < p

    def pick(self, *options):
        return options[int(self.random() * len(options))]

    def like(self, leaf, size=1.0):
        """Values up to `size`, with the leaf's dtype and strides."""
        values = [size * (2 * self.random() - 1) for _ in range(leaf.numel())]
        values = torch.tensor(values, dtype=torch.float64).view(leaf.shape)
        return torch.empty_like(leaf).copy_(values)


def each_once(function, params):
    """Map over a dict of parameters so that tied names stay tied."""
    made = {}
    for leaf in params.values():
        if id(leaf) not in made:
            made[id(leaf)] = function(leaf)
    return {name: made[id(leaf)] for name, leaf in params.items()}


def shaken(grads, shake, precision=torch.float32):
    """The gradients, off by a few roundings unless `shake` is 0. It finds chaotic runs."""
    if not shake:
        return grads
    dice, size = Dice("shake", shake), 4 * torch.finfo(precision).eps
    wide = {
        name: g.float() if g is not None and g.dtype in HALVES else g for name, g in grads.items()
    }
    return {name: None if g is None else g * (1 + dice.like(g, size)) for name, g in wide.items()}


def report_of(state):
    report = gx.report(state)
    fields = {name: getattr(report, name) for name in FIELDS}
    return fields | {"offenders": [list(offender) for offender in report.offenders]}


def entries_of(state, **options):
    saved = gx.state_dict(state, **options)
    for key in (key for key in saved if key.startswith("hyperparams/")):
        saved[key][0].clamp_(max=1)  # The release marked each that was set with 1, and no tag.
    return {key: entry for key, entry in saved.items() if key != "format_version"}


def assert_matches(actual, recorded, tolerance=ROUNDING[torch.float32], path="record"):
    """Equal to rounding, relative to each tensor's largest element. Dicts may have gained keys."""
    if isinstance(recorded, dict):
        assert recorded or not actual, path
        for key, value in recorded.items():
            assert key in actual, f"{path} lacks {key!r}"
            assert_matches(actual[key], value, tolerance, f"{path}[{key!r}]")
    elif isinstance(recorded, list | tuple):
        assert len(actual) == len(recorded), path
        for i, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_matches(*pair, tolerance, f"{path}[{i}]")
    elif isinstance(recorded, torch.Tensor):
        rounds = recorded.is_floating_point() and recorded.numel()
        largest = recorded.nan_to_num(0, 0, 0).abs().max().item() if rounds else 0
        torch.testing.assert_close(
            actual,
            recorded,
            rtol=0,
            atol=tolerance * largest,
            equal_nan=True,
            msg=lambda message: f"{path}: {message}",
        )
    elif isinstance(recorded, float) and actual is not None:
        same = math.isclose(actual, recorded, rel_tol=tolerance)
        assert same or (math.isnan(actual) and math.isnan(recorded)), (path, actual, recorded)
    else:
        assert actual == recorded, (path, actual, recorded)
