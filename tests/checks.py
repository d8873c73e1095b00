"""What many tests do and assert."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

ROOT = Path(__file__).parent.parent
HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES, torch.float64]


def not_in_oldest_torch(what):
    return pytest.mark.skipif(torch.__version__ < "2.12", reason=f"torch 2.11 lacks {what}")


def t(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def copy_of(tree):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same_bits(a, b):
    (left, spec), (right, other) = pytree.tree_flatten_with_path(a), pytree.tree_flatten(b)
    assert spec == other
    for (path, x), y in zip(left, right, strict=True):
        assert (x is y) or (x.dtype == y.dtype and torch.equal(bits(x), bits(y))), (path, x, y)


def assert_close(actual, expected, rtol=1e-6, atol=0.0):
    torch.testing.assert_close(
        actual,
        expected,
        rtol=rtol,
        atol=atol,
        check_dtype=False,
        check_device=False,
        equal_nan=True,
    )


def feed(tx, grads, params=None, extras=None):
    """The updates for a sequence of gradients, and the last state."""
    params = pytree.tree_map(torch.ones_like, grads[0]) if params is None else params
    state, updates = tx.init(params), []
    for i, grad in enumerate(grads):
        update, state = tx.update(grad, state, params, **(extras[i] if extras else {}))
        updates.append(update)
    return updates, state


def python(*args, cwd=ROOT, timeout=600, **env):
    """The output of a fresh interpreter. An environment value of None removes the variable."""
    env = {"PYTHONPATH": str(ROOT), **os.environ, **env}
    env = {key: str(value) for key, value in env.items() if value is not None}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
