"""Noise is that of one process, however the leaves are split."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradtx as gx
from tests.checks import assert_same_bits, feed
from tests.ranks.pool import mesh_of, mine, on_ranks

NOISE = gx.add_noise(1.0, 0.5, key=3)


def drawn(tx, tree, **options):
    return tx.update(tree, tx.init(tree, **options))[0]


@pytest.mark.parametrize("executor", ["torch", pytest.param("numba", marks=pytest.mark.sweep)])
@on_ranks(2)
def test_slices_shards_and_pieces(executor):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADTX_BACKEND", executor)
        tree = {"a": torch.zeros(7, 9), "b": torch.zeros(3, 5, 4), "c": torch.zeros(11)}
        alone, mesh = drawn(NOISE, tree), mesh_of(tp=2)
        for scatter in (False, True):
            tx = gx.chain(gx.shard_reduce(scatter=scatter, bucket_bytes=400), NOISE)
            assert_same_bits(drawn(tx, tree), alone)
        axes = {"a": 0, "b": 1, "c": 0}
        spread = {k: distribute_tensor(x, mesh, [Shard(axes[k])]) for k, x in tree.items()}
        assert_same_bits({k: x.full_tensor() for k, x in drawn(NOISE, spread).items()}, alone)
        columns = mine(slice(2), slice(2, 9))
        piece = {"a": tree["a"][:, columns].T.contiguous().T}
        found = drawn(NOISE, piece, mesh=mesh, placements={"a": {"tp": Shard(1)}})
        assert_same_bits(found["a"], alone["a"][:, columns])


@pytest.mark.sweep
@on_ranks(4)
def test_fsdp2_over_tensor_parallelism():
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 5))
    alone = feed(NOISE, [{k: torch.zeros_like(p) for k, p in model.named_parameters()}])[0][0]
    mesh = mesh_of(dp=2, tp=2)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    found = drawn(NOISE, {k: torch.zeros_like(p) for k, p in model.named_parameters()})
    assert_same_bits({k: x.full_tensor() for k, x in found.items()}, alone)
