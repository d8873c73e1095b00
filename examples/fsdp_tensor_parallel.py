"""FSDP2 with tensor parallelism. The DTensors say how they are spread, so nothing is declared.

torchrun --nproc-per-node 4 examples/fsdp_tensor_parallel.py
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradtx as gx


def main():
    ranks = int(os.getenv("WORLD_SIZE", 1))
    if ranks % 2:
        sys.exit("Start this with torchrun, on an even number of ranks.")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Linear(16, 4)).to(
        device
    )
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])

    # FSDP2 has already averaged the gradients, so the chain needs no shard_reduce.
    optimizer = gx.Optimizer(
        model, gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(1e-2))
    )
    torch.manual_seed(1 + mesh.get_local_rank("dp"))
    for step in range(1, 61):
        x = torch.randn(32, 16).to(device)
        loss = (model(x) - x[:, :4].abs()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, 20, 40, 60) and dist.get_rank() == 0:
            print(f"Loss {loss.item():.3f}. {gx.report(optimizer)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
