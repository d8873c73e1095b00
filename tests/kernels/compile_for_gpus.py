"""Compiles the Triton kernels for real GPUs, and prints the memory accesses of each main loop.

It runs in a process of its own, since the interpreter takes Triton over. Each kernel is named
"<target> <kind> <number>". Only the kinds "norm" and "rule" are meant to have wide accesses.
All are compiled for sm_90. The other targets get the usual ones, or all of them with `--all`.
"""

import json
import os
import re
import sys
from importlib import import_module

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradtx as gx
from gradtx_kernels import triton_backend
from gradtx_kernels.statistics import statistics
from gradtx_kernels.triton_backend.launch import THREADS, options

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_KINDS = {"measure_kernel": "norm", "update_kernel": "rule", "scalar_kernel": "scalars"}
_POINTERS = {"int64": "*i64", "float64": "*fp64"}
_ACCESS = (
    r"(?:ld|st)\.global[.\w]*|(?:global|buffer|flat)_(?:load|store)\w*|atom\.\w+|\w+_atomic\w*"
)
# From a label to a branch back to it.
_LOOP = r"\n([$.]\w+):(?=(.*?)\b(?:bra|s_c?branch)\S*\s+\1\b)"
_WIDE = r"v4\.[bf]32|v2\.[bf]64|dwordx4"


def accesses(kernel, types, constants, threads, target):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    chosen = options(target, threads)
    built = triton.compile(ASTSource(kernel, signature, values), target=target, options=chosen)
    assert built.asm.get("cubin") or built.asm["hsaco"]
    # A real launch makes this check, which the interpreter does not.
    assert all(
        scope[name] == value for (name, _), (value, scope) in kernel.used_global_vals.items()
    )
    code = built.asm.get("ptx") or built.asm["amdgcn"]
    loops = [re.findall(_ACCESS, body) for _, body in re.findall(_LOOP, code, re.DOTALL)]
    main = [name for loop in loops if any(re.search(_WIDE, n) for n in loop) for name in loop]
    return {
        "wide loads": sum(bool(re.search(_WIDE, n)) for n in main if re.search("ld|load", n)),
        "wide stores": sum(bool(re.search(_WIDE, n)) for n in main if re.search(r"st\.|store", n)),
        "narrow": [name for name in main if not re.search(_WIDE, name)],
        "atomics": [name for name in re.findall(_ACCESS, code) if "atom" in name],
    }


def gathered(work):
    """What `work` asks the back end to compile. Nothing is launched, so its results are junk."""
    found = {}

    def record(kernel, programs, frame, *rest, threads=THREADS):
        arrays = [x for x in rest if isinstance(x, np.ndarray)]
        types = "*fp64", *(_POINTERS[x.dtype.name] for x in arrays)
        found[kernel, types, rest[len(arrays) :], threads] = None
        return lambda: None

    os.environ["GRADTX_BACKEND"] = "triton"
    triton_backend.accepts, triton_backend.stream = lambda device: True, lambda device: 0
    for name in ("elementwise", "reductions", "scalar", "axes"):
        import_module(f"gradtx_kernels.triton_backend.{name}").prepare = record
    work()
    return list(found)


def step(dtype, *stages, donate=True):
    tx, param = gx.chain(*stages), torch.ones(3, 2, dtype=dtype)
    tx.step(torch.ones_like(param), tx.init(param), param, flush=True, donate=donate)


def usual():
    front = gx.scale_loss(), gx.unscale(), gx.check_finite(), gx.clip_by_global_norm(1.0)
    step(torch.float32, *front, gx.adamw(gx.warmup_cosine_decay_schedule(0.0, 1e-3, 2, 9)))
    step(torch.bfloat16, *front[2:], gx.sgd(1e-3))


def others():
    for dtype in (torch.float16, torch.float64):
        statistics([torch.ones(3, dtype=dtype)])
    for dtype, ord in [(torch.bfloat16, 1), (torch.float32, float("inf")), (torch.float16, 3)]:
        statistics([torch.ones(3, dtype=dtype)], ord)
    front = gx.scale_loss(), gx.accumulate(2), gx.unscale(), gx.check_finite()
    step(torch.bfloat16, *front, gx.adamw(1e-3), gx.master_weights(), gx.track_ema(0.9))
    rule = gx.elementwise(lambda g: g.where(g < 9, float("nan")))
    step(torch.float64, gx.lion(1e-3), rule, donate=False)
    step(torch.float16, gx.rmsprop(1e-3, centered=True), donate=False)
    step(torch.float32, gx.lamb(1e-3))
    step(torch.float32, gx.adamw(1e-3), gx.track_norms())


def with_summaries():
    """They gather an entry for each element."""
    step(torch.float32, gx.adaptive_grad_clip(0.01, axis=1))
    step(torch.bfloat16, gx.sm3(1e-3))


def with_words():
    """Their bytes and scales are too few for wide accesses."""
    for bits, extra_bits in (16, 16), (8, 8), (8, 0):
        step(torch.bfloat16, gx.store_moments(gx.adamw(1e-3), bits), gx.master_weights(extra_bits))
    step(torch.float32, gx.add_noise(0.1, 0.5, key=0), gx.check_finite())


def main():
    results, everywhere, summaries = {}, gathered(usual), gathered(with_summaries)
    plain, everywhere = everywhere + gathered(others), everywhere + summaries
    for i, found in enumerate(dict.fromkeys(plain + summaries + gathered(with_words))):
        kind = _KINDS.get(found[0].__name__, "other") if found in plain else "other"
        for name in TARGETS if found in everywhere or "--all" in sys.argv else ["sm_90"]:
            results[f"{name} {kind} {i}"] = accesses(*found, TARGETS[name])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
