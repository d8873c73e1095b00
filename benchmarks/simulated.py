"""A 70B-parameter layout on 1,024 ranks, with torch's fake back end and tensors without memory."""

import time
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from benchmarks import harness

DP, TP = 128, 8


def llama_70b():
    layer = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192)}
    layer |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672)}
    layer |= {"norm1": (8192,), "norm2": (8192,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(80) for name, shape in layer.items()}
    return shapes | {"embed": (128256, 8192), "head": (128256, 8192), "norm": (8192,)}


class Traffic(TorchDispatchMode):
    """Counts the collectives of a step, and the bytes of the larger side of each."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.gradtx.exchange.default:
            return func(*args, **(kwargs or {}))
        sources, targets, kind = args[:3]
        self.totals[f"{kind} calls"] += len(targets)
        self.totals[f"{kind} bytes"] += max(
            sum(t.nbytes for t in side) for side in (sources, targets)
        )


def plan():
    dist.init_process_group("fake", rank=0, world_size=DP * TP, store=FakeStore())
    mesh, shapes = init_device_mesh("cpu", (DP, TP), mesh_dim_names=("dp", "tp")), llama_70b()
    params = {}
    for name, shape in shapes.items():
        whole = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        axis = int(name.endswith((".o", ".down")))
        params[name] = whole if "norm" in name else whole.chunk(TP, axis)[0].clone()
    placements = {("*.q", "*.k", "*.v", "*.gate", "*.up", "embed", "head"): {"tp": Shard(0)}}
    placements |= {("*.o", "*.down"): {"tp": Shard(1)}, "*norm*": {"tp": Partial()}}
    tx = gx.chain(
        gx.shard_reduce("dp"), gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(1e-4)
    )

    start = time.perf_counter()
    state = tx.init(params, mesh=mesh, placements=placements)
    row = {
        "row": f"DP={DP} x TP={TP}",
        "ranks": DP * TP,
        "init seconds": time.perf_counter() - start,
    }
    row["parameters"] = sum(torch.Size(shape).numel() for shape in shapes.values())
    row["moment bytes per rank"] = sum(leaf.nbytes for leaf in pytree.tree_leaves(state))
    with Traffic() as traffic:
        tx.step(
            {name: torch.empty_like(p) for name, p in params.items()}, state, params, donate=True
        )
    dist.destroy_process_group()
    return row | traffic.totals


if __name__ == "__main__":
    row = plan()
    print(*(f"{key}: {value}" for key, value in row.items()), sep="\n")
    harness.save("simulated", "cpu", [row])
