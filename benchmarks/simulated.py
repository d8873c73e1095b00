"""A 70B-parameter layout on 1,024 ranks, with torch's fake back end and tensors without memory."""

import math
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree

import gradtx as gx
from benchmarks import harness
from gradtx.compiler.cache import program_for
from gradtx.compiler.graph import Kind
from gradtx.compiler.program import Collective
from gradtx.core.chain import Chain
from gradtx.distributed.process_group import IN_FLIGHT
from gradtx.reporting.explain import buffer_bytes
from gradtx.transforms.matrixwise import Matrixwise

DP, TP = 128, 8


def llama_70b():
    layer = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192)}
    layer |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672)}
    layer |= {"norm1": (8192,), "norm2": (8192,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(80) for name, shape in layer.items()}
    return shapes | {"embed": (128256, 8192), "head": (128256, 8192), "norm": (8192,)}


def traffic(state):
    """The collectives in a donated step's program, and the bytes of the larger side of each."""
    kind = Kind(
        held=False,
        steps=True,
        donates=True,
        has_params=True,
        weighting=None,
        dtypes=tuple(group.dtype for group in state._plan.layout.groups),
    )
    totals = Counter()
    for x in program_for(Chain(state._stages), state._plan, kind).instructions:
        if isinstance(x, Collective):
            numbers = sum(1 if cell.length is None else cell.length for cell in x.cells)
            tensors = sum(len(buffer.packing.lengths) for buffer in x.sent)
            totals[f"{x.exchange.name} tensors"] += 1 if x.cells else tensors
            totals[f"{x.exchange.name} bytes"] += max(
                8 * numbers, buffer_bytes(x.sent), buffer_bytes(x.received)
            )
    return totals


def zero_2_peak(state, params):
    """Of a rank, less activations: what lasts, and the largest buffers beside it."""
    groups = state._plan.layout.groups
    buckets = sorted(4 * n for group in groups for n in group.packing.lengths)[-IN_FLIGHT:]
    gradient = max(max(group.packing.sizes) * group.dtype.itemsize for group in groups)
    lasting = sum(x.nbytes for x in pytree.tree_leaves((state, params)))
    during_backward = gradient + sum(buckets) * (1 + 1 / DP)
    gathered = [sum(group.packing.lengths) * group.dtype.itemsize for group in groups]
    return lasting + int(max(during_backward, max(gathered) + sum(gathered) / DP))


def muon_peak(tx, state, params):
    """The same for Muon: beside what lasts, its slices of the update, and one batch.

    The owner holds that batch as it came, as a stack, and in the iteration's temporaries.
    """
    layout = state._plan.layout
    stage = next(x for x in tx._stages if isinstance(x, Matrixwise))
    survey = stage._survey(layout, layout.selected(tx._stages.index(stage)))
    batch = max(4 * len(x.leaves) * math.prod(x.form.shape) for x in survey.batches)
    slices = sum(4 * (end - start) for _, start, end in survey.delivery.places.values())
    return {
        "largest batch bytes": batch,
        "all_to_all calls": 2 * len(survey.delivery.rounds),
        "peak bytes per rank, ZeRO-2": zero_2_peak(state, params) + slices + 4 * batch,
    }


def plan(name, optimizer):
    dist.init_process_group("fake", rank=0, world_size=DP * TP, store=FakeStore())
    mesh, shapes = init_device_mesh("cpu", (DP, TP), mesh_dim_names=("dp", "tp")), llama_70b()
    params = {}
    for path, shape in shapes.items():
        whole = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        axis = int(path.endswith((".o", ".down")))
        params[path] = whole if "norm" in path else whole.chunk(TP, axis)[0].clone()
    placements = {("*.q", "*.k", "*.v", "*.gate", "*.up", "embed", "head"): {"tp": Shard(0)}}
    placements |= {("*.o", "*.down"): {"tp": Shard(1)}, "*norm*": {"tp": Partial()}}
    tx = gx.chain(gx.shard_reduce("dp"), gx.check_finite(), gx.clip_by_global_norm(1.0), optimizer)

    start = time.perf_counter()
    state = tx.init(params, mesh=mesh, placements=placements)
    row = {
        "row": name,
        "ranks": DP * TP,
        "init seconds": time.perf_counter() - start,
    }
    row["parameters"] = sum(torch.Size(shape).numel() for shape in shapes.values())
    row["moment bytes per rank"] = sum(leaf.nbytes for leaf in pytree.tree_leaves(state))
    row |= traffic(state)
    # Declared Partial leaves would have to be summed first, which holds every bucket back.
    del placements["*norm*"]
    zero_2 = gx.chain(
        gx.shard_reduce("dp"), gx.accumulate(4), gx.clip_by_global_norm(1.0), optimizer
    )
    row["weight bytes per rank"] = sum(x.nbytes for x in params.values())
    state = zero_2.init(params, mesh=mesh, placements=placements)
    row["peak bytes per rank, ZeRO-2"] = zero_2_peak(state, params)
    row |= muon_peak(zero_2, state, params) if name == "Muon" else {}
    dist.destroy_process_group()
    return row


if __name__ == "__main__":
    muon = gx.muon(1e-4, layout="torch", matrices="layers.*")
    rows = [harness.show(plan(*case)) for case in (("AdamW", gx.adamw(1e-4)), ("Muon", muon))]
    harness.save("simulated", "cpu", rows)
