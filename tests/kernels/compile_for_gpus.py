"""Compiles the Triton kernels for real GPUs, and prints the memory accesses of each main loop.

It runs in a process of its own, since the interpreter takes Triton over.
"""

import json
import re
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradtx as gx
from gradtx_kernels import torch_backend
from gradtx_kernels.triton_backend import prelude
from gradtx_kernels.triton_backend.launch import options

statistics = import_module("gradtx_kernels.triton_backend.statistics")
elementwise = import_module("gradtx_kernels.triton_backend.elementwise")
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_ACCESS = (
    r"(?:ld|st)\.global[.\w]*|(?:global|buffer|flat)_(?:load|store)\w*|atom\.\w+|\w+_atomic\w*"
)
_WIDE = r"v4\.[bf]32|v2\.[bf]64|dwordx4"


def accesses(kernel, signature, constants, target):
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    built = triton.compile(source, target=target, options=options(target.warp_size))
    assert built.asm.get("cubin") or built.asm["hsaco"]
    # A real launch makes this check, which the interpreter does not.
    assert all(
        scope[name] == value for (name, _), (value, scope) in kernel.used_global_vals.items()
    )
    code = built.asm.get("ptx") or built.asm["amdgcn"]
    blocks = [re.findall(_ACCESS, part) for part in re.split(r"\n[$.]\w+:|\bbra\b|s_cbranch", code)]
    main = [name for block in blocks if any(re.search(_WIDE, n) for n in block) for name in block]
    return {
        "wide loads": sum(bool(re.search(_WIDE, n)) for n in main if re.search("ld|load", n)),
        "wide stores": sum(bool(re.search(_WIDE, n)) for n in main if re.search(r"st\.|store", n)),
        "narrow": [name for name in main if not re.search(_WIDE, name)],
        "atomics": [name for block in blocks for name in block if "atom" in name],
    }


def programs():
    """Those that real chains generate."""
    found, run = {}, torch_backend.elementwise
    torch_backend.elementwise = lambda program, *rest: (
        found.setdefault(program),
        run(program, *rest),
    )
    front = gx.chain(gx.scale_loss(), gx.accumulate(2), gx.unscale(), gx.check_finite())
    for dtype, optimizer, donate in [
        (torch.float32, gx.adamw(1e-3), True),
        (
            torch.float64,
            gx.chain(gx.lion(1e-3), gx.elementwise(lambda g: g.where(g < 9, float("nan")))),
            False,
        ),
        (torch.bfloat16, gx.chain(gx.adamw(1e-3), gx.master_weights(), gx.track_ema(0.9)), True),
        (torch.float16, gx.rmsprop(1e-3, centered=True), False),
    ]:
        tx, param = gx.chain(front, optimizer), torch.ones(3, dtype=dtype)
        tx.step(torch.ones_like(param), tx.init(param), param, flush=True, donate=donate)
    return list(found)


def main():
    results, tables = {}, {"blocks": "*i64", "addresses": "*i64"}
    blocks = tables | {"parts": "*fp64", "count": "i32"}
    leaves = {"firsts": "*i64", "parts": "*fp64", "result": "*fp64", "count": "i32"}
    cases = [(dtype, 2.0) for dtype in ("float32", "float16", "bfloat16", "float64")]
    generated = programs()
    for name, target in TARGETS.items():
        for dtype, ord in [*cases, ("bfloat16", 1.0), ("float32", float("inf")), ("float16", 3.0)]:
            constants = {"ELEMENT": getattr(prelude, dtype).value, "ORD": ord}
            found = accesses(statistics.block_kernel, blocks, constants, target)
            results[f"{name} {'other' if ord == 3 else 'norm'} {dtype} {ord}"] = found
        for ord in (2.0, 3.0, float("inf")):
            found = accesses(statistics.leaf_kernel, leaves, {"ORD": ord}, target)
            results[f"{name} other leaves {ord}"] = found
        for i, program in enumerate(generated):
            found = accesses(
                elementwise.kernel_for(program), tables | {"scalars": "*fp64"}, {}, target
            )
            results[f"{name} rule {i}"] = found
    print(json.dumps(results))


if __name__ == "__main__":
    main()
